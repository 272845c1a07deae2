"""A tensor's dealings with the compiler: its kernels, and those that users write."""

from __future__ import annotations

from collections.abc import Callable
from typing import Self

from loomgrad.device import engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.plans import schedule_for
from loomgrad.engine.realize import outline_with_writes, version_to_realize
from loomgrad.records.steps import Step
from loomgrad.settings import Context
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.copying import Copying
from loomgrad.tensor.custom import GradientFunction, kernels_of, placeholder, with_gradient
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops


class CompilerFacing(Copying):
    def kernelize(self, *lst: TensorBase) -> Self:
        """Gives these tensors buffers of their own when they are computed, and returns this one.

        >>> doubled = (Tensor([1, 2]) * 2).kernelize()
        >>> (doubled + doubled.flip(0)).tolist()
        [6, 6]
        """
        for place in self._use(), *[tensor._use() for tensor in lst]:
            place.cell.read().wants_buffer = True
        return self

    def fuse(self) -> Self:
        """This value. Fusion needs no asking: the scheduler does it wherever it pays.

        >>> Tensor([1, 2]).sum().fuse().item()
        3
        """
        return self.clone()

    def schedule(self, *lst: TensorBase) -> list[Step]:
        """The launches and copies that `realize` would run now. Nothing is run or changed.

        >>> len(((Tensor([1, 2]) + 1) * 2).schedule())
        1
        """
        return self.schedule_with_vars(*lst)[0]

    def schedule_with_vars(self, *lst: TensorBase) -> tuple[list[Step], dict[str, Scalar]]:
        """`schedule`, and the values of the variables that it needs, by name.

        >>> n = UOp.variable("n", 1, 3).bind(2)
        >>> Tensor([1, 2, 3])[:n].sum().schedule_with_vars()[1]
        {'n': 2}
        """
        places = self._use(), *[tensor._use() for tensor in lst]
        with engine_lock:
            versions = dict.fromkeys(map(version_to_realize, places))
            if not (outputs := [version for version in versions if version.buffer is None]):
                return [], {}
            outline, into = outline_with_writes(outputs)
            steps = list(schedule_for(outline, outputs, into).steps)
        named = [bind for bind in outline.binds if bind.tag is None]  # others seed random draws
        return steps, {bind.src[0].arg.name: bind.val for bind in named}

    def custom_kernel(
        self, *lst: Self, fxn: Callable[..., UOp], grad_fxn: GradientFunction | None = None
    ) -> list[Self]:
        """Runs the kernel that `fxn` builds from a node for each tensor, and returns the tensors.

        One thread runs its statements in order. Out of range, loads give 0 and stores do nothing.
        `grad_fxn(gradient, call)` gives a node or None for each tensor; those are `call.src[1:]`.

        >>> from loomgrad.uop.ops import KernelInfo
        >>> def square(out, x):
        ...     i = UOp.range(x.shape[0], 0)
        ...     return out[i].store(x[i] * x[i]).end(i).sink(arg=KernelInfo(name="square"))
        >>> Tensor.empty(3).custom_kernel(Tensor([1.0, 2.0, 3.0]), fxn=square)[0].tolist()
        [1.0, 4.0, 9.0]
        """
        operands = [self, *lst]
        with Context(SPEC=0):  # these nodes have forms, and checks, of their own
            buffers = [
                placeholder(slot, each._static_shape("run a custom kernel on"), each.dtype)
                for slot, each in enumerate(operands)
            ]
            kernels = kernels_of(fxn(*buffers))
        if grad_fxn is not None and len(kernels) != 1:
            raise ValueError(f"grad_fxn needs a kernel that writes one tensor, not {len(kernels)}")
        sources = tuple(each._node for each in operands)
        results = []
        for kernel in kernels:
            node = UOp(Ops.CUSTOM, sources[kernel.result].dtype, sources, kernel)
            node = node if grad_fxn is None else with_gradient(node, sources, grad_fxn)
            results.append(self._derive(node, *lst))
        for kernel, result in zip(kernels, results, strict=True):
            operands[kernel.result].assign(result)
        return operands

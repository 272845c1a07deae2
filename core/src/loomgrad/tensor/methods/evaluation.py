"""Computing, reading and writing tensors."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from loomgrad.dtype import Scalar, check_fits, dtypes, least_upper_dtype, unsigned_of
from loomgrad.errors import MismatchError
from loomgrad.plugin.steps import Step
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.schedule.prepare import holder
from loomgrad.settings import Context
from loomgrad.tensor.arguments import DeviceLike, checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.custom import GradientFunction, kernels_of, placeholder, with_gradient
from loomgrad.tensor.storage.checks import raise_if_failed
from loomgrad.tensor.storage.disk import DiskStorage, disk_path
from loomgrad.tensor.storage.file_arrays import FileArray
from loomgrad.tensor.storage.loading import loaded_storage, stored_storage
from loomgrad.tensor.storage.provenance import note_stepped, release_loss
from loomgrad.tensor.storage.realize import key_with_writes, realize, version_to_realize
from loomgrad.tensor.storage.sharing import wait_for
from loomgrad.tensor.storage.strides import overlaps
from loomgrad.tensor.storage.versions import Flags, Storage, StorageOrView, StorageVersion, View
from loomgrad.tensor.tracing import active_trace, refuse_while_recording
from loomgrad.uop import tensors
from loomgrad.uop.args import Devices
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import broadcast
from loomgrad.uop.simplify import bound_value

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


def _canonical(device: DeviceLike) -> Devices:
    if device is None or isinstance(device, str):
        return Device.canonicalize(device)
    return checked_device(device, dtypes.bool)


class Evaluation(TensorBase):
    def realize(self: Tensor, *lst: TensorBase, do_update_stats: bool = True) -> Tensor:
        """Computes this tensor and the others together, and returns this one.

        >>> (Tensor([1, 2]) * 2).realize().schedule()
        []
        """
        versions = []
        for tensor in (self,) + lst:
            if type((impl := tensor._use()).storage) is not DiskStorage:
                versions.append(version_to_realize(impl))
        if active_trace.get() is None:
            realize(versions)
        else:  # a recording runs as a whole, once it is complete
            for version in versions:
                version.wants_buffer = True
        return self

    def _bring_along(self: Tensor, *companions: Storage | StorageVersion) -> None:
        """Has these computed whenever this tensor's value is, if anything still needs them."""
        self._use().read().companions = tuple(map(weakref.ref, companions))

    def _read(self: Tensor) -> npt.NDArray[Any]:
        """A copy of the elements, in their own dtype."""
        refuse_while_recording("read a tensor's value")
        impl = self._impl
        if isinstance(impl.storage, DiskStorage):
            return impl.storage.view(impl.region).read()
        realize([version := version_to_realize(impl)])
        is_whole = version.impl is not None and version.impl() is impl.storage
        if is_whole and holder(impl.region) is not impl.storage.region:
            realize([version := StorageVersion.of(tensors.detach(impl.read()))])
        if type(self.device) is tuple and UOp in map(type, impl.storage.shape):
            return self.to(self.device[0])._read()  # shards are joined by their fixed sizes
        shape = tuple(map(bound_value, self.shape))
        with engine_lock:
            assert version.buffer is not None
            raise_if_failed(version)
            return version.buffer.to_array(shape, self.dtype.numpy)

    def _file_array(self: Tensor) -> FileArray:
        """Where the elements of a tensor on disk are."""
        refuse_while_recording("read a tensor's value")
        storage = self._impl.storage
        assert isinstance(storage, DiskStorage)
        return storage.view(self._impl.region)

    @property
    def _on_disk(self: Tensor) -> bool:
        return type(self._impl.storage) is DiskStorage

    def data(self: Tensor) -> memoryview:
        """A copy of the elements as a buffer. Floats that Python lacks come as their bits.

        >>> Tensor([1, 2], dtype="uint8").data().tobytes()
        b'\\x01\\x02'
        """
        lacked = self.dtype.is_narrow_float and self.dtype is not dtypes.float16
        return self._read().view((unsigned_of(self.dtype) if lacked else self.dtype).numpy).data

    def numpy(self: Tensor) -> npt.NDArray[Any]:
        """A copy of the elements. Floats that NumPy lacks are widened to float32.

        >>> Tensor([1.5], dtype="bfloat16").numpy()
        array([1.5], dtype=float32)
        """
        lacked = self.dtype.is_narrow_float and self.dtype is not dtypes.float16
        return self._read().astype(np.float32) if lacked else self._read()

    def tolist(self: Tensor) -> Any:
        """The elements as nested lists.

        >>> Tensor([[1], [2]]).tolist()
        [[1], [2]]
        """
        return self.numpy().tolist()

    def item(self: Tensor) -> Any:
        """The only element, as a Python scalar.

        >>> Tensor([1, 2]).sum().item()
        3
        """
        if bound_value(self.numel()) != 1:
            raise MismatchError(f"item() needs exactly one element, but the shape is {self.shape}")
        return self.numpy().item()

    def assign(self: Tensor, x: object) -> Tensor:
        """Writes `x`, broadcast or widened, into this tensor's storage. Views see the write.

        >>> tensor = Tensor([1, 2])
        >>> view, earlier = tensor[1:], tensor + 0
        >>> tensor.assign(7).tolist(), view.tolist(), earlier.tolist()
        ([7, 7], [7], [1, 2])
        """
        value = self._value_to_write(x, self.shape)
        self._write(value, x)
        return self

    def _value_to_write(
        self: Tensor, x: object, shape: tuple[Any, ...], convert: bool = False
    ) -> UOp:
        if isinstance(x, bool | int | float):
            check_fits(x, self.dtype)
            return UOp.const(self.dtype, x)
        device = None if self._on_disk else self.device
        given = x if isinstance(x, Evaluation) else type(self)(x, device, self.dtype)
        given = given.to(device) if given._on_disk else given
        if device not in (None, given.device):
            raise MismatchError(f"cannot write a tensor on {given.device} to one on {self.device}")
        if not convert and least_upper_dtype(given.dtype, self.dtype) is not self.dtype:
            raise MismatchError(
                f"cannot write {given.dtype.name} to a {self.dtype.name} tensor: cast it first"
            )
        value = given._node.cast(self.dtype)
        while len(value.shape) > len(shape) and value.shape[0] == 1:
            value = tensors.reshape(value, value.shape[1:])
        if broadcast(shape, value.shape) != shape:  # of equal symbolic sizes, the first is kept
            raise ValueError(f"cannot write shape {given.shape} to shape {shape}")
        return value

    def _write(self: Tensor, value: UOp, source: object) -> None:
        """Replaces all of this tensor's elements by `value`, which was computed from `source`."""
        impl = self._use()
        storage = impl.storage
        if (trace := active_trace.get()) is not None:
            trace.check_write(storage)
        if impl.region is not storage.region and overlaps(impl.region):
            raise RuntimeError(
                f"cannot write to this view of shape {self.shape}: its elements overlap"
            )
        if isinstance(storage, DiskStorage):
            storage.store(impl.region, type(self)(tensors.detach(value))._read())
            return
        flags = impl.flags  # if they are a leaf storage's own, its write detaches the value
        if flags is not storage.flags and (flags.is_leaf or flags.requires_grad is False):
            value = tensors.detach(value)
        elif isinstance(source, TensorBase) and source.requires_grad and not storage.flags.is_leaf:
            storage.flags.requires_grad = self.dtype.is_float or storage.flags.requires_grad
            storage.note_rearranged()
        with engine_lock:
            if storage.losses:
                note_stepped(storage)
            storage.write(impl.region, tensors.to_device(value, self.device))
            if trace is not None:
                trace.note_write(storage)
        if storage.exported and not self._is_input():  # others can see its memory at any time
            realize([storage.version])
            wait_for([storage])
            raise_if_failed(storage.version)

    def _move_in(self: Tensor, value: Tensor) -> None:
        """`assign(value).realize()`, with no copy where it can have the memory of `value`."""
        impl, storage = self._use(), self._impl.storage
        if impl.region is not storage.region or storage.exported or active_trace.get() is not None:
            self.assign(value).realize()
            return
        with engine_lock:
            computed = value.realize()._impl.storage.version
            assert computed.buffer is not None
            storage.advance(StorageVersion.holding(computed.buffer, storage.dtype, storage.shape))
            storage.home, storage.writes_in_place, storage.version.checks = (
                None,
                False,
                computed.checks,
            )

    def replace(self: Tensor, x: TensorBase, allow_shape_mismatch: bool = False) -> Tensor:
        """Makes this object stand for `x`. Its old storage, and views of that, are untouched.

        Only tied weights that `get_parameters` has left out in favour of this one follow it.

        >>> Tensor([1, 2]).replace(Tensor([0.5, 1.5])).tolist()
        [0.5, 1.5]
        """
        if not allow_shape_mismatch and x.shape != self.shape:
            raise MismatchError(
                f"cannot replace a tensor of shape {self.shape} by one of {x.shape}"
            )
        if x.dtype.is_complex is not self.dtype.is_complex:
            raise TypeError(f"cannot replace a {self.dtype.name} tensor by one of {x.dtype.name}")
        theirs, flags, born = x._use(), self._impl.flags, self._born
        if (trace := active_trace.get()) is not None:
            trace.note_repointed(self)
        old, self._impl.owner = self._impl, None
        self._settle_in(View(theirs, theirs.region))
        old.storage.note_rearranged()
        self._born = born
        if flags.is_leaf or (flags.requires_grad is None and x.requires_grad is False):
            self._impl.flags = Flags(None)
            self.requires_grad = flags.requires_grad
        if old.storage.ties and old.storage is not theirs.storage and old.shape == self.shape:
            self._bring_ties(old)
        return self

    def _bring_ties(self: Tensor, old: StorageOrView) -> None:
        """Points the tied views of this tensor's `old` storage at its new one."""
        for tied in [each for reference in old.storage.ties if (each := reference()) is not None]:
            impls = [tied._impl]
            while impls[-1] is not old and isinstance(impls[-1], View):
                impls.append(impls[-1].parent)
            if impls[-1] is old and len(impls) > 1:
                region = tensors.view_of(self._impl.region, impls[0].region, old.region)
                tied._impl.owner, born = None, tied._born
                tied._settle_in(View(self._impl, region, impls[0].is_detached > old.is_detached))
                tied._born = born
                self._impl.storage.ties = [*self._impl.storage.ties, weakref.ref(tied)]
                if (trace := active_trace.get()) is not None:
                    trace.note_repointed(tied)

    def clone(self: Tensor, device: DeviceLike = None) -> Tensor:
        """An independent copy, on `device` if one is given.

        >>> tensor = Tensor([1, 2])
        >>> twin = tensor.clone()
        >>> tensor[0] = 9
        >>> twin.tolist()
        [1, 2]
        """
        device = self.device if device is None else device
        if self._on_disk and device == self.device:
            array = self._file_array()
            return self._at(DiskStorage(array.holding(array.read())))
        if self._on_disk:
            return self._at(loaded_storage(self._file_array(), device))
        if disk_path(device):
            return self._at(stored_storage(self._read(), device))
        return self._derive(tensors.to_device(self._node, checked_device(device, self.dtype)))

    def to(self: Tensor, device: DeviceLike) -> Tensor:
        """An independent copy on `device`, or on each of several; None is the default device.

        >>> Tensor([1, 2]).to("cpu:1").device
        'CPU:1'
        """
        return self.clone(_canonical(device))

    def to_(self: Tensor, device: DeviceLike) -> Tensor:
        """Moves this object, and its gradient, to `device`.

        >>> tensor = Tensor([1, 2])
        >>> tensor.to_("CPU:1") is tensor, tensor.device
        (True, 'CPU:1')
        """
        if _canonical(device) == self.device:
            return self
        if self.grad is not None:
            self.grad = self.grad.to(device)
        return self.replace((self.detach() if self._impl.flags.is_leaf else self).to(device))

    def contiguous(self: Tensor, *args: object, **kw: object) -> Tensor:
        """An independent copy that is stored in a buffer of its own, rather than fused.

        >>> Tensor([[1, 2]]).T.contiguous().tolist()
        [[1], [2]]
        """
        return self.clone() if self._on_disk else self._derive(tensors.contiguous(self._node))

    def detach(self: Tensor) -> Tensor:
        """An alias through which no gradient flows.

        >>> x = Tensor([3.0])
        >>> (x * x.detach()).sum().gradient(x)[0].tolist()
        [3.0]
        """
        impl = self._use()
        release_loss(impl.storage.version)
        return self._at(View(impl, impl.region, detached=True))

    def kernelize(self: Tensor, *lst: TensorBase) -> Tensor:
        """Gives these tensors buffers of their own when they are computed, and returns this one.

        >>> doubled = (Tensor([1, 2]) * 2).kernelize()
        >>> (doubled + doubled.flip(0)).tolist()
        [6, 6]
        """
        for impl in self._use(), *[tensor._use() for tensor in lst]:
            impl.storage.read().wants_buffer = True
        return self

    def fuse(self: Tensor) -> Tensor:
        """This value. Fusion needs no asking: the scheduler does it wherever it pays.

        >>> Tensor([1, 2]).sum().fuse().item()
        3
        """
        return self.clone()

    def schedule(self: Tensor, *lst: TensorBase) -> list[Step]:
        """The launches and copies that `realize` would run now. Nothing is run or changed.

        >>> len(((Tensor([1, 2]) + 1) * 2).schedule())
        1
        """
        return self.schedule_with_vars(*lst)[0]

    def schedule_with_vars(self: Tensor, *lst: TensorBase) -> tuple[list[Step], dict[str, Scalar]]:
        """`schedule`, and the values of the variables that it needs, by name.

        >>> n = UOp.variable("n", 1, 3).bind(2)
        >>> Tensor([1, 2, 3])[:n].sum().schedule_with_vars()[1]
        {'n': 2}
        """
        impls = self._use(), *[tensor._use() for tensor in lst]
        with engine_lock:
            versions = dict.fromkeys(map(version_to_realize, impls))
            if not (outputs := [version for version in versions if version.buffer is None]):
                return [], {}
            key, donated = key_with_writes(outputs)
            from loomgrad.runtime.compiler import schedule  # late, to keep `import loomgrad` quick

            steps = list(schedule(*key.graph(outputs), donated).steps)
        named = [bind for bind in key.binds if bind.tag is None]  # others seed random draws
        return steps, {bind.src[0].arg.name: bind.val for bind in named}

    def custom_kernel(
        self: Tensor,
        *lst: Tensor,
        fxn: Callable[..., UOp],
        grad_fxn: GradientFunction | None = None,
    ) -> list[Tensor]:
        """Runs the kernel that `fxn` builds from a node for each tensor, and returns the tensors.

        It acts as if its statements ran in order. Out of range, loads give 0 and stores do nothing.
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

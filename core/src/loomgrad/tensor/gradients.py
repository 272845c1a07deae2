"""Gradients."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

from loomgrad.autodiff.backprop import backpropagate, history
from loomgrad.engine.lineage import forget_history, lost_ancestors
from loomgrad.engine.storage import Place, Version
from loomgrad.errors import MismatchError
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.evaluation import Evaluation
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops


class _TensorRule(NamedTuple):
    """A gradient rule that is written with tensors, as one on nodes."""

    kind: type[TensorBase]
    rule: Callable[..., Sequence[TensorBase | None]]

    def __call__(self, g: UOp, node: UOp) -> list[UOp | None]:
        found = self.rule(*map(self.kind._of, (g, node, *node.src[1:])))
        pairs = zip(found, node.src[1:], strict=True)
        return [None if part is None else part._node.cast(source.dtype) for part, source in pairs]


class Gradients(Evaluation):
    def requires_grad_(self, requires_grad: bool | None = True) -> Self:
        """Sets `requires_grad`, and returns this tensor."""
        self.requires_grad = requires_grad
        return self

    def _with_gradient(
        self, rule: Callable[..., Sequence[Self | None]], *inputs: Self, **fixed: Any
    ) -> Self:
        """This value, differentiated by `rule(g, result, *inputs, **fixed)` and not by its history.

        The rule gives a gradient for each input. It must use no tensor but its arguments.
        """
        wrapped = _TensorRule(type(self), functools.partial(rule, **fixed))
        sources = (self._node, *[each._node for each in inputs])
        return inputs[0]._derive(
            UOp(Ops.CUSTOM_GRADIENT, self.dtype, sources, wrapped), *inputs[1:]
        )

    def _seed(self, gradient: TensorBase | None) -> UOp:
        if not self.dtype.is_float:
            raise RuntimeError(f"only float tensors have gradients, and this is {self.dtype.name}")
        if gradient is not None:
            return tensors.expand(
                self._value_to_write(gradient, self.shape, convert=True), self.shape
            )
        if self.numel() != 1:
            raise MismatchError(f"the gradient of a tensor of shape {self.shape} must be given")
        return tensors.full(self.shape, 1, self.dtype, self.device)

    def gradient(
        self, *targets: Self, gradient: TensorBase | None = None, materialize_grads: bool = False
    ) -> list[Self]:
        """The gradient with respect to each target, itself differentiable; zeros if unrelated."""
        seed, nodes = self._seed(gradient), history(self._node)
        for target in targets:
            if not target.dtype.is_float:
                raise RuntimeError(
                    f"only float tensors have gradients, and a target is {target.dtype.name}"
                )
        places = {target._place for target in targets}
        places |= {place.cell for place in places if place.region is place.cell.region}
        _require_history(nodes, places.__contains__)
        wanted = [target._node for target in targets]
        found = backpropagate(nodes, seed, set(wanted))
        flag = self.requires_grad
        return [
            self._of(found[node] if node in found else tensors.full_like(node, 0), flag)
            for node in wanted
        ]

    def backward(self, gradient: TensorBase | None = None) -> Self:
        """Adds this tensor's gradient to `.grad` of each live tensor that requires one."""
        seed, nodes = self._seed(gradient), history(self._node)
        _require_history(
            nodes, lambda place: bool(place.flags.requires_grad and place.flags.is_leaf)
        )
        versions = [node for node in nodes if isinstance(node, Version)]
        receivers = {node: owner for node in versions if (owner := _receiver(node)) is not None}
        for node, part in backpropagate(nodes, seed, receivers.keys()).items():
            owner, addition = receivers[node], self._of(tensors.detach(part), False)
            if (total := owner.grad) is None:
                owner.grad = addition
            else:
                total._write(total._node + addition._node, None)
        for version in versions:
            version.keeps_history = False
        forget_history([version for version in versions if version.buffer and version.src])
        return self


def _receiver(version: Version) -> Any:
    """The tensor whose `.grad` this version adds to. A leaf's older versions count as it."""
    place = version.place and version.place()
    if place is None or not place.flags.requires_grad:
        return None
    owner = place.owner and place.owner()
    if owner is None or not (place.flags.is_leaf or version.holder):
        return None
    trace = active_trace.get()
    return owner if trace is None or trace.knows(owner) else None


def _require_history(nodes: list[UOp], is_target: Callable[[Place], bool]) -> None:
    for place in lost_ancestors(nodes):
        if is_target(place):
            raise RuntimeError(
                f"the gradient for a tensor of shape {place.shape} needs history that is gone. History"
                " outlives realize() only for results of requires_grad=True tensors, and only until"
                " backward(); a TinyJit result has none. Use detach() where no gradient should flow."
            )

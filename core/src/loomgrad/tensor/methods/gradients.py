"""Gradients."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from loomgrad.errors import MismatchError
from loomgrad.ops.autodiff import backpropagate, downstream, history
from loomgrad.ops.gradients import differentiate
from loomgrad.runtime.device import engine_lock
from loomgrad.tensor.autocasting import autocast
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.composites import undeferred
from loomgrad.tensor.storage.provenance import forget_history, lost_ancestors, release_loss
from loomgrad.tensor.storage.tapes import deferred_gradients
from loomgrad.tensor.storage.versions import Storage, StorageOrView, StorageVersion, View
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import keeps_lines
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class TensorRule(NamedTuple):
    """A gradient rule that is written with tensors, as one on nodes."""

    kind: type[TensorBase]
    rule: Callable[..., Sequence[TensorBase | None]]

    def __call__(self, g: UOp, node: UOp) -> list[UOp | None]:
        with undeferred(), autocast(enabled=False):  # it may be in the body of a loop
            found = self.rule(*map(self.kind._of, (g, node, *node.src[1:])))
        pairs = zip(found, node.src[1:], strict=True)
        return [None if part is None else part._node.cast(source.dtype) for part, source in pairs]


class Gradients(TensorBase):
    def requires_grad_(self: Tensor, requires_grad: bool | None = True) -> Tensor:
        """Sets `requires_grad`, and returns this tensor.

        >>> Tensor([1.0]).requires_grad_().requires_grad
        True
        """
        self.requires_grad = requires_grad
        return self

    def is_param_(self: Tensor, is_param: bool = True) -> Tensor:
        """Sets `is_param`, and returns this tensor.

        >>> Tensor([1.0]).is_param_(False).requires_grad
        False
        """
        self.is_param = is_param
        return self

    def contiguous_backward(self: Tensor) -> Tensor:
        """This value, whose gradient is stored in a buffer of its own rather than fused.

        >>> x = Tensor([3.0])
        >>> (x.contiguous_backward() * x).sum().gradient(x)[0].tolist()
        [6.0]
        """
        return self._with_gradient(lambda g, *_: (g.contiguous(),), self)

    def _with_gradient(
        self: Tensor, rule: Callable[..., Sequence[Tensor | None]], *inputs: Tensor, **fixed: Any
    ) -> Tensor:
        """This value, differentiated by `rule(g, result, *inputs, **fixed)` and not by its history.

        The rule gives a gradient for each input. It must use no tensor but its arguments.
        """
        wrapped = TensorRule(type(self), functools.partial(rule, **fixed))
        sources = (self._node, *[each._node for each in inputs])
        return inputs[0]._derive(
            UOp(Ops.CUSTOM_GRADIENT, self.dtype, sources, wrapped), *inputs[1:]
        )

    def _seed(self: Tensor, gradient: TensorBase | None) -> UOp:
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
        self: Tensor,
        *targets: Tensor,
        gradient: TensorBase | None = None,
        materialize_grads: bool = False,
    ) -> list[Tensor]:
        """The gradient with respect to each target, itself differentiable; zeros if unrelated.

        >>> x = Tensor([1.0, 3.0])
        >>> (x * x).sum().gradient(x)[0].tolist()
        [2.0, 6.0]
        """
        seed, nodes = self._seed(gradient), history(self._node)
        for target in targets:
            if not target.dtype.part.is_float:
                raise RuntimeError(
                    f"only float tensors have gradients, and a target is {target.dtype.name}"
                )
        impls = {target._use() for target in targets}
        impls |= {impl.storage for impl in impls if impl.region is impl.storage.region}
        _require_history(nodes, impls.__contains__)
        wanted = {
            node: impl
            for node in nodes
            if isinstance(node, StorageVersion) and (impl := node.receiver) in impls
        }
        totals: dict[StorageOrView | None, UOp] = {}
        for node, part in _differentiate(nodes, seed, wanted.keys()).items():
            impl, part = wanted[node], tensors.split(part, node.axis)  # type: ignore[index]
            totals[impl] = totals[impl] + part if impl in totals else part
        zeros = {each._impl: tensors.full_like(each._impl.read(), 0) for each in targets}
        found = [totals.get(each._impl, zeros[each._impl]) for each in targets]
        return [x._of(node, self.requires_grad) for x, node in zip(targets, found, strict=True)]

    def backward(self: Tensor, gradient: TensorBase | None = None) -> Tensor:
        """Adds this tensor's gradient to `.grad` of each live tensor that requires one.

        >>> x = Tensor([1.0, 3.0], requires_grad=True)
        >>> (x * x).sum().backward().item(), x.grad.tolist()
        (10.0, [2.0, 6.0])
        """
        seed, nodes = self._seed(gradient), history(self._node)
        _require_history(nodes, lambda impl: impl.flags.is_parameter)
        versions = [node for node in nodes if isinstance(node, StorageVersion)]
        receivers: dict[UOp, Any] = {
            node: owner for node in versions if (owner := _owner_of_gradient(node)) is not None
        }
        scalars = [each for each in versions if each.src and set(each.shape) <= {1}]
        losses = [each for each in scalars if isinstance(each.holder, Storage)]
        release_loss(self._impl.storage.version)
        references = list(map(weakref.ref, losses))
        for owner in receivers.values():
            if (storage := owner._impl.storage).flags.is_leaf:
                storage.losses = [
                    *[each for each in storage.losses if each() is not None],
                    *references,
                ]
            if (parameter := _parameter_viewed_by(owner)) is not None and parameter.grad is None:
                owner.grad = None  # or a tied view's would pile up, since no optimizer clears it
        for node, part in _gradients_for(nodes, seed, receivers.keys(), scalars).items():
            owner, placed = receivers[node], tensors.split(part, node.axis)
            if placed.op is Ops.RESHAPE and placed.src[0].shape == owner._impl.shape:
                placed = placed.src[0]  # an argument's gradient keeps its symbolic shape
            addition = owner._of(tensors.detach(placed), False)
            addition._bring_along(*losses)  # or reading a loss would run the model again
            with engine_lock:  # other threads may add to it too
                if (total := owner.grad) is None:
                    owner.grad = addition
                else:
                    total = total._as_stored()
                    total._write(total._node + addition._impl.read(), None)
        for version in versions:
            version.keeps_history = False
        forget_history([each for each in versions if each.buffer and each.src and not each.depth])
        if partition := next((x._partition for x in receivers.values() if x._partition), None):
            leaves = [x for x in dict.fromkeys(receivers.values()) if x._impl.flags.is_leaf]
            partition.end_backward({x: x.grad for x in leaves if x.grad is not None})
        return self


def _parameter_viewed_by(tensor: TensorBase) -> TensorBase | None:
    impl = tensor._impl
    while isinstance(impl, View) and impl.flags is impl.parent.flags:
        impl = impl.parent
    is_view = impl is not tensor._impl and impl.flags.is_parameter
    owner: TensorBase | None = impl.owner() if is_view and impl.owner else None
    if owner is None or (trace := active_trace.get()) is None:
        return owner
    return None if tensor in trace.originals else trace.alias_of(owner)


def _gradients_for(
    nodes: list[UOp], seed: UOp, targets: Collection[UOp], losses: Collection[UOp]
) -> dict[UOp, UOp]:
    """Deferred if they can be. Those of `losses` are not: kept, they would hold the whole graph."""
    terms = {each for each in losses if each in targets}
    others = {each: None for each in targets if each not in terms}
    may_defer = others and active_trace.get() is None and not keeps_lines()
    if not may_defer or (found := deferred_gradients(nodes[-1], seed, others)) is None:
        return _differentiate(nodes, seed, targets)
    for node in nodes:
        if type(node) is StorageVersion:
            node.seen = False
    last = nodes[min(map(nodes.index, terms), default=len(nodes)) :]
    return found | backpropagate(last, {nodes[-1]: seed}, terms, downstream(last, terms))


def _differentiate(nodes: list[UOp], seed: UOp, targets: Collection[UOp]) -> dict[UOp, UOp]:
    """Meeting a value again in a gradient is no reason to store it, so that is forgotten."""
    reached, known = downstream(nodes, targets), set(nodes)
    passed = reached.difference(targets)
    bodies = [node.src[0] for node in passed if node.op is Ops.CUSTOM_GRADIENT]
    for node in (*passed, *toposort(bodies, lambda node: node not in known)):
        if isinstance(node, StorageVersion):
            node.seen = False
    return differentiate(nodes, seed, targets, reached)


def _owner_of_gradient(version: StorageVersion) -> TensorBase | None:
    """The tensor whose `.grad` this version adds to."""
    impl = version.receiver
    if impl is None or not impl.flags.requires_grad:
        return None
    owner: TensorBase | None = None if impl.owner is None else impl.owner()
    if owner is None or (trace := active_trace.get()) is None:
        return owner
    if (original := trace.originals.get(owner)) is None:
        return trace.alias_of(owner)
    # An alias that is a view of its argument passes the gradient on to it.
    return None if getattr(impl, "parent", None) is original._impl else owner


def _require_history(nodes: list[UOp], is_target: Callable[[StorageOrView], bool]) -> None:
    lost = list(lost_ancestors(nodes))
    if (trace := active_trace.get()) is not None:  # a replay knows its inputs' values, no more
        inputs = set(trace.versions.values())
        outside = history(*[source for node in nodes if node in inputs for source in node.src])
        lost += [
            each.receiver for each in outside if isinstance(each, StorageVersion) and each.receiver
        ]
    for impl in lost:
        if is_target(impl):
            raise RuntimeError(
                f"the gradient for a tensor of shape {impl.shape} needs history that is gone."
                " History outlives realize() only for results of requires_grad=True tensors, and"
                " only until backward(); it neither enters nor leaves a TinyJit. Use detach()"
                " where no gradient should flow."
            )

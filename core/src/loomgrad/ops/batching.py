"""Batching, as `vmap` does it: turns a graph for one example into one for a first axis of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from loomgrad.ops.loops import LoopBuilder, parameters_of, placeholder, scan_op
from loomgrad.ops.registry import results_of
from loomgrad.ops.vjps import GradientRule, Gradients
from loomgrad.uop import tensors
from loomgrad.uop.args import Padding, Size, Slice
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.shapes import broadcast, left_pad


class Batch:
    """`stacks` has all the examples of some nodes. Nothing under the `outer` ones varies."""

    def __init__(self, size: Size, stacks: Mapping[UOp, UOp], outer: Iterable[UOp] = ()) -> None:
        self.size, self._stacks = size, dict(stacks)
        self._seen = {*stacks, *outer}
        self._results: dict[UOp, Sequence[UOp]] = {}

    def __contains__(self, node: UOp) -> bool:
        """Whether it differs between examples."""
        return node in self._stacks

    def of(self, node: UOp, rank: int = 0) -> UOp:
        """All the examples of a node, each with at least `rank` axes."""
        for each in toposort([node], lambda each: each not in self._seen):
            self._seen.add(each)
            if any(source in self for source in each.src):
                self._stacks[each] = self._rewritten(each)
        shape = self.size, *left_pad(node.shape, max(rank, len(node.shape)))
        if node in self:
            return tensors.reshape(self._stacks[node], shape)
        return tensors.expand(node, shape)

    def broadcasting(self, nodes: Sequence[UOp]) -> list[UOp]:
        """For operands that broadcast, among which one that does not vary can stay as it is."""
        rank = max(len(each.shape) for each in nodes)
        return [self.of(each, rank) if each in self else each for each in nodes]

    def _rewritten(self, node: UOp) -> UOp:
        if node.op in ELEMENTWISE:
            return node.with_src(*self.broadcasting(node.src))
        if node.op is Ops.RESULT:
            return self._results[node.src[0]][int(node.arg)]
        if node.op is not Ops.NAMED:
            return _RULES.get(node.op, _one_by_one)(self, node)
        operation = node.arg.operation
        is_plain = operation.vjp is None and not operation.is_opaque
        found = (operation.batching or (by_decomposition if is_plain else in_a_loop))(self, node)
        results: Sequence[UOp] = [found] if isinstance(found, UOp) else found
        return self._results.setdefault(node, results)[0]


def _called(node: UOp, operands: Iterable[UOp], **changes: Any) -> Any:
    return node.arg.operation(*operands, **node.arg.keywords | changes)


def by_decomposition(batch: Batch, node: UOp) -> list[UOp]:
    return [*map(batch.of, node.arg.operation.decomposed(node))]


def in_a_loop(batch: Batch, node: UOp) -> list[UOp]:
    """The last resort: a scan over the examples."""
    loop = LoopBuilder(batch.size, node.device)
    loop.outer.update(node.src)
    step = node.with_src(*[loop.row(batch.of(x)) if x in batch else x for x in node.src])
    found = results_of(step) if node.op is Ops.NAMED else step
    return loop.finish({}, [found] if isinstance(found, UOp) else found)[1]


def along_axes(batch: Batch, node: UOp) -> Any:
    """For an operation whose operands broadcast, and whose `axes` count from the first."""
    axes = tuple(axis + 1 for axis in node.arg.keywords["axes"])
    return _called(node, batch.broadcasting(node.src), axes=axes)


def over_leading_axes(batch: Batch, node: UOp) -> Any:
    """For an operation on the last axes, whose operands have the same batch axes before those."""
    rank = max(len(each.shape) for each in node.src)
    return _called(node, [batch.of(x, rank) if x.shape or x in batch else x for x in node.src])


def batched_body(batch: Batch, body: UOp, varying: Iterable[int]) -> UOp:
    """A closed graph, in which the parameters of those slots and all the results have examples."""
    parameters = parameters_of(body)
    chosen = [parameters[slot] for slot in varying if slot in parameters]
    stacks = {x: x.replace(arg=x.arg._replace(shape=(batch.size, *x.shape))) for x in chosen}
    return UOp.sink(*map(Batch(batch.size, stacks).of, body.src))


@scan_op.register_batching
def _of_loop(batch: Batch, node: UOp) -> Any:
    form, (steps, *operands) = node.arg.keywords, node.src
    if form["checks"]:  # whose flags are scalars
        return in_a_loop(batch, node)
    carries, rows = form["carries"], range(form["carries"], form["carries"] + form["sequences"])
    varying = [at for at, each in enumerate(operands) if at < carries or each in batch]

    def swapped(x: UOp) -> UOp:
        return tensors.permute(x, (1, 0, *range(2, len(x.shape))))

    for at in varying:
        operands[at] = swapped(batch.of(operands[at])) if at in rows else batch.of(operands[at])
    body = batched_body(batch, form["body"], varying)
    nothing, *results = _called(node, (steps, *operands), body=body)
    return [
        tensors.expand(nothing, (batch.size,)),
        *results[:carries],
        *map(swapped, results[carries:]),
    ]


def _one_by_one(batch: Batch, node: UOp) -> UOp:
    return in_a_loop(batch, node)[0]


def _same(batch: Batch, node: UOp) -> UOp:
    return node.with_src(batch.of(node.src[0]))


def _with_arg(change: Callable[[Any, Size], Any]) -> Callable[[Batch, UOp], UOp]:
    return lambda batch, node: node.replace(
        src=(batch.of(node.src[0]),), arg=change(node.arg, batch.size)
    )


def _picks(batch: Batch, indices: Sequence[UOp], has_rows: bool = True) -> list[UOp]:
    """If what they index `has_rows` for the examples, each example picks within its own."""
    shape = batch.size, *broadcast(*[each.shape for each in indices])
    return [tensors.positions(shape, 0)] * has_rows + batch.broadcasting(indices)


def _of_gather(batch: Batch, node: UOp) -> UOp:
    x, *indices = node.src
    return tensors.gather(batch.of(x) if x in batch else x, _picks(batch, indices, x in batch))


def _of_scatter(batch: Batch, node: UOp) -> UOp:
    x, values, *indices = node.src
    return tensors.scatter(batch.of(x), batch.of(values), _picks(batch, indices), node.arg)


def _of_update(batch: Batch, node: UOp) -> UOp:
    x, region, value = node.src
    whole = next(each for each in region.toposort() if each.op is Ops.EMPTY)
    regions = Batch(batch.size, {whole: tensors.empty((batch.size, *x.shape), whole.dtype)})
    return tensors.update(batch.of(x), regions.of(region), batch.of(value))


def _of_check(batch: Batch, node: UOp) -> UOp:
    x, flag = node.src
    worst = tensors.reshape(tensors.reduce(batch.of(flag), Ops.MAX, [0]), ())
    return node.with_src(batch.of(x), worst if flag in batch else flag)


class _BatchedRule(NamedTuple):
    """A custom gradient's rule, for each example."""

    rule: GradientRule

    def __call__(self, g: UOp, node: UOp) -> Gradients:
        stacks = g, *node.src
        examples = [placeholder(each.shape[1:], each.dtype, g.device) for each in stacks]
        parts = self.rule(examples[0], node.replace(src=tuple(examples[1:]), arg=self.rule))
        batch = Batch(g.shape[0], dict(zip(examples, stacks, strict=True)))
        pairs = zip(parts, examples[2:], strict=True)
        return [None if x is None else batch.of(tensors.sum_to(x, y.shape)) for x, y in pairs]


def _shifted(axes: Iterable[int]) -> tuple[int, ...]:
    return tuple(axis + 1 for axis in axes)


_RULES: dict[Ops, Callable[[Batch, UOp], UOp]] = {
    **dict.fromkeys((Ops.COPY, Ops.CONTIGUOUS, Ops.DETACH), _same),
    Ops.BUFFER: lambda batch, x: batch.of(x.src[0]),
    Ops.RESHAPE: lambda batch, x: tensors.reshape(batch.of(x.src[0]), (batch.size, *x.shape)),
    Ops.EXPAND: lambda batch, x: tensors.expand(
        batch.of(x.src[0], len(x.shape)), (batch.size, *x.shape)
    ),
    Ops.PERMUTE: _with_arg(lambda order, _: (0, *_shifted(order))),
    Ops.SHRINK: _with_arg(lambda slices, size: (Slice(0, size), *slices)),
    Ops.PAD: _with_arg(lambda paddings, _: (Padding(0, 0, 0), *paddings)),
    Ops.UNFOLD: _with_arg(lambda window, _: window._replace(axis=window.axis + 1)),
    Ops.SPLIT: _with_arg(lambda axis, _: None if axis is None else axis + 1),
    **dict.fromkeys(
        (Ops.REDUCE_AXIS, Ops.SCAN), _with_arg(lambda x, _: x._replace(axes=_shifted(x.axes)))
    ),
    Ops.GATHER: _of_gather,
    Ops.SCATTER: _of_scatter,
    Ops.UPDATE: _of_update,
    Ops.CHECK: _of_check,
    Ops.CUSTOM_GRADIENT: lambda batch, x: x.replace(
        src=tuple(map(batch.of, x.src)), arg=_BatchedRule(x.arg)
    ),
}

"""Flash attention as a loop over the keys, in which each score lives for one step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.dtype import DType, dtypes
from loomgrad.ops.registry import Loop, Read
from loomgrad.plugin.target import Target
from loomgrad.settings import NOOPT
from loomgrad.uop.args import AVERAGE, ROW_MAX, ROW_SUM, WEIGHTED_SUM, Shape
from loomgrad.uop.graph import TRUE, ZERO, UOp
from loomgrad.uop.indexing import Index, broadcast_index, fresh_index, ranges_in, ranges_used
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import along_keys
from loomgrad.uop.shapes import broadcast, count_hint, size_hint, upper

_DEPTH_NUMBERS = 198  # of the products' ranges
_MOST_SCORE_OPS = 64
_SPARE_BUFFERS = 5  # for results and scratch


def argument(slot: int, dtype: DType) -> UOp:
    """Stands for an operand in a score body."""
    return UOp.variable(f"x{slot}", dtype.min, dtype.max, dtype)


def apply_body(body: UOp, operands: Sequence[UOp]) -> UOp:
    """A score body on scalars or on tensors."""
    variables = (node for node in body.toposort() if node.op is Ops.DEFINE_VAR)
    return body.substitute({x: operands[int(x.arg.name[1:])].cast(x.dtype) for x in variables})


def scores_shape(factors: Sequence[UOp], values: Sequence[UOp], captured: Sequence[UOp]) -> Shape:
    """(..., M, N), with the batch axes of all the operands."""
    batches = [(*each.shape[:-2], 1, 1) for each in (*factors, *values)]
    matrix = factors[0].shape[-2], factors[1].shape[-2]
    return broadcast(*batches, matrix, *[each.shape for each in captured])


class _Parts(NamedTuple):
    """The positions of a node's operands."""

    value: int
    factors: range
    captured: range
    is_transposed: bool


class _Flash(Loop):
    writes_rows = True

    def parts(self, node: UOp) -> _Parts:
        raise NotImplementedError

    def refusal(self, node: UOp, target: Target) -> str | None:
        value, factors, captured, _ = self.parts(node)
        score, matrices = node.arg.keywords["score"], [node.src[at] for at in (*factors, value)]
        (queries, _), (keys, _) = (each.shape[-2:] for each in matrices[:2])
        if NOOPT.value:
            return "NOOPT is set"
        if score.dtype is not dtypes.float32 or 0 in node.shape:
            return "its scores are not float32, or there are none"
        if upper(keys) < 2 or size_hint(queries) < target.attention_queries:
            return "it has too few queries or keys"
        for width in (each.shape[-1] for each in matrices):
            if not (isinstance(width, int) and 1 < width <= target.attention_width):
                return f"the target has no flash attention for heads of {width}"
        stored = [at for at in captured if node.src[at].device is not None]
        if len(stored) + len(factors) // 2 + _SPARE_BUFFERS > target.max_buffers:
            return "it reads too many buffers"
        if sum(bool(each.src) for each in score.toposort()) > _MOST_SCORE_OPS:
            return "its score body is too long"
        return None

    def materialized(self, node: UOp) -> list[UOp]:
        """Kernels take true matrices, which a broadcast, such as a sum's gradient, is not."""
        value, factors, _, _ = self.parts(node)
        indexed = [
            (x, fresh_index(x.shape, 0)) for x in map(node.src.__getitem__, (value, *factors))
        ]
        return [x for x, index in indexed if not ranges_used(x, index) >= {*ranges_in(index[-2:])}]

    def sizes(self, node: UOp) -> Shape:
        return node.src[self.parts(node).value].shape[-2:-1]

    def reads(self, node: UOp, index: Index, loop: Index) -> list[Read]:
        value, factors, _, is_transposed = self.parts(node)
        (*batch, row, column), (step,) = index, loop
        query, key = (step, row) if is_transposed else (row, step)
        matrices = {value: (*batch, step, column)}
        for number, at in enumerate(factors):
            matrices[at] = *batch, (query, key)[number % 2], _depth(node.src[at], number // 2)
        scores = count_hint(node.shape[:-1]) * count_hint(self.sizes(node))
        return [
            Read(broadcast_index(matrices[at], x.shape), count_hint(x.shape))
            if at in matrices
            else Read(broadcast_index((*batch, query, key), x.shape), scores, is_factor=False)
            for at, x in enumerate(node.src)
        ]

    def score_and_value(self, node: UOp, operands: list[UOp]) -> tuple[UOp, UOp]:
        value, factors, captured, is_transposed = self.parts(node)
        products = []
        for number, at in enumerate(factors[::2]):
            a, b = (each.cast(dtypes.float32) for each in operands[at : at + 2])
            terms, depth = b * a if is_transposed else a * b, _depth(node.src[at], number)
            products.append(UOp(Ops.REDUCE, dtypes.float32, (terms, depth), Ops.ADD))
        score = apply_body(
            node.arg.keywords["score"], [*products, *map(operands.__getitem__, captured)]
        )
        return score, operands[value].cast(dtypes.float32)


def _depth(factor: UOp, product: int) -> UOp:
    return UOp.range(factor.shape[-1], _DEPTH_NUMBERS + product)


class FlashForward(_Flash):
    def parts(self, node: UOp) -> _Parts:
        return _Parts(2, range(2), range(4, len(node.src)), False)

    def reads(self, node: UOp, index: Index, loop: Index) -> list[Read]:
        reads = super().reads(node, index, loop)
        if node.shape[-2] == 1:  # one query uses each key and value once
            reads[1:3] = (each._replace(reuse=1) for each in reads[1:3])
        return reads

    def result_index(self, node: UOp, number: int, index: Index) -> Index:
        return *index[:-1], ZERO

    def elements(self, node: UOp, operands: list[UOp], index: Index, loop: Index) -> list[UOp]:
        (score, value), (keys,) = self.score_and_value(node, operands), loop
        row_scale = along_keys(ROW_SUM, keys, score).alu(Ops.RECIP)
        average = self.average(node, operands, keys, score, value)
        found = [average, along_keys(ROW_MAX, keys, score), row_scale]
        result, *rows = (x if operands[3] is TRUE else operands[3].where(x, 0) for x in found)
        return [result.cast(node.dtype), *rows]

    def average(self, node: UOp, operands: list[UOp], keys: UOp, *terms: UOp) -> UOp:
        return along_keys(AVERAGE, keys, *terms)


class FlashDropout(FlashForward):
    def refusal(self, node: UOp, target: Target) -> str | None:
        if not target.attention_dropout:
            return "the target's flash attention has no dropout"
        return super().refusal(node, target)

    def average(self, node: UOp, operands: list[UOp], keys: UOp, *terms: UOp) -> UOp:
        factor: UOp = node.arg.keywords["factor"]
        kept, scale, _ = factor.src
        return along_keys(AVERAGE, keys, *terms, apply_body(kept, operands[3:])) * scale


class FlashBackward(_Flash):
    def parts(self, node: UOp) -> _Parts:
        end = 1 + 2 * node.arg.keywords["products"]
        return _Parts(0, range(1, end), range(end, len(node.src)), node.arg.keywords["transposed"])

    def refusal(self, node: UOp, target: Target) -> str | None:
        return "it has one query" if node.src[1].shape[-2] == 1 else super().refusal(node, target)

    def elements(self, node: UOp, operands: list[UOp], index: Index, loop: Index) -> list[UOp]:
        return [along_keys(WEIGHTED_SUM, *loop, *self.score_and_value(node, operands))]

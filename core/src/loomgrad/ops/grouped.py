"""`grouped_dot`: a matrix for each group of rows, as in a mixture of experts.

The decompositions pad each group to whole blocks of rows, so that the work is one batched GEMM.
"""

from __future__ import annotations

from typing import NamedTuple

from loomgrad.dtype import DType, accumulator_of, dtypes, least_upper_dtype
from loomgrad.ops.products import matmul
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import product, same_size, size_hint, tidy


@operation("grouped_dot", symbolic=True)
def grouped_dot(x: UOp, matrices: UOp, sizes: UOp, *, dtype: DType | None = None) -> UOp:
    """The first `sizes[0]` rows of `x` times `matrices[0]`, the next `sizes[1]` times the next...

    Rows after the last group give zeros. A negative size is 0, and groups end where `x` does.
    """
    blocks = _blocks_of(sizes, x.shape[0])
    dtype = dtype or least_upper_dtype(x.dtype, matrices.dtype)
    factors = tensors.gather(x, [blocks.rows]), tensors.gather(matrices, [blocks.groups])
    results = matmul(*factors, accumulator_of(dtype))
    flat = tensors.reshape(results, (product(blocks.rows.shape), matrices.shape[2]))
    return tensors.gather(flat, [blocks.places]).cast(dtype)


@grouped_dot.register_types
def _types(x: UOp, matrices: UOp, sizes: UOp, *, dtype: DType | None = None) -> list[ValueType]:
    ranks = [len(each.shape) for each in (x, matrices, sizes)]
    if ranks != [2, 3, 1] or not all(map(same_size, matrices.shape, (*sizes.shape, x.shape[1]))):
        raise ValueError(
            "grouped_dot takes shapes (rows, depth), (groups, depth, columns) and (groups,),"
            f" not {x.shape}, {matrices.shape} and {sizes.shape}"
        )
    if not sizes.dtype.is_int:
        raise TypeError(f"the sizes of groups must be integers, not {sizes.dtype.name}")
    return [((x.shape[0], matrices.shape[2]), dtype or least_upper_dtype(x.dtype, matrices.dtype))]


@grouped_dot.register_vjp
def _vjp(g: UOp, _: UOp, x: UOp, matrices: UOp, sizes: UOp, **__: object) -> list[UOp | None]:
    g = tensors.as_stored(g)
    return [grouped_dot(g, tensors.transpose(matrices), sizes), grouped_outer(x, g, sizes), None]


@operation("grouped_outer", symbolic=True)
def grouped_outer(x: UOp, y: UOp, sizes: UOp) -> UOp:
    """`xᵀ @ y` over the rows of each group, in the accumulator's dtype."""
    blocks = _blocks_of(sizes, x.shape[0])
    inputs, gradients = (tensors.gather(each, [blocks.rows]) for each in (x, y))
    parts = matmul(tensors.transpose(inputs), gradients)
    zeros = tensors.full((*sizes.shape, *parts.shape[1:]), 0, parts.dtype, parts.device)
    return tensors.scatter(zeros, parts, [blocks.groups], Ops.ADD)


@grouped_outer.register_types
def _outer_types(x: UOp, y: UOp, sizes: UOp) -> list[ValueType]:
    dtype = accumulator_of(least_upper_dtype(x.dtype, y.dtype))
    return [((*sizes.shape, x.shape[1], y.shape[1]), dtype)]


@grouped_outer.register_vjp
def _outer_vjp(g: UOp, _: UOp, x: UOp, y: UOp, sizes: UOp) -> list[UOp | None]:
    return [grouped_dot(y, tensors.transpose(g), sizes), grouped_dot(x, g, sizes), None]


grouped_dot.flops = grouped_outer.flops = lambda x, other, _: 2 * product((*x, other[-1]))


class _Blocks(NamedTuple):
    """Indices, which are out of range where there is only padding."""

    groups: UOp
    """The group of each block."""
    rows: UOp
    """The rows in each block."""
    places: UOp
    """Where each row is, in the blocks laid end to end."""


def _blocks_of(sizes: UOp, rows: Size) -> _Blocks:
    """A block is as high as an average group, so padding at most doubles the work."""
    (groups,), kind = sizes.shape, dtypes.int32
    height = max(-(-size_hint(rows) // max(size_hint(groups), 1)), 1)
    count = tidy(as_index(rows + groups * (height - 1)).floordiv(height))

    sizes = sizes.cast(accumulator_of(sizes.dtype))
    sizes = sizes.maximum(0).alu(Ops.MIN, as_index(rows).cast(sizes.dtype)).cast(kind)
    totals, last = tensors.scan(sizes, Ops.ADD, 0), as_index(rows).cast(kind)
    starts, ends = (each.alu(Ops.MIN, last) for each in (totals - sizes, totals))
    spans = (ends - starts + (height - 1)).alu(Ops.IDIV, height)
    block_ends = tensors.scan(spans, Ops.ADD, 0)
    shifts = (block_ends - spans) * height - starts  # from a row of each group to its place

    of_blocks, of_rows = _groups_at(block_ends, count), _groups_at(ends, rows)
    each_block = tensors.unsqueeze(of_blocks, 1)
    place = tensors.reshape(tensors.iota(tidy(count * height)), (count, height)).cast(kind)
    row = place - tensors.gather(shifts, [each_block])
    own_place = tensors.iota(rows).cast(kind) + tensors.gather(shifts, [of_rows])
    found = (
        of_blocks,
        (row < tensors.gather(ends, [each_block])).where(row, -1),
        (of_rows < as_index(groups).cast(kind)).where(own_place, -1),
    )
    return _Blocks(*map(tensors.contiguous, found))


def _groups_at(ends: UOp, count: Size) -> UOp:
    """For each position below `count`, how many groups have ended by then."""
    ended = ends <= tensors.positions((count, 1), 0).cast(ends.dtype)
    return tensors.reshape(tensors.reduce(ended.cast(ends.dtype), Ops.ADD, [1]), (count,))

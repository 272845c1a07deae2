"""Parts of batched matrices, and loops over their columns."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from loomgrad.dtype import dtypes, signed_of
from loomgrad.ops.batching import over_leading_axes
from loomgrad.ops.loops import LoopBuilder
from loomgrad.ops.registry import Operation, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import Placement
from loomgrad.uop.shapes import broadcast, env_of

Step: TypeAlias = Callable[..., Sequence[UOp]]


def matrix_operation(name: str) -> Callable[[Callable[..., Any]], Operation]:
    """`operation`, for matrices of fixed sizes. The batch may be symbolic or sharded."""

    def register(decomposition: Callable[..., Any]) -> Operation:
        made = operation(name, symbolic=True)(decomposition)
        made.register_fixed_sizes(lambda *given: [x for each in given for x in each.shape[-2:]])
        made.register_sharding(_by_batch)
        made.register_batching(over_leading_axes)
        return made

    return register


def _by_batch(*operands: UOp, **_: object) -> Placement:
    batch = operands[0].shape[:-2]
    is_shared = all(each.shape[:-2] == batch for each in operands)
    axis = operands[0].axis if is_shared and operands[0].axis in range(len(batch)) else None
    return Placement(axis, (axis,) * len(operands))


def batched_with(x: UOp, other: UOp) -> UOp:
    """`x` in the batch of both."""
    return tensors.expand(x, (*broadcast(x.shape[:-2], other.shape[:-2]), *x.shape[-2:]))


def sizes_of(x: UOp) -> tuple[int, int]:
    """A size that became symbolic by itself is pinned."""
    rows, columns = (env.fixed(size) if (env := env_of(size)) else size for size in x.shape[-2:])
    if not (isinstance(rows, int) and isinstance(columns, int)):
        raise TypeError(f"matrices to factorise must have fixed sizes, unlike {x.shape}")
    return rows, columns


def numbers(x: UOp) -> tuple[UOp, UOp]:
    """Each element's row and column."""
    row, column = (tensors.positions(x.shape[-2:], axis).cast(dtypes.int32) for axis in (0, 1))
    return row, column


def filled(like: UOp, rows: int, columns: int, value: float = 0) -> UOp:
    return tensors.full((*like.shape[:-2], rows, columns), value, like.dtype, like.device)


def identity(like: UOp, rows: int, columns: int) -> UOp:
    return diagonal_matrix(filled(like, rows, columns, 1))


def diagonal_matrix(x: UOp) -> UOp:
    row, column = numbers(x)
    return row.eq(column).where(x, 0)


def tril(x: UOp, offset: int = 0) -> UOp:
    row, column = numbers(x)
    return (column <= row + offset).where(x, 0)


def triu(x: UOp, offset: int = 0) -> UOp:
    row, column = numbers(x)
    return (column >= row + offset).where(x, 0)


def block(x: UOp, rows: slice = slice(None), columns: slice = slice(None)) -> UOp:
    spans = (range(size)[part] for size, part in zip(sizes_of(x), (rows, columns), strict=True))
    batch = [Slice(0, size) for size in x.shape[:-2]]
    return tensors.shrink(x, batch + [Slice(each.start, len(each)) for each in spans])


def elements(x: UOp, *index: UOp) -> UOp:
    """Gathers rows by a vector for each matrix, or elements by a matrix of rows and of columns."""
    shape = x.shape[: len(x.shape) - 2 + len(index)]
    batch = [tensors.positions(shape, axis) for axis in range(len(x.shape) - 2)]
    return tensors.gather(x, [*batch, *index])


def diagonal(x: UOp) -> UOp:
    """As a row."""
    at = tensors.reshape(tensors.iota(count := min(sizes_of(x))), (1, count))
    return elements(x, at, at)


def row_at(x: UOp, number: UOp) -> UOp:
    return tensors.take(x, len(x.shape) - 2, tensors.reshape(number, (1,)))


def column_at(x: UOp, number: UOp) -> UOp:
    return tensors.take(x, len(x.shape) - 1, tensors.reshape(number, (1,)))


def reduced(x: UOp, op: Ops, *axes: int) -> UOp:
    """`axes` count from the end."""
    return tensors.reduce(x, op, [len(x.shape) + axis for axis in axes])


def magnitude(x: UOp, *axes: int) -> UOp:
    """The power of two to divide by, so that squares neither overflow nor underflow."""
    bits = reduced(x.alu(Ops.ABS), Ops.MAX, *axes).bitcast(signed_of(x.dtype))
    shift = x.dtype.mantissa_bits
    return ((bits >> shift).maximum(1) << shift).bitcast(x.dtype)


def quotient(a: UOp, b: UOp) -> UOp:
    """`a / b`, and 0 where `b` is."""
    return b.eq(0).where(0, a / b.eq(0).where(1, b))


def iterate(count: int, step: Step, *state: UOp, reverse: bool = False) -> list[UOp]:
    """Loops over `step(number, *state)`, which gives the next state and then any further rows.

    Gives the last state, and a matrix of each of those rows.
    """
    loop = LoopBuilder(count, state[0].device, reverse)
    steps = tensors.to_device(tensors.iota(count).cast(dtypes.int32), state[0].device)
    carries = [loop.carry(each) for each in state]
    results = step(loop.row(steps), *carries)
    rows = [tensors.reshape(x, (*x.shape[:-2], x.shape[-1])) for x in results[len(state) :]]
    last, stacks = loop.finish(dict(zip(carries, results, strict=False)), rows)
    rank = len(state[0].shape)
    order = (*range(1, rank - 1), 0, rank - 1)
    return [*last.values(), *[tensors.permute(each, order) for each in stacks]]

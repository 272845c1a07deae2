"""Gaussian elimination: Cholesky and LU factorisation, and triangular systems."""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.ops.linalg.matrices import (
    batched_with,
    column_at,
    diagonal_matrix,
    elements,
    iterate,
    matrix_operation,
    numbers,
    reduced,
    row_at,
    sizes_of,
    tril,
)
from loomgrad.ops.products import matmul
from loomgrad.ops.registry import ValueType
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.tensors import contiguous, transpose


@matrix_operation("cholesky")
def cholesky(a: UOp) -> UOp:
    """The lower triangular L with L Lᵀ = `a`, of which only the lower triangle is read.

    From the first leading minor that is not positive definite, the diagonal of L is NaN.
    """
    row, column = numbers(a)

    def step(j: UOp, m: UOp) -> list[UOp]:
        own = column_at(m, j)
        own = contiguous((row >= j).where(own / row_at(own, j).alu(Ops.SQRT), 0))
        return [(column > j).where(m - own * transpose(own), column.eq(j).where(own, m))]

    return a if 0 in a.shape else iterate(sizes_of(a)[0], step, a)[0]


cholesky.register_types(lambda a: [(a.shape, a.dtype)])


@cholesky.register_vjp
def _cholesky_vjp(g: UOp, factor: UOp, a: UOp) -> list[UOp]:
    """L⁻ᵀ S L⁻¹, where S is symmetric and has half the lower triangle of Lᵀ g."""
    inner = tril(matmul(transpose(factor), g))
    part = (inner + transpose(inner) - diagonal_matrix(inner)) * 0.5
    for _ in range(2):
        part = transpose(solve_triangular(transpose(factor), part, upper=True))
    return [part]


@matrix_operation("forward_substitution")
def forward_substitution(a: UOp, b: UOp, *, is_unit: bool) -> UOp:
    """L⁻¹ `b`, where L is the lower triangle of `a`, with ones on its diagonal if `is_unit`."""
    row, _ = numbers(b)

    def step(j: UOp, m: UOp) -> list[UOp]:
        factors, own = column_at(a, j), row_at(m, j)
        own = contiguous(own if is_unit else own / row_at(factors, j))
        return [(row > j).where(m - factors * own, row.eq(j).where(own, m))]

    return b if 0 in b.shape else iterate(sizes_of(a)[0], step, b)[0]


forward_substitution.register_types(lambda a, b, is_unit: [(b.shape, b.dtype)])


@forward_substitution.register_vjp
def _substitution_vjp(g: UOp, x: UOp, a: UOp, b: UOp, *, is_unit: bool) -> list[UOp]:
    of_b = solve_triangular(transpose(a), g, upper=True, is_unit=is_unit)
    return [tril(-matmul(of_b, transpose(x)), -is_unit), of_b]


def solve_triangular(a: UOp, b: UOp, *, upper: bool, is_unit: bool = False) -> UOp:
    """T⁻¹ `b` for one triangle T of `a`. The batches broadcast."""
    a, b = batched_with(a, b), batched_with(b, a)
    rows, both = ([-2], [-2, -1]) if upper and 0 not in b.shape else ([], [])
    x = forward_substitution(tensors.flip(a, both), tensors.flip(b, rows), is_unit=is_unit)
    return tensors.flip(x, rows)


@matrix_operation("lu")
def lu(a: UOp) -> list[UOp]:
    """LAPACK's `getrf`: L and U in one matrix, and a row of the pivots, which count from 0.

    Step j swaps row j with row `pivots[j]`. A singular matrix leaves a zero on the diagonal.
    """
    (row, column), (rows, _) = numbers(a), sizes_of(a)

    def step(j: UOp, m: UOp) -> list[UOp]:
        own = contiguous(column_at(m, j))
        size = (row >= j).where(own.alu(Ops.ABS), -1)
        best = reduced(size.eq(reduced(size, Ops.MAX, -2)).where(row, rows), Ops.MIN, -2)
        best = contiguous((best < rows).where(best, j))  # a NaN equals nothing
        top = contiguous(elements(m, tensors.reshape(best, best.shape[:-1])))
        displaced, pivot = contiguous(row_at(m, j)), column_at(top, j)
        own = row.eq(best).where(row_at(own, j), own) / pivot.eq(0).where(1, pivot)
        m = row.eq(j).where(top, row.eq(best).where(displaced, m))
        rest = (column > j).where(m - own * top, column.eq(j).where(own, m))
        return [(row > j).where(rest, m), best]

    if 0 in a.shape:
        return [a, tensors.full(_lu_types(a)[1][0], 0, dtypes.int32, a.device)]
    factors, pivots = iterate(min(sizes_of(a)), step, a)
    return [factors, transpose(pivots)]


lu.has_gradient = False


@lu.register_types
def _lu_types(a: UOp) -> list[ValueType]:
    return [(a.shape, a.dtype), ((*a.shape[:-2], 1, min(sizes_of(a))), dtypes.int32)]


@matrix_operation("row_order")
def row_order(pivots: UOp, *, rows: int) -> UOp:
    """For each of the `rows` of L U, the row of the matrix that `lu` has moved there."""
    shape = (*pivots.shape[:-1], rows)
    order = tensors.expand(tensors.iota(rows).cast(dtypes.int32), shape)
    order = tensors.to_device(order, pivots.device)

    def step(j: UOp, order: UOp) -> list[UOp]:
        return [before_swap(order, j, column_at(pivots, j))]

    return (
        order if 0 in pivots.shape else iterate(sizes_of(pivots)[1], step, order, reverse=True)[0]
    )


row_order.register_types(lambda pivots, rows: [((*pivots.shape[:-1], rows), dtypes.int32)])


def before_swap(place: UOp, one: UOp, other: UOp) -> UOp:
    return place.eq(one).where(other, place.eq(other).where(one, place))

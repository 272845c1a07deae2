"""Linear systems and determinants, from the LU factorisation."""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.ops.linalg.elimination import lu, row_order, solve_triangular
from loomgrad.ops.linalg.matrices import (
    batched_with,
    diagonal,
    elements,
    identity,
    magnitude,
    matrix_operation,
    numbers,
    reduced,
    sizes_of,
)
from loomgrad.ops.products import matmul
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.tensors import transpose


def _factors(a: UOp, is_nudged: bool) -> tuple[UOp, UOp]:
    """`lu`. If `is_nudged`, a pivot of zero becomes as large as a rounding error."""
    factors, pivots = lu(a)
    if is_nudged and 0 not in a.shape:
        row, column = numbers(a)
        least = magnitude(a, -2, -1).maximum(2.0**-80) * 2.0**-a.dtype.mantissa_bits
        factors = (row.eq(column) & factors.eq(0)).where(least, factors)
    return factors, pivots


def lu_solve(factors: UOp, order: UOp, b: UOp, *, is_transposed: bool) -> UOp:
    """`solve`, given the results of `lu` and `row_order`. The batches broadcast."""
    if 0 in (b := batched_with(b, factors)).shape:
        return b
    if is_transposed:
        b = solve_triangular(transpose(factors), b, upper=False)
        b = solve_triangular(transpose(factors), b, upper=True, is_unit=True)
        row, column = numbers(factors)
        return elements(b, _vector(reduced(order.eq(row).where(column, 0), Ops.ADD, -1)))
    b = solve_triangular(factors, elements(b, _vector(order)), upper=False, is_unit=True)
    return solve_triangular(factors, b, upper=True)


@matrix_operation("solve")
def solve(a: UOp, b: UOp, *, is_transposed: bool = False, is_nudged: bool = False) -> UOp:
    """`a`⁻¹ `b`, or `a`⁻ᵀ `b`. The batches broadcast.

    If `is_nudged`, a singular matrix stands for a regular one within rounding of it.
    """
    factors, pivots = _factors(a, is_nudged)
    return lu_solve(factors, row_order(pivots, rows=sizes_of(a)[0]), b, is_transposed=is_transposed)


solve.register_types(lambda a, b, **_: [(batched_with(b, a).shape, b.dtype)])
# Examples that share a matrix share its factorisation.
solve.register_batching(lambda batch, x: solve(*batch.broadcasting(x.src), **x.arg.keywords))


@solve.register_vjp
def _solve_vjp(
    g: UOp, x: UOp, a: UOp, b: UOp, *, is_transposed: bool = False, is_nudged: bool = False
) -> list[UOp]:
    of_b = solve(a, g, is_transposed=not is_transposed, is_nudged=is_nudged)
    left, right = (x, of_b) if is_transposed else (of_b, x)
    return [-matmul(left, transpose(right)), of_b]


def _vector(x: UOp) -> UOp:
    return tensors.reshape(x, (*x.shape[:-2], max(sizes_of(x))))


def _signed_pivots(a: UOp, is_nudged: bool = False) -> UOp:
    """A row whose product is the determinant."""
    factors, pivots = _factors(a, is_nudged)
    stays = pivots.eq(tensors.iota(pivots.shape[-1]).cast(dtypes.int32))
    return stays.where(diagonal(factors), -diagonal(factors))


@matrix_operation("det")
def det(a: UOp, *, is_nudged: bool = False) -> UOp:
    """As a matrix of one element."""
    return reduced(_signed_pivots(a, is_nudged), Ops.MUL, -1) + 0  # which is never -0


@det.register_vjp
def _det_vjp(g: UOp, _: UOp, a: UOp, *, is_nudged: bool = False) -> list[UOp]:
    """The cofactors, which a singular matrix has too."""
    scaled = identity(a, *sizes_of(a)) * det(a, is_nudged=True)
    return [g * solve(a, scaled, is_transposed=True, is_nudged=True)]


@matrix_operation("log_abs_det")
def _log_abs_det(a: UOp) -> UOp:
    return reduced(diagonal(lu(a)[0]).alu(Ops.ABS).alu(Ops.LOG), Ops.ADD, -1)


@_log_abs_det.register_vjp
def _log_vjp(g: UOp, _: UOp, a: UOp) -> list[UOp]:
    return [g * solve(a, identity(a, *sizes_of(a)), is_transposed=True)]


def slogdet(a: UOp) -> tuple[UOp, UOp]:
    """The determinant's sign and the logarithm of its size, as matrices of one element."""
    pivots = _signed_pivots(a)
    signs = (pivots > 0).where(1, (pivots < 0).where(-1, pivots))
    return reduced(signs, Ops.MUL, -1) + 0, _log_abs_det(a)

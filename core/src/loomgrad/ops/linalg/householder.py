"""Householder reflections: QR, and the reductions to tridiagonal and to bidiagonal form.

A *reflector* v stands for I - v vᵀ, so its length is √2, or 0. Reflectors are stored as rows. The
reductions want elements of a size near 1, and leave out what is far under a rounding error of that.
"""

from __future__ import annotations

from loomgrad.ops.linalg.elimination import solve_triangular
from loomgrad.ops.linalg.matrices import (
    block,
    column_at,
    diagonal,
    diagonal_matrix,
    filled,
    identity,
    iterate,
    magnitude,
    matrix_operation,
    numbers,
    reduced,
    row_at,
    sizes_of,
    tril,
    triu,
)
from loomgrad.ops.linalg.solvers import solve
from loomgrad.ops.loops import LoopBuilder, row_of
from loomgrad.ops.products import matmul
from loomgrad.ops.registry import ValueType
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.tensors import concatenate, contiguous, transpose

_BLOCK = 128  # reflectors that are applied together


def reflection(head: UOp, tail: UOp) -> tuple[UOp, UOp]:
    """For a vector x with this first element, and this sum of the others' squares: β and c.

    The reflector c (x - β e₁) takes x to β e₁. The signs are those of LAPACK's `larfg`.
    """
    is_idle = tail < 2.0 ** (-4 * tail.dtype.mantissa_bits - 8)
    length = (head * head + tail).alu(Ops.SQRT)
    beta = is_idle.where(head, (head < 0).where(length, -length))
    return beta, is_idle.where(0, 1 / (beta * (beta - head)).alu(Ops.SQRT))


def reflector(x: UOp, at: UOp, lead: UOp, beta: UOp, scale: UOp) -> UOp:
    """Its element at the position `at`, if the vector starts at the position `lead`."""
    return (at < lead).where(0, at.eq(lead).where(x - beta, x) * scale)


def _reflector_of(x: UOp, lead: UOp) -> tuple[UOp, UOp]:
    """The reflector for a row from the position `lead` on, and β."""
    x, (_, at) = contiguous(x), numbers(x)
    head = reduced(at.eq(lead).where(x, 0), Ops.ADD, -1)
    beta, scale = reflection(head, reduced((at > lead).where(x * x, 0), Ops.ADD, -1))
    return contiguous(reflector(x, at, lead, beta, scale)), beta


@matrix_operation("triangularize")
def triangularize(a: UOp) -> list[UOp]:
    """The R of a reduced QR factorisation, and the reflectors whose product is Q."""

    def step(j: UOp, m: UOp) -> list[UOp]:
        v, _ = _reflector_of(transpose(column_at(m, j)), j)
        return [m - transpose(v) * contiguous(matmul(v, m)), v]

    r, reflectors = iterate(count := min(sizes_of(a)), step, a)
    return [triu(block(r, slice(count))), reflectors]


@triangularize.register_types
def _triangle_types(a: UOp) -> list[ValueType]:
    return [((*a.shape[:-2], min(sizes_of(a)), size), a.dtype) for size in sizes_of(a)[::-1]]


@matrix_operation("tridiagonalize")
def tridiagonalize(a: UOp) -> list[UOp]:
    """For a symmetric matrix, the diagonal and superdiagonal of Qᵀ `a` Q, and Q's reflectors."""

    def step(j: UOp, m: UOp) -> list[UOp]:
        v, beta = _reflector_of(row_at(m, j), j + 1)
        w = contiguous(matmul(v, m))
        w = contiguous(w - v * (reduced(v * w, Ops.ADD, -1) * 0.5))
        return [m - (transpose(v) * w + transpose(w) * v), beta, v]

    m, betas, reflectors = iterate(sizes_of(a)[0], step, a)
    return [diagonal(m), transpose(betas), reflectors]


@matrix_operation("bidiagonalize")
def bidiagonalize(a: UOp) -> list[UOp]:
    """For a square matrix, the diagonal and superdiagonal of Pᵀ `a` Q, and Q's reflectors."""

    def step(j: UOp, m: UOp) -> list[UOp]:
        u, alpha = _reflector_of(transpose(column_at(m, j)), j)
        m = m - transpose(u) * contiguous(matmul(u, m))
        v, beta = _reflector_of(row_at(m, j), j + 1)
        return [m - contiguous(matmul(m, transpose(v))) * v, alpha, beta, v]

    _, alphas, betas, reflectors = iterate(sizes_of(a)[0], step, a)
    return [transpose(alphas), transpose(betas), reflectors]


@tridiagonalize.register_types
@bidiagonalize.register_types
def _band_types(a: UOp) -> list[ValueType]:
    """A diagonal is a row. The superdiagonal ends in a zero, so that it is as long."""
    return [((*a.shape[:-2], 1, a.shape[-1]), a.dtype)] * 2 + [(a.shape, a.dtype)]


def reflected(reflectors: UOp, x: UOp) -> UOp:
    """The reflectors' product times `x`.

    That of a block Y of them is I - Yᵀ T⁻¹ Y, where T is the unit upper triangle of Y Yᵀ.
    """
    (count, length), batch = sizes_of(reflectors), reflectors.shape[:-2]
    blocks = max(round(count / _BLOCK), 1)
    padding = [(0, 0)] * len(batch) + [(0, -count % blocks), (0, 0)]
    y = tensors.reshape(
        tensors.pad_or_crop(reflectors, padding), (*batch, blocks, -(-count // blocks), length)
    )
    y = tensors.permute(y, (at := len(batch), *range(at), at + 1, at + 2))
    solved = solve_triangular(matmul(y, transpose(y)), y, upper=True, is_unit=True)

    def step(x: UOp, y: UOp, solved: UOp) -> UOp:
        return x - matmul(transpose(y), matmul(solved, x))

    if blocks == 1:
        return step(x, row_of(y, 0), row_of(solved, 0))
    loop = LoopBuilder(blocks, x.device, reverse=True)
    x = loop.carry(x)
    return loop.finish({x: step(x, loop.row(y), loop.row(solved))}, [])[0][x]


@matrix_operation("qr")
def qr(a: UOp, *, is_complete: bool) -> list[UOp]:
    """Q and R. If `is_complete`, Q is square."""
    rows, columns = sizes_of(a)
    kept = rows if is_complete else min(rows, columns)
    if 0 in a.shape:
        return [identity(a, rows, kept), filled(a, kept, columns)]
    scale = magnitude(a, -2)
    r, reflectors = triangularize(a / scale)
    if kept > columns:
        r = concatenate([r, filled(a, kept - columns, columns)], len(a.shape) - 2)
    return [reflected(reflectors, identity(a, rows, kept)), r * scale]


@qr.register_types
def _qr_types(a: UOp, *, is_complete: bool) -> list[ValueType]:
    rows, columns = sizes_of(a)
    kept = rows if is_complete else min(rows, columns)
    return [((*a.shape[:-2], *each), a.dtype) for each in ((rows, kept), (kept, columns))]


@qr.register_vjp
def _qr_vjp(
    gs: tuple[UOp | None, ...], results: tuple[UOp, UOp], a: UOp, *, is_complete: bool
) -> list[UOp]:
    """The leading square of R must be regular."""
    (rows, columns), count = sizes_of(a), min(sizes_of(a))
    first, rest = slice(count), slice(count, None)
    of_q, of_r = (
        filled(a, *sizes_of(x)) if g is None else g for g, x in zip(gs, results, strict=True)
    )
    q, of_thin = block(results[0], columns=first), block(of_q, columns=first)
    r, of_square = block(results[1], first, first), block(of_r, first, first)
    if is_complete and rows > columns and gs[0] is not None:
        of_thin += _through_complement(q, block(of_q, columns=rest))
    if columns > rows:  # the further columns of R are Qᵀ times those of `a`
        of_thin += matmul(block(a, columns=rest), transpose(block(of_r, columns=rest)))
    inner = tril(matmul(r, transpose(of_square)) - matmul(transpose(of_thin), q))
    part = of_thin + matmul(q, inner + transpose(inner) - diagonal_matrix(inner))
    part = transpose(solve_triangular(r, transpose(part), upper=True))
    if columns > rows:
        part = concatenate([part, matmul(q, block(of_r, columns=rest))], len(a.shape) - 1)
    return [part]


def _through_complement(q: UOp, g: UOp) -> UOp:
    """The gradient of the first columns of a complete Q, given that of the others.

    With [S; B] = `q` - I for a square S, the others are [0; I] + [S; B] S⁻ᵀ Bᵀ.
    """
    moved, count = q - identity(q, *sizes_of(q)), sizes_of(q)[1]
    square, below = block(moved, slice(count)), block(moved, slice(count, None))
    z = solve(square, transpose(below), is_transposed=True, is_nudged=True)
    of_below = transpose(solve(square, matmul(transpose(moved), g), is_nudged=True))
    return matmul(g, transpose(z)) + concatenate([-matmul(z, of_below), of_below], len(q.shape) - 2)

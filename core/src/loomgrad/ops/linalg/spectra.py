"""The symmetric eigenproblem, the singular value decomposition and the pseudoinverse.

Their gradients leave out the terms that equal values, or singular values of zero, make undefined.
"""

from __future__ import annotations

from loomgrad.ops.linalg.householder import bidiagonalize, reflected, triangularize, tridiagonalize
from loomgrad.ops.linalg.matrices import (
    block,
    diagonal,
    filled,
    identity,
    magnitude,
    matrix_operation,
    numbers,
    quotient,
    sizes_of,
)
from loomgrad.ops.linalg.secular import divide_and_conquer
from loomgrad.ops.products import matmul
from loomgrad.ops.registry import ValueType
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.tensors import transpose


@matrix_operation("eigh")
def eigh(a: UOp) -> list[UOp]:
    """A row of ascending eigenvalues, and the eigenvectors. Only the lower triangle is read."""
    if 0 in a.shape:
        return [filled(a, 1, sizes_of(a)[0]), a]
    row, column = numbers(a)
    a = tensors.contiguous((column <= row).where(a, transpose(a)))
    scale = magnitude(a, -2, -1)
    *band, reflectors = tridiagonalize(a / scale)
    values, vectors = divide_and_conquer(*band, is_bidiagonal=False)
    return [values * scale, reflected(reflectors, vectors)]


eigh.register_types(lambda a: [((*a.shape[:-2], 1, a.shape[-1]), a.dtype), (a.shape, a.dtype)])


@eigh.register_vjp
def _eigh_vjp(gs: tuple[UOp | None, ...], results: tuple[UOp, UOp], a: UOp) -> list[UOp]:
    (of_values, of_vectors), (values, vectors) = gs, results
    part = filled(a, *sizes_of(a)) if of_values is None else vectors * of_values
    if of_vectors is not None:
        turn = _skew(matmul(transpose(vectors), of_vectors))
        part += matmul(vectors, quotient(turn * 0.5, values - transpose(values)))
    return [matmul(part, transpose(vectors))]


def _skew(x: UOp) -> UOp:
    return x - transpose(x)


def svd(a: UOp, *, is_full: bool) -> tuple[UOp, UOp, UOp]:
    """U, a row of descending singular values, and Vᵀ. If `is_full`, U and V are square."""
    rows, columns = sizes_of(a)
    u, values, v = _tall_svd(a if rows >= columns else transpose(a), is_full=is_full)
    return (u, values, transpose(v)) if rows >= columns else (v, values, transpose(u))


@matrix_operation("svd")
def _tall_svd(a: UOp, *, is_full: bool) -> list[UOp]:
    """V comes from the bidiagonal form, and U from the QR factorisation of `a` V.

    That R is diagonal but for rounding, and unlike `a` V / S, its Q is orthogonal at any rank.
    """
    rows, columns = sizes_of(a)
    kept = rows if is_full else columns
    if 0 in a.shape:
        return [identity(a, rows, kept), filled(a, 1, columns), filled(a, columns, columns)]
    scale = magnitude(a, -2, -1)
    a = a / scale
    *band, reflectors = bidiagonalize(triangularize(a)[0] if rows > columns else a)
    squares, v = (tensors.flip(x, [-1]) for x in divide_and_conquer(*band, is_bidiagonal=True))
    v = reflected(reflectors, v)
    r, reflectors = triangularize(matmul(a, v))
    signs = (diagonal(r) < 0).where(r.const_like(-1), 1)
    signs = tensors.pad_or_crop(signs, [(0, 0)] * (len(a.shape) - 1) + [(0, kept - columns)], 1)
    u = reflected(reflectors, identity(a, rows, kept) * signs)
    return [u, squares.alu(Ops.SQRT) * scale, v]


@_tall_svd.register_types
def _svd_types(a: UOp, *, is_full: bool) -> list[ValueType]:
    rows, columns = sizes_of(a)
    sizes = (rows, rows if is_full else columns), (1, columns), (columns, columns)
    return [((*a.shape[:-2], *each), a.dtype) for each in sizes]


@_tall_svd.register_vjp
def _svd_vjp(
    gs: tuple[UOp | None, ...], results: tuple[UOp, ...], a: UOp, *, is_full: bool
) -> list[UOp]:
    """The columns that `is_full` adds are not unique, and have no gradient."""
    (of_u, of_values, of_v), (u, values, v), (rows, columns) = gs, results, sizes_of(a)
    u, turn = block(u, columns=slice(columns)), filled(a, columns, columns)
    part = filled(a, rows, columns) if of_values is None else u * of_values
    if of_u is not None:
        of_u = block(of_u, columns=slice(columns))
        within = matmul(transpose(u), of_u)
        turn += _skew(within) * values
        if rows > columns:
            part += quotient(of_u - matmul(u, within), values)
    if of_v is not None:
        turn += _skew(matmul(transpose(v), of_v)) * transpose(values)
    if of_u is not None or of_v is not None:  # in two steps, since squares might overflow
        turn = quotient(quotient(turn, values + transpose(values)), values - transpose(values))
        part += matmul(u, turn)
    return [matmul(part, transpose(v))]


@matrix_operation("pinv")
def pinv(a: UOp, cutoff: UOp, *, is_symmetric: bool) -> UOp:
    """The pseudoinverse, in which singular values up to `cutoff` count as zero."""
    if is_symmetric:
        values, u = eigh(a)
        vt = transpose(u)
    else:
        u, values, vt = svd(a, is_full=False)
    inverses = (values.alu(Ops.ABS) > cutoff).where(1 / values, 0)
    return matmul(transpose(vt) * inverses, transpose(u))


pinv.register_types(lambda a, _, is_symmetric: [(transpose(a).shape, a.dtype)])


@pinv.register_vjp
def _pinv_vjp(g: UOp, p: UOp, a: UOp, _: UOp, *, is_symmetric: bool) -> list[UOp | None]:
    """Golub and Pereyra's, for a constant rank. Unlike that of `svd`, it allows equal values."""
    rows, columns = sizes_of(a)
    if rows < columns:  # so that every square product has the smaller size
        return [transpose(_of_tall_pinv(*map(transpose, (g, p, a)))), None]
    return [_of_tall_pinv(g, p, a), None]


def _of_tall_pinv(g: UOp, p: UOp, a: UOp) -> UOp:
    inner, outer = matmul(p, transpose(g)), matmul(transpose(g), matmul(p, transpose(p)))
    beyond = matmul(transpose(p), inner)
    within = beyond - matmul(beyond, matmul(p, a)) - matmul(transpose(p), transpose(inner))
    return within + outer - matmul(a, matmul(p, outer))

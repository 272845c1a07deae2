"""Factorisations and solvers. As LAPACK does, they report a failure in `info`.

Pivots count from 1. A batch may be symbolic, but the matrices' own sizes are fixed.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from loomgrad import Tensor, linalg, ops
from loomgrad.extend import call_operation, require
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.dtypes import widened
from loomgrad_aten.table import Out, always, aten, lowers


def _matrices(x: Tensor) -> Tensor:
    return widened(x).reshape(*x.shape[:-2], *map(int, x.shape[-2:]))


def _adjoint(x: Tensor, is_wanted: bool = True) -> Tensor:
    return x.transpose(-1, -2) if is_wanted else x


def _info(is_good: Tensor, is_checked: bool, message: str) -> Tensor:
    """The number of the first pivot that is not good, or 0."""
    info = is_good.logical_not().pad((1, 0)).int().argmax(-1)
    return require(info, is_good, message) if is_checked else info


def _substituted(a: Tensor, b: Tensor, is_upper: bool, is_unit: bool) -> Tensor:
    x: Tensor = call_operation(ops.linalg.solve_triangular, a, b, upper=is_upper, is_unit=is_unit)
    return x


@lowers(aten.linalg_solve_triangular)
def _solve(out: Out, a: Tensor, b: Tensor, is_upper: bool, is_left: bool, is_unit: bool) -> Tensor:
    a, b = (_adjoint(_matrices(each), not is_left) for each in (a, b))
    return _adjoint(_substituted(a, b, is_upper == is_left, is_unit), not is_left)


@lowers(aten.triangular_solve)
def _triangular_solve(
    out: Out, b: Tensor, a: Tensor, is_upper: bool, is_transposed: bool, is_unit: bool
) -> tuple[Tensor, Tensor]:
    x = _solve(out, _adjoint(a, is_transposed), b, is_upper != is_transposed, True, is_unit)
    return x, a.expand(*x.shape[:-2], *a.shape[-2:])


@lowers(aten.linalg_cholesky_ex)
def _cholesky_ex(out: Out, a: Tensor, is_upper: bool, is_checked: bool) -> tuple[Tensor, Tensor]:
    factor = call_operation(ops.linalg.cholesky, _adjoint(_matrices(a), is_upper))
    is_good, message = factor.diagonal(0, -2, -1) > 0, "the input is not positive-definite"
    factor = require(factor, is_good, message) if is_checked else factor
    return _adjoint(factor, is_upper), _info(is_good, is_checked, message)


@lowers(aten.cholesky)
def _cholesky(out: Out, a: Tensor, is_upper: bool) -> Tensor:
    return linalg.cholesky(a, upper=is_upper)


@lowers(aten._cholesky_solve_helper)
def _cholesky_solve(out: Out, b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    lower = _adjoint(_matrices(factor), is_upper)
    return _substituted(
        _adjoint(lower), _substituted(lower, _matrices(b), False, False), True, False
    )


@lowers(aten.cholesky_inverse)
def _cholesky_inverse(out: Out, factor: Tensor, is_upper: bool) -> Tensor:
    factor = require(factor, factor.diagonal(0, -2, -1).ne(0), "the input matrix is singular")
    return _cholesky_solve(out, _identity(factor, *factor.shape[-2:]), factor, is_upper)


def _identity(like: Tensor, rows: Any, columns: Any) -> Tensor:
    return Tensor.eye(int(rows), int(columns), dtype=like.dtype, device=like.device)


@lowers(aten.linalg_lu_factor_ex)
def _lu_factor(out: Out, a: Tensor, pivots_rows: bool, is_checked: bool) -> tuple[Tensor, ...]:
    if not pivots_rows:
        raise ValueError("LU without pivoting is not implemented")
    factors, pivots = call_operation(ops.linalg.lu, _matrices(a))
    is_good, message = factors.diagonal(0, -2, -1).ne(0), "the input matrix is singular"
    factors = require(factors, is_good, message) if is_checked else factors
    return factors, pivots.squeeze(-2) + 1, _info(is_good, is_checked, message)


def _row_order(pivots: Tensor, rows: int) -> Tensor:
    """A row for each matrix."""
    pivots = require(pivots, (pivots >= 1) & (pivots <= rows), "a pivot is out of range")
    found: Tensor = call_operation(
        ops.linalg.row_order, _matrices(pivots.unsqueeze(-2) - 1), rows=rows
    )
    return found


@lowers(aten.lu_unpack)
def _lu_unpack(
    out: Out, factors: Tensor, pivots: Tensor, wants_data: bool, wants_pivots: bool
) -> tuple[Tensor, ...]:
    rows, columns = map(int, factors.shape[-2:])
    count, moves = min(rows, columns), out.full((0,), 0)
    lower = upper = moves
    if wants_pivots:
        moves = _row_order(pivots, rows).eq(Tensor.arange(rows, device=out.device).unsqueeze(1))
    if wants_data:
        lower = factors[..., :count].tril(-1) + _identity(factors, rows, count)
        upper = factors[..., :count, :].triu()
    return moves, lower, upper


@decomposes(aten.linalg_lu)
def _lu(a: torch.Tensor, *, pivot: bool = True) -> Any:
    return tuple(torch.lu_unpack(*torch.linalg.lu_factor_ex(a, pivot=pivot)[:2]))


@lowers(aten.linalg_lu_solve)
def _lu_solve(
    out: Out, factors: Tensor, pivots: Tensor, b: Tensor, is_left: bool, is_adjoint: bool
) -> Tensor:
    factors, b = _matrices(factors), _adjoint(_matrices(b), not is_left)
    given = factors, _row_order(pivots, int(b.shape[-2])), b
    x = call_operation(ops.linalg.lu_solve, *given, is_transposed=is_adjoint == is_left)
    return _adjoint(x, not is_left)


@functools.cache
def _transposes(name: str) -> bool:
    """Whether this PyTorch's gradient expects the factors of a contiguous matrix's transpose."""
    with _disable_current_modes():
        a = torch.tensor([[1.0, 2.0], [0.0, 1.0]], dtype=torch.float32, device="cpu")
        found = getattr(aten, name)(*[a] * (2 if "solve" in name else 1))
        return not torch.equal(found[2 if "slog" in name else 1], a)


def _factorised(name: str, a: torch.Tensor, **options: bool) -> tuple[Any, bool]:
    if a.ndim < 2 or a.shape[-2] != a.shape[-1]:
        raise RuntimeError(f"{name}: A must be batches of square matrices, not {tuple(a.shape)}")
    is_transposed = a.is_contiguous() and not a.is_complex() and _transposes(name)
    return torch.linalg.lu_factor_ex(a.mT if is_transposed else a, **options), is_transposed


def _signed_pivots(name: str, a: torch.Tensor) -> tuple[torch.Tensor, ...]:
    (factors, pivots, _), _ = _factorised(name, a)
    stays = pivots == torch.arange(1, a.shape[-1] + 1, device=a.device)
    diagonal = factors.diagonal(0, -2, -1)
    return diagonal.where(stays, -diagonal), factors, pivots


@decomposes(aten._linalg_det)
def _det(a: torch.Tensor) -> Any:
    diagonal, *rest = _signed_pivots("_linalg_det", a)
    return diagonal.prod(-1), *rest


@decomposes(aten._linalg_slogdet)
def _slogdet(a: torch.Tensor) -> Any:
    diagonal, *rest = _signed_pivots("_linalg_slogdet", a)
    return diagonal.sgn().prod(-1), diagonal.abs().log().sum(-1), *rest


@decomposes(aten._linalg_solve_ex)
def _solve_ex(a: torch.Tensor, b: torch.Tensor, *, left: bool = True, **options: bool) -> Any:
    (factors, pivots, info), is_transposed = _factorised("_linalg_solve_ex", a, **options)
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    sides = b.unsqueeze(-1) if is_vector else b
    x = torch.linalg.lu_solve(factors, pivots, sides, left=left, adjoint=is_transposed)
    return x.squeeze(-1) if is_vector else x, factors, pivots, info


@decomposes(aten.linalg_inv_ex)
def _inv_ex(a: torch.Tensor, **options: bool) -> Any:
    one = torch.eye(a.shape[-1] if a.ndim else 0, dtype=a.dtype, device=a.device)
    x, *_, info = _solve_ex(a, one.expand(a.shape), **options)
    return x, info


@lowers(aten.linalg_qr)
def _qr(out: Out, a: Tensor, mode: str) -> tuple[Tensor, ...]:
    return linalg.qr(a, mode)


@lowers(aten._linalg_eigh)
def _eigh(out: Out, a: Tensor, triangle: str, wants_vectors: bool) -> tuple[Tensor, ...]:
    values, vectors = linalg.eigh(a, triangle)
    return values, vectors if wants_vectors else out.full((0,), 0)


@lowers(aten._linalg_svd)
def _svd(out: Out, a: Tensor, is_full: bool, wants_vectors: bool, _: object) -> tuple[Tensor, ...]:
    found, nothing = linalg.svd(a, is_full), out.full((0,), 0)
    return found if wants_vectors else (nothing, found.S, nothing)


@lowers(aten.linalg_lstsq, reads_data=always)
def _lstsq(out: Out, a: Tensor, b: Tensor, rcond: float | None, driver: str | None) -> Any:
    """There are residuals only if every rank is full."""
    if a.dtype is not b.dtype or not 0 <= a.ndim - b.ndim <= 1:
        raise ValueError(
            f"torch.linalg.lstsq: {a.dtype}{a.shape} and {b.dtype}{b.shape} do not fit"
        )
    x, residuals, rank, values = linalg.lstsq(a, b, rcond, driver=driver)
    is_deficient = residuals.numel() and (rank < a.shape[-1]).any().item()
    return x, out.full((0,), 0) if is_deficient else residuals, rank.long(), values

"""Linear algebra, with the names, arguments and defaults of `torch.linalg`.

The last two axes of a tensor are a matrix, and the others a batch.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from loomgrad.dtype import DType, DTypeLike, dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops import linalg as _ops
from loomgrad.tensor import Tensor
from loomgrad.tensor.autocasting import autocast
from loomgrad.tensor.calls import call_operation
from loomgrad.tensor.checks import require

__all__ = [
    "cholesky", "det", "eigh", "inv", "lstsq", "norm", "pinv", "qr", "slogdet", "solve",
    "solve_triangular", "svd",
]  # fmt: skip

_DRIVERS = (None, "gels", "gelsy", "gelsd", "gelss")


class SignedLogarithm(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class Eigensystem(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class QR(NamedTuple):
    Q: Tensor
    R: Tensor


class SVD(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular L with L Lᵀ = A, or else its transpose. Only that triangle is read.

    >>> cholesky(Tensor([[4.0, 2.0], [2.0, 10.0]])).tolist()
    [[2.0, 0.0], [1.0, 3.0]]
    """
    (a,), dtype = _matrices("cholesky", A, is_square=True)
    a = a._swapped() if upper else a
    is_positive = _diagonal(call_operation(_ops.cholesky, a)) > 0
    # The operand is checked, so that its gradient fails too. The two calls compile to one.
    a = require(a, is_positive, "cholesky: a matrix is not positive definite")
    factor: Tensor = call_operation(_ops.cholesky, a)
    return (factor._swapped() if upper else factor).cast(dtype)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The X with A X = B, or else X A = B. B may be a vector, or one for each matrix.

    >>> solve(Tensor([[0.0, 2.0], [4.0, 1.0]]), Tensor([2.0, 9.0])).tolist()
    [2.0, 1.0]
    """
    if _is_vector(A, B):
        if not left:
            raise MismatchError(f"solve needs a matrix for left=False, not vectors {B.shape}")
        return solve(A, B.unsqueeze(-1)).squeeze(-1)
    return _solve("solve", A, B, left)


def _solve(name: str, A: Tensor, B: Tensor, left: bool) -> Tensor:
    (a, b), dtype = _matrices(name, A, B, is_square=True)
    a, b = _if_regular(name, a, call_operation(_ops.lu, a)[0]), _right_sides(name, a, b, left)
    x: Tensor = call_operation(_ops.solve, a, b, is_transposed=not left)
    return (x if left else x._swapped()).cast(dtype)


def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """`solve` for one triangle of A, whose diagonal is taken to be ones if `unitriangular`.

    >>> solve_triangular(Tensor([[2.0, 9.0], [1.0, 1.0]]), Tensor.eye(2), upper=False).tolist()
    [[0.5, 0.0], [-0.5, 1.0]]
    """
    (a, b), dtype = _matrices(name := "solve_triangular", A, B, is_square=True)
    a = a if unitriangular else _if_regular(name, a, a)
    given = a if left else a._swapped(), _right_sides(name, a, b, left)
    x: Tensor = call_operation(
        _ops.solve_triangular, *given, upper=bool(upper) == left, is_unit=bool(unitriangular)
    )
    return (x if left else x._swapped()).cast(dtype)


def inv(A: Tensor) -> Tensor:
    """The inverse. To multiply by it, `solve` is faster and more accurate.

    >>> inv(Tensor([[1.0, 1.0], [1.0, 2.0]])).tolist()
    [[2.0, -1.0], [-1.0, 1.0]]
    """
    size, _ = A._matrix_shape("inv")
    return _solve("inv", A, Tensor.eye(size, **A._like({"requires_grad": False})), True)


def det(A: Tensor) -> Tensor:
    """The determinant.

    >>> det(Tensor([[1.0, 2.0], [4.0, 2.0]])).item()
    -6.0
    """
    (a,), dtype = _matrices("det", A, is_square=True)
    found: Tensor = call_operation(_ops.det, a)
    return found[..., 0, 0].cast(dtype)


def slogdet(A: Tensor) -> SignedLogarithm:
    """The determinant's sign, and the logarithm of its size: 0 and -inf for a singular matrix.

    >>> [each.item() for each in slogdet(Tensor([[0.0, 1.0], [1.0, 0.0]]))]
    [-1.0, 0.0]
    """
    (a,), dtype = _matrices("slogdet", A, is_square=True)
    return SignedLogarithm(
        *(each[..., 0, 0].cast(dtype) for each in call_operation(_ops.slogdet, a))
    )


def eigh(A: Tensor, UPLO: str = "L") -> Eigensystem:
    """A symmetric matrix's eigenvalues, ascending, and its eigenvectors as columns.

    Only the lower triangle is read, or with `UPLO="U"` the upper one.

    >>> eigh(Tensor([[2.0, 1.0], [1.0, 2.0]])).eigenvalues.round().tolist()
    [1.0, 3.0]
    """
    if UPLO not in ("L", "U", "l", "u"):
        raise ValueError(f"eigh's UPLO is 'L' or 'U', not {UPLO!r}")
    (a,), dtype = _matrices("eigh", A, is_square=True)
    a = a if UPLO.upper() == "L" else a._swapped()
    values, vectors = call_operation(_ops.eigh, a._if_finite("eigh", a.tril()))
    return Eigensystem(values.squeeze(-2).cast(dtype), vectors.cast(dtype))


def qr(A: Tensor, mode: str = "reduced") -> QR:
    """Q with orthonormal columns and an upper triangular R, whose product is A.

    Q is square for the mode "complete", and empty for "r".

    >>> qr(Tensor([[3.0], [4.0]])).R.round().tolist()
    [[-5.0]]
    """
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"qr's mode is 'reduced', 'complete' or 'r', not {mode!r}")
    q, r = A._qr(is_complete=mode == "complete")
    return QR(_nothing(r, r.dtype) if mode == "r" else q, r)


def svd(A: Tensor, full_matrices: bool = True) -> SVD:
    """U, the singular values from largest to smallest, and Vᵀ.

    >>> svd(Tensor([[0.0, 2.0], [3.0, 0.0]])).S.tolist()
    [3.0, 2.0]
    """
    return SVD(*A.svd(full_matrices))


def pinv(
    A: Tensor,
    *,
    atol: float | Tensor | None = None,
    rtol: float | Tensor | None = None,
    hermitian: bool = False,
) -> Tensor:
    """The pseudoinverse. Singular values up to `atol`, or `rtol` times the largest, count as 0.

    Without either, `rtol` is the dtype's epsilon times the longer side.

    >>> (pinv(Tensor([[3.0, 4.0]])) * 25).round().tolist()
    [[3.0], [4.0]]
    """
    (a,), dtype = _matrices("pinv", A, is_square=hermitian)
    return _pseudoinverse("pinv", a, atol, rtol, bool(hermitian))[0].cast(dtype)


def _pseudoinverse(
    name: str, a: Tensor, atol: Any, rtol: Any, is_symmetric: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """Also the singular values, and the rank."""
    a = a._if_finite(name, a.tril() if is_symmetric else a)
    values = (
        call_operation(_ops.eigh, a)[0].abs()
        if is_symmetric
        else call_operation(_ops.svd, a, is_full=False)[1]
    )
    values, atol = values.squeeze(-2), 0.0 if atol is None else atol
    largest = values.detach().pad((0, 1)).max(-1)
    if rtol is None:
        rtol = (largest.zeros_like() + atol).eq(0) * (max(a.shape[-2:]) / 2**a.dtype.mantissa_bits)
    cutoff = (largest * rtol).maximum(atol).cast(a.dtype).unsqueeze(-1)
    inverse = call_operation(_ops.pinv, a, cutoff.unsqueeze(-1), is_symmetric=is_symmetric)
    return inverse, values, (values > cutoff).sum(-1)


@autocast(enabled=False)
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest X that minimises the norm of A X - B, at any rank. `rcond` is `pinv`'s `rtol`.

    As in PyTorch, the `driver` decides which of the other results are empty.

    >>> lstsq(Tensor([[1.0], [1.0]]), Tensor([1.0, 5.0])).solution.round().tolist()
    [3.0]
    """
    if driver not in _DRIVERS:
        raise ValueError(f"lstsq's driver is one of {_DRIVERS}, not {driver!r}")
    is_vector = _is_vector(A, B)
    (a, b), dtype = _matrices("lstsq", A, B.unsqueeze(-1) if is_vector else B)
    b = _right_sides("lstsq", a, b)
    inverse, values, rank = _pseudoinverse("lstsq", a, None, rcond)
    x, nothing = inverse @ b, _nothing(a, dtype)
    has_residuals = a.shape[-2] > a.shape[-1] and driver not in (None, "gelsy")
    return LeastSquares(
        (x.squeeze(-1) if is_vector else x).cast(dtype),
        (a @ x - b).square().sum(-2).cast(dtype) if has_residuals else nothing,
        _nothing(a, dtypes.int32) if driver == "gels" else rank,
        values.cast(dtype) if driver in ("gelsd", "gelss") else nothing,
    )


def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
    *,
    dtype: DTypeLike | None = None,
) -> Tensor:
    """A vector norm over one axis, or a matrix norm over two. By default, that of all elements.

    >>> x = Tensor([[3.0, 0.0], [-4.0, 0.0]])
    >>> norm(x).item(), norm(x, 1).item(), norm(x, 1, dim=1).tolist()
    (5.0, 7.0, [3.0, 4.0])
    """
    axes = tuple(range(A.ndim)) if dim is None else (dim,) if isinstance(dim, int) else tuple(dim)
    if len(axes) not in (1, 2) and (ord, dim) != (None, None):
        raise MismatchError(f"a norm is over one axis or two, not {axes} of shape {A.shape}")
    if isinstance(ord, str) and len(axes) == 1:
        raise ValueError(f"{ord!r} is no order of a vector norm")
    if ord is None or isinstance(ord, str) or len(axes) == 1:
        return A.norm(ord, None if dim is None else axes, keepdim, dtype)
    if abs(ord) not in (1, 2, math.inf):
        raise ValueError(f"a matrix norm's order is 'fro', 'nuc', ±1, ±2 or ±inf, not {ord}")
    given = A if dtype is None else A.cast(dtype)
    rows, columns = (A._axes(axis)[0] for axis in axes)
    if rows == columns:
        raise MismatchError(f"a matrix norm needs two different axes, not {axes}")
    batch = [axis for axis in range(A.ndim) if axis not in (rows, columns)]
    x = given._as_float().permute(*batch, rows, columns)
    sizes = svd(x, False).S if abs(ord) == 2 else x.abs().sum(-2 if abs(ord) == 1 else -1)
    found = (sizes.pad((0, int(sizes.shape[-1] == 0))).max if ord > 0 else sizes.min)(-1)
    kept = [size if axis in batch else 1 for axis, size in enumerate(A.shape)]
    return (found.reshape(kept) if keepdim else found)._rounded_like(given.abs())


def _matrices(name: str, *given: Tensor, is_square: bool = False) -> tuple[list[Tensor], DType]:
    """In the dtype that they are computed in, and the dtype of the results."""
    fixed = [each._matrices(name) for each in given]
    if is_square and fixed[0].shape[-2] != fixed[0].shape[-1]:
        raise MismatchError(f"{name} needs square matrices, not shape {given[0].shape}")
    return fixed[0]._as_floats(*fixed[1:])


def _is_vector(a: Tensor, b: Tensor) -> bool:
    return b.ndim == 1 or b.shape == a.shape[:-1]


def _right_sides(name: str, a: Tensor, b: Tensor, left: bool = True) -> Tensor:
    """As columns."""
    sides = b if left else b._swapped()
    if sides.shape[-2] != a.shape[-2]:
        equation = "A X = B" if left else "X A = B"
        raise MismatchError(f"{name}: shapes {a.shape} and {b.shape} do not fit {equation}")
    return sides


def _diagonal(x: Tensor) -> Tensor:
    return x.diagonal(0, -2, -1)


def _if_regular(name: str, a: Tensor, triangle: Tensor) -> Tensor:
    return require(a, _diagonal(triangle).ne(0), f"{name}: a matrix is singular")


def _nothing(like: Tensor, dtype: DType) -> Tensor:
    return Tensor.zeros(0, device=like.device, dtype=dtype)

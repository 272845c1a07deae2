"""Matrix decompositions, over the last two axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Self, TypeVar

from loomgrad.errors import MismatchError
from loomgrad.tensor.formulas import Formulas
from loomgrad.tensor.stages import stage_number
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop import tensors

T = TypeVar("T", bound="LinearAlgebra")

_MOST_SWEEPS = 30


class LinearAlgebra(Formulas):
    def _matrix_shape(self, action: str) -> tuple[int, int]:
        if self.ndim < 2:
            raise MismatchError(f"{action} needs at least two axes, not shape {self.shape}")
        return self._static_size(-2, "decompose"), self._static_size(-1, "decompose")

    def _swapped(self) -> Self:
        return self.transpose(-1, -2)

    def _identity(self, rows: int, columns: int) -> Self:
        """An identity matrix for each matrix of this tensor."""
        one = self.eye(rows, columns, **self._like({"requires_grad": False}))
        return one.expand(*self.shape[:-2], rows, columns)

    def _magnitude(self, axes: Sequence[int]) -> Self:
        """What to divide by, so that squares neither overflow nor underflow."""
        largest = self.detach().abs().max(axes, keepdim=True)
        return largest.eq(0).where(1, largest)

    def qr(self) -> tuple[Self, Self]:
        """A square orthogonal Q, and an upper triangular R of this shape, with Q @ R equal to this.

        >>> q, r = Tensor([[3.0], [4.0]]).qr()
        >>> q.shape, r.round().tolist()
        ((2, 2), [[-5.0], [0.0]])
        """
        q, r = self._as_float()._householder(self._matrix_shape("qr")[0])
        return q._rounded_like(self), r._rounded_like(self)

    def _householder(self, kept: int) -> tuple[Self, Self]:
        """The first `kept` columns of Q, and R."""
        rows, columns = self.shape[-2:]
        steps, r, mirrors = min(rows - 1, columns), self, []
        row = tensors.positions((rows, 1), 0)
        for step in range(steps):
            at, r = stage_number(step, steps), r.contiguous()
            column = r._derive((row < at).where(0, r._narrow(r.ndim - 1, at, 1)._node))
            column = (column / column._magnitude([-2])).contiguous()
            lead = column._narrow(r.ndim - 2, at, 1)
            length = column.square().sum(-2, keepdim=True)._root_of_sum()
            moved = column + (lead < 0).where(-length, length)  # away from 0, so nothing cancels
            normal = r._derive(row.eq(at).where(moved._node, column._node))
            half_square = length.eq(0).where(1, length * (length + lead.abs()))
            mirrors.append((normal * half_square.rsqrt()).contiguous())
            r = _reflected(r, mirrors[-1])
        q = self._identity(rows, kept)
        for mirror in reversed(mirrors):
            q = _reflected(q.contiguous(), mirror)
        return q.clone(), r.triu()

    def svd(self, full_matrices: bool = True) -> tuple[Self, Self, Self]:
        """U, the singular values from largest to smallest, and Vᵀ.

        The iteration runs at this call, until it converges. The columns that `full_matrices` adds
        have no gradient.

        >>> Tensor([[0.0, 2.0], [3.0, 0.0]]).svd()[1].tolist()
        [3.0, 2.0]
        """
        rows, columns = self._matrix_shape("svd")
        if rows < columns:
            v, values, ut = self._swapped().svd(full_matrices)
            return ut._swapped(), values, v._swapped()
        x = self._as_float()
        basis, values, vt = x.detach()._jacobi_svd(rows if full_matrices else columns)
        thin, extra = basis.split([columns, basis.shape[-1] - columns], -1)
        packed = thin.cat(values.unsqueeze(-2), vt, dim=-2)._with_gradient(_svd_gradient, x)
        thin, values, vt = packed._rounded_like(self).split([rows, 1, columns], -2)
        return thin.cat(extra._rounded_like(self), dim=-1), values.squeeze(-2).clone(), vt.clone()

    def _jacobi_svd(self, kept: int) -> tuple[Self, Self, Self]:
        """Turns pairs of columns until all are orthogonal. The same turns make Vᵀ from I."""
        rows, columns = self.shape[-2:]
        scale = self._magnitude([-2, -1])
        work = (self / scale)._swapped().cat(self._identity(columns, columns), dim=-1)
        work = work.pad((0, 0, 0, columns % 2)).contiguous()
        for _ in range(_MOST_SWEEPS if columns > 1 else 0):
            # A recording cannot ask the device whether it is done, so it takes every sweep.
            if active_trace.get() is None and not _is_skewed(work[..., :rows]).item():
                break
            for _ in range(work.shape[-2] - 1):
                work = _turned(work, rows).realize()
        work = work[..., :columns, :]
        # Rounding lets the turns change lengths a little, by the same factor in both parts.
        work = work * work[..., rows:].square().sum(-1, keepdim=True).rsqrt()
        values, order = work[..., :rows].square().sum(-1).sqrt().sort(descending=True)
        work = work._gather(-2, order.unsqueeze(-1).expand(work.shape)).contiguous()
        # Dividing by the values would fail for rank-deficient input, and QR does not.
        q, r = work[..., :rows]._swapped()._householder(kept)
        flipped = (r.diagonal(0, -2, -1) < 0).pad((0, kept - columns)).unsqueeze(-2)
        return flipped.where(-q, q), values * scale.squeeze(-1), work[..., rows:]

    def newton_schulz(self, steps: int, params: Sequence[float], eps: float = 1e-7) -> Self:
        """Scales to unit norm, then applies an odd polynomial to the singular values `steps` times.

        `params` are the coefficients of s, s³, s⁵ and so on.

        >>> Tensor([[0.0, 2.0], [3.0, 0.0]]).newton_schulz(8, (1.5, -0.5)).round().tolist()
        [[0.0, 1.0], [1.0, 0.0]]
        """
        rows, columns = self._matrix_shape("newton_schulz")
        if not params:
            raise ValueError("newton_schulz needs at least one coefficient")
        if rows > columns:
            return self._swapped().newton_schulz(steps, params, eps)._swapped()
        x = self._as_float()
        x = x / (x.square().sum((-2, -1), keepdim=True)._root_of_sum() + eps)
        for _ in range(steps):
            x = x.contiguous()
            gram = x @ x._swapped()
            higher = None  # by Horner's rule, on the smaller square matrices
            for coefficient in reversed(params[1:]):
                higher = (
                    gram * coefficient if higher is None else gram * coefficient + gram @ higher
                )
            x = x * params[0] if higher is None else x * params[0] + higher @ x
        return x._rounded_like(self)


def _reflected(x: T, mirror: T) -> T:
    """The columns of `x` in a mirror whose normal has length √2, or 0 for no mirror."""
    return x - mirror * (mirror * x).sum(-2, keepdim=True).contiguous()


def _is_skewed(vectors: T) -> T:
    """Whether two rows are further from orthogonal than rounding explains, and not negligible."""
    epsilon = math.ldexp(1, -vectors.dtype.mantissa_bits)
    gram = (vectors @ vectors._swapped()).contiguous()
    lengths = gram.diagonal(0, -2, -1).sqrt()
    a, b = lengths.unsqueeze(-1), lengths.unsqueeze(-2)
    tolerance = epsilon * (2 + math.sqrt(vectors.shape[-1]))
    return ((gram.abs() > a * b * tolerance) & (a.minimum(b) > epsilon)).triu(1).any()


def _turned(work: T, width: int) -> T:
    """Makes each row orthogonal, in its first `width` elements, to the row opposite it.

    Then all rows but the first move on by one, so that in time every pair meets.
    """
    count, vectors = work.shape[-2], work[..., :width]
    square = vectors.square().sum(-1, keepdim=True).contiguous()
    overlap = (vectors * vectors.flip(-2)).sum(-1, keepdim=True).contiguous()
    ratio = (square.flip(-2) - square) / (overlap * 2)
    is_first = work._derive(tensors.positions((count, 1), 0) < count // 2)
    sign = ((ratio > 0) | (ratio.eq(0) & is_first)).where(1, -1)
    tangent = overlap.eq(0).where(0, sign / (ratio.abs() + (ratio.square() + 1).sqrt()))
    tangent = tangent.contiguous()
    turned = (work - work.flip(-2) * tangent) * (tangent.square() + 1).rsqrt()
    at = tensors.iota(count)
    return turned._take(work.ndim - 2, at.eq(0).where(0, at.floormod(count - 1) + 1)).contiguous()


def _svd_gradient(g: T, packed: T, x: T) -> tuple[T]:
    """Terms that are undefined, since singular values are equal or 0, are left out."""
    parts = [x.shape[-2], 1, x.shape[-1]]
    (of_u, of_s, of_vt), (u, s, vt) = g.split(parts, -2), packed.split(parts, -2)
    in_u, in_v = u._swapped() @ of_u, vt @ of_vt._swapped()
    mixed = (in_u - in_u._swapped()) * s + s._swapped() * (in_v - in_v._swapped())
    core = _quotient(mixed, s.square() - s._swapped().square())
    core = core + of_s.expand(core.shape).triu().tril()
    return ((u @ core + _quotient(of_u - u @ in_u, s)) @ vt,)


def _quotient(a: T, b: T) -> T:
    return b.eq(0).where(0, a / b.eq(0).where(1, b))

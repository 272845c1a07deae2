"""Triangular systems, which linear attention solves for each chunk of a sequence."""

from __future__ import annotations

from loomgrad import Tensor
from loomgrad_aten.dtypes import widened
from loomgrad_aten.table import Out, aten, lowers


def _inverse(lower: Tensor, is_unit: bool) -> Tensor:
    """By halves, both in one batch, so the graph grows with the logarithm of the size."""
    size = lower.shape[-1]
    if size == 1:
        return lower.ones_like() if is_unit else lower.reciprocal()
    if size % 2:
        last = Tensor.arange(size + 1, device=lower.device).eq(size)
        padded = (last & last.unsqueeze(1)).where(1, lower.pad((0, 1, 0, 1)))
        return _inverse(padded, is_unit)[..., :size, :size]
    half = size // 2
    both = _inverse(Tensor.stack(lower[..., :half, :half], lower[..., half:, half:]), is_unit)
    first, second = both[0], both[1]
    corner = -(second @ lower[..., half:, :half] @ first)
    return first.pad((0, half)).cat(corner.cat(second, dim=-1), dim=-2).contiguous()


@lowers(aten.linalg_solve_triangular)
def _solve(out: Out, a: Tensor, b: Tensor, is_upper: bool, is_left: bool, is_unit: bool) -> Tensor:
    a, b = widened(a), widened(b)
    if a.numel():
        a = _inverse(a.transpose(-1, -2) if is_upper else a, is_unit)
        a = a.transpose(-1, -2) if is_upper else a
    return a @ b if is_left else b @ a

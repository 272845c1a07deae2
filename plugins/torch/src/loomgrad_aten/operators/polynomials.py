"""Orthogonal polynomials, by their recurrences. A tensor of degrees is read for its largest."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from loomgrad import Tensor, scan
from loomgrad_aten.dtypes import FROM_TORCH, result_type, widest, working
from loomgrad_aten.operators.pointwise import operand
from loomgrad_aten.table import Out, aten, lowers

_HIGHEST = 1 << 20  # each degree costs a launch

Step: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
"""From x, k and the polynomials of degrees k - 1 and k, that of degree k + 1."""


def _chebyshev(x: Tensor, _: Tensor, p: Tensor, q: Tensor) -> Tensor:
    return (x + x) * q - p


_FAMILIES: dict[str, tuple[int, int, Step]] = {
    "chebyshev_polynomial_t": (1, 0, _chebyshev),
    "chebyshev_polynomial_u": (2, 0, _chebyshev),
    "chebyshev_polynomial_v": (2, -1, _chebyshev),
    "chebyshev_polynomial_w": (2, 1, _chebyshev),
    "hermite_polynomial_h": (2, 0, lambda x, k, p, q: (x + x) * q - (k + k) * p),
    "hermite_polynomial_he": (1, 0, lambda x, k, p, q: x * q - k * p),
    "laguerre_polynomial_l": (-1, 1, lambda x, k, p, q: ((k + k + (1 - x)) * q - k * p) / (k + 1)),
    "legendre_polynomial_p": (1, 0, lambda x, k, p, q: ((k + k + 1) * x * q - k * p) / (k + 1)),
}
"""The slope and the intercept of each family's first degree, and its step."""


def _polynomial(family: str, is_shifted: bool, out: Out, x: Any, n: Any) -> Tensor:
    dtype, (slope, intercept, step) = result_type((x, n)), _FAMILIES[family]
    dtype = dtype if dtype.is_float else FROM_TORCH[torch.get_default_dtype()]
    x = widest(operand(x, working(dtype), out.device))
    degrees = operand(n, x.dtype, out.device)
    degrees = degrees.isfinite().where(degrees.trunc(), -1)
    most = n if not isinstance(n, Tensor) else degrees.max().item() if n.numel() else 0
    if most > _HIGHEST:
        raise NotImplementedError(f"loomgrad lacks polynomials of degrees above {_HIGHEST}")
    x = x + x - 1 if is_shifted else x
    ones = (x + degrees).ones_like()

    def advance(last: tuple[Tensor, Tensor], k: Tensor) -> Any:
        p, q = last
        return (q, ((k < degrees) & ~q.isnan()).where(step(x, k, p, q), q)), None

    steps = Tensor.arange(1, max(int(most), 1), dtype=x.dtype, device=x.device)
    found: Tensor = scan(advance, (ones, ones * (x * slope + intercept)), steps)[0][1]
    chosen: Tensor = (degrees > 0).where(found, degrees.eq(0).where(ones, 0))
    return chosen.cast(dtype)


def _has_degrees(_: object, n: object) -> bool:
    return isinstance(n, torch.Tensor)


for _family in _FAMILIES:
    for _prefix in ("", "shifted_") if "chebyshev" in _family else ("",):
        _rule = functools.partial(_polynomial, _family, bool(_prefix))
        lowers(getattr(aten, f"special_{_prefix}{_family}"), reads_data=_has_degrees)(_rule)

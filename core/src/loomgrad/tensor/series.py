"""Approximations for the special functions, whose coefficients are worked out on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

_NODES = 36

BERNOULLI = [*enumerate((1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6), 1)]
"""Each k with B(2k)."""


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term is first."""
    total = x.const_like(coefficients[-1])
    for each in reversed(coefficients[:-1]):
        total = total * x + each
    return total


def stirling_remainder(x: Tensor) -> Tensor:
    """lgamma(x) - (x - 1/2) log(x) + x, which is exact to rounding from 10 on."""
    series = polynomial(1 / (x * x), [b / (2 * k * (2 * k - 1)) for k, b in BERNOULLI])
    return series / x + math.log(2 * math.pi) / 2


def fitted(low: float, high: float) -> Callable[[Callable[..., float]], Callable[..., Tensor]]:
    """Makes a smooth function of a float on this interval one of a tensor: its Chebyshev series."""
    middle, radius = (low + high) / 2, (high - low) / 2
    angles = [math.pi * (at + 0.5) / _NODES for at in range(_NODES)]

    def fit(function: Callable[..., float]) -> Callable[..., Tensor]:
        @functools.cache
        def coefficients(bits: int, *options: object) -> list[float]:
            samples = [(function(middle + radius * math.cos(x), *options), x) for x in angles]
            sums = (math.fsum(y * math.cos(n * x) for y, x in samples) for n in range(_NODES))
            found = [each * 2 / _NODES for each in sums]
            least = max(map(abs, found)) * 2.0 ** -min(bits + 4, 50)
            return found[: 1 + max(n for n, each in enumerate(found) if abs(each) > least)]

        def evaluate(x: Tensor, *options: object) -> Tensor:
            first, *rest = coefficients(x.dtype.mantissa_bits, *options)
            twice = (x - middle) * (2 / radius)
            near = far = x.const_like(0)
            for each in reversed(rest):  # Clenshaw's recurrence
                near, far = twice * near + (each - far), near
            return twice * near * 0.5 + (first / 2 - far)

        return evaluate

    return fit

"""Approximations for the special functions, whose coefficients are worked out on first use."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from loomgrad import Tensor

_NODES = 36

QUADRATURE = [
    (u := math.exp(t - math.exp(-t)), u * (1 + math.exp(-t)) / 16)
    for t in (each / 16 for each in range(-64, 64))
]
"""Points and weights of the double exponential rule, for a decaying function on (0, inf)."""


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """By Horner's rule. The constant term is first."""
    total = x.const_like(coefficients[-1])
    for each in reversed(coefficients[:-1]):
        total = total * x + each
    return total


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

"""Questions about sizes, which may be symbolic. Each answer holds at every value."""

from __future__ import annotations

import math

from loomgrad.backend import Linear, Size, UOp, as_index, ceil_div, tidy, volume_hint


def usual_size(axis: UOp) -> int:
    """A range's typical size, to tune for."""
    return volume_hint([axis])


def least(size: Size) -> int:
    return int(as_index(tidy(size)).vmin)


def common_factor(*sizes: Size) -> int:
    """The largest number that is known to divide them all."""
    return math.gcd(*(Linear.of(as_index(tidy(size))).common_factor() for size in sizes))


def is_multiple(size: Size, unit: int) -> bool:
    return common_factor(size) % unit == 0


def round_up(size: Size, unit: int) -> Size:
    return tidy(ceil_div(size, unit) * unit)


def quotient(size: Size, divisor: Size) -> Size:
    return tidy(as_index(size).floordiv(divisor))


def smaller(size: Size, other: Size) -> Size:
    return tidy(as_index(size).minimum(other))

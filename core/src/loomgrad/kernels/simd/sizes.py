"""Arithmetic on sizes that may be symbolic, and estimates of them for the cost models.

A template picks its tiles for a size's hint, and computes its counts from the actual value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable

from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.ranges import extent
from loomgrad.uop.shapes import size_hint, tidy, upper

_SPREAD = 4  # a symbolic size is often this many times smaller or larger than its hint
_MIN_HINT = 16  # a hint below this says little, since a bound is at least hundreds


def smallest(*sizes: Size) -> Size:
    return tidy(functools.reduce(UOp.minimum, dict.fromkeys(map(as_index, sizes))))


def largest(*sizes: Size) -> Size:
    return tidy(functools.reduce(UOp.maximum, map(as_index, sizes)))


def divide(size: Size, divisor: Size) -> Size:
    return tidy(as_index(size).floordiv(divisor))


def divide_up(size: Size, divisor: Size) -> Size:
    """Rounds up. `divisor` must be positive."""
    if size == divisor:
        return 1
    return divide(size + divisor - 1, divisor)


def choose(condition: UOp, one: Size, other: Size) -> Size:
    return tidy(condition.where(as_index(one), as_index(other)))


def balanced_size(whole: int, most: int) -> int:
    """The size of each part when `whole` is split evenly into the fewest parts of up to `most`."""
    return math.ceil(whole / math.ceil(whole / most))


def even_share(whole: Size, most: Size, ways: int = 1) -> Size:
    """As `balanced_size`, in a multiple of `ways` parts. It is bounded by 1 and `most`."""
    fits = upper(whole) <= as_index(most).vmin * ways
    parts = ways if fits else largest(divide_up(whole, most * ways), 1) * ways
    return largest(smallest(divide_up(whole, parts), upper(most)), 1)


def low_hint(ranges: Iterable[UOp]) -> int:
    """A volume that `ranges` seldom fall below, for deciding whether they keep the threads busy."""
    sizes = (as_index(extent(axis)) for axis in ranges)
    return math.prod(max(size_hint(size) // _SPREAD, int(size.vmin), 1) for size in sizes)


def high_hint(size: Size) -> int:
    """A value that `size` seldom exceeds."""
    return min(_SPREAD * size_hint(size), upper(size))


def length_hint(size: Size) -> int:
    """The length to plan a vector loop for: one that suits few elements is very slow for many."""
    return min(max(size_hint(size), _MIN_HINT), upper(size))


def mean_tiles(size: Size, tile: int) -> float:
    """How many tiles cover `size`. A symbolic size half fills its last, whatever its hint."""
    if isinstance(size, int):
        return math.ceil(size / tile)
    return min(size_hint(size) / tile + (tile - 1) / (2 * tile), math.ceil(upper(size) / tile))


def padding_factor(size: Size, tile: int) -> float:
    """By how much the last tile's idle part multiplies the work."""
    if isinstance(size, int):
        return math.ceil(size / tile) * tile / size
    length = length_hint(size)
    return min(length + (tile - 1) / 2, math.ceil(upper(size) / tile) * tile) / length

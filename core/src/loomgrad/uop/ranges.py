"""Ranges, and the loads and stores that they index."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from loomgrad.dtype import dtypes
from loomgrad.uop.args import NamedReduction, Shape, Size
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index, toposort
from loomgrad.uop.linear import Linear
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import exact_quotient
from loomgrad.uop.shapes import capacity, count_hint, product, tidy, upper


def extent(axis: UOp) -> Size:
    return tidy(axis.src[0])


def volume(ranges: Iterable[UOp]) -> Size:
    return product(map(extent, ranges))


def max_volume(ranges: Iterable[UOp]) -> int:
    return capacity(map(extent, ranges))


def volume_hint(ranges: Iterable[UOp]) -> int:
    """A typical `volume`, to tune for."""
    return count_hint(map(extent, ranges))


def in_order(ranges: Iterable[UOp]) -> tuple[UOp, ...]:
    return tuple(sorted(ranges, key=lambda axis: axis.arg.number))


def load(memory: UOp, offset: Size, gate: UOp = TRUE) -> UOp:
    return UOp(Ops.LOAD, memory.dtype, (memory, as_index(offset), gate))


def store(memory: UOp, offset: Size, value: UOp, gate: UOp = TRUE) -> UOp:
    return UOp(Ops.STORE, dtypes.void, (memory, as_index(offset), gate, value))


def along_keys(kind: NamedReduction, keys: UOp, *terms: UOp) -> UOp:
    """One of flash attention's reductions, of a score, and perhaps a value and dropout's choice."""
    return UOp(Ops.REDUCE, dtypes.float32, (UOp.sink(*terms), keys), kind)


def ravel(index: Sequence[UOp], shape: Shape) -> UOp:
    """The row-major position of `index`."""
    position = ZERO
    for entry, size in zip(index, shape, strict=True):
        position = position * size + entry
    return position.simplify()


def unravel(position: UOp, shape: Shape) -> tuple[UOp, ...]:
    """The index at a row-major position. Past the end, only the first entry is out of range."""
    index = []
    for size in reversed(shape[1:]):
        index.append(position.floormod(size).simplify())
        position = position.floordiv(size)
    return (position.simplify(), *reversed(index))[: len(shape)]


def split_digits(root: UOp, ranges: Sequence[UOp]) -> tuple[UOp, dict[UOp, tuple[UOp, ...]]]:
    """Splits each range that `root` divides by a factor of its size, so that it need not.

    Returns the new root, and for each of `ranges` its parts, most significant first.
    """
    parts: dict[UOp, tuple[UOp, ...]] = {axis: (axis,) for axis in ranges}
    numbers = [node.arg.number for node in (*ranges, *root.toposort()) if node.op is Ops.RANGE]
    fresh = max(numbers, default=0) + 1
    while found := _find_split(root, {part for digits in parts.values() for part in digits}):
        axis, count, base = found
        high, low = UOp.range(count, fresh), UOp.range(base, fresh + 1)
        fresh += 2
        root = root.substitute({axis: high * base + low}).simplify()
        for whole, digits in parts.items():
            parts[whole] = tuple(
                new for old in digits for new in ((high, low) if old is axis else (old,))
            )
    return root, parts


def _find_split(root: UOp, ranges: set[UOp]) -> tuple[UOp, Size, Size] | None:
    for node in toposort([root]):
        if node.op is not Ops.FLOORDIV and node.op is not Ops.FLOORMOD:
            continue
        for axis, factor in Linear.of(node.src[0]).terms.items():
            if axis in ranges and factor > 0:
                base = exact_quotient(tidy(node.src[1]), factor)
                count = None if base is None else exact_quotient(extent(axis), base)
                if base is not None and count is not None and min(upper(base), upper(count)) > 1:
                    return axis, count, base
    return None

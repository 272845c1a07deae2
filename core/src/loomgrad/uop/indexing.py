"""Movement ops as maps from an index of the result to an index of the source."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from loomgrad.uop.args import Shape, Size
from loomgrad.uop.graph import TRUE, ZERO, UOp
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops
from loomgrad.uop.polynomials import symbolic_stride
from loomgrad.uop.ranges import extent, in_order, ravel, split_digits, unravel, volume, volume_hint
from loomgrad.uop.shapes import count_hint, lower, product, size_hint, tidy, upper

Index: TypeAlias = tuple[UOp, ...]


def fresh_index(shape: Shape, first_number: int) -> Index:
    """A range for each axis that has more than one element."""
    return tuple(
        ZERO if size == 1 else UOp.range(size, first_number + axis)
        for axis, size in enumerate(shape)
    )


def ranges_in(index: Index) -> tuple[UOp, ...]:
    """The ranges of a `fresh_index`."""
    return tuple(entry for entry in index if entry is not ZERO)


def broadcast_index(index: Index, shape: Shape) -> Index:
    """The index into an operand of `shape` that is broadcast to the result."""
    kept = index[len(index) - len(shape) :]
    return tuple(ZERO if size == 1 else entry for entry, size in zip(kept, shape, strict=True))


def reduced_index(index: Index, axes: tuple[int, ...], entries: Index) -> Index:
    """The index into a reduction's source, with `entries` on the reduced axes."""
    placed = dict(zip(axes, entries, strict=True))
    return tuple(placed.get(axis, entry) for axis, entry in enumerate(index))


def source_index(move: UOp, index: Index) -> tuple[Index, UOp]:
    """Where a movement op reads, and the condition that this is not padding."""
    return _source_index(move.op, move.arg, move.src[0].shape, index)


def ranges_used(node: UOp, index: Index, depth: int = 4) -> frozenset[UOp]:
    """The ranges that an element may vary with, as a few moves and elementwise ops show them."""
    while node.op in MOVEMENT and node.op is not Ops.PAD:
        node, index = node.src[0], source_index(node, index)[0]
    possible, found = UOp.sink(*index).ranges, frozenset[UOp]()
    if node.op not in ELEMENTWISE or not depth:
        return possible
    for source in node.src:
        if found != possible:
            found |= ranges_used(source, broadcast_index(index, source.shape), depth - 1)
    return found


def reshaped_index(index: Index, shape: Shape, other: Shape) -> Index:
    """The index in `other` of the element that is at `index` in `shape`."""
    return _source_index(Ops.RESHAPE, shape, other, index)[0]


@functools.lru_cache(maxsize=8192)
def _source_index(op: Ops, arg: Any, shape: Shape, index: Index) -> tuple[Index, UOp]:
    inside = TRUE
    moved: list[UOp] = []
    if op is Ops.RESHAPE:
        for outer, inner in _matching_runs(arg, shape):
            moved += unravel(ravel(index[outer], arg[outer]), shape[inner])
    elif op is Ops.EXPAND:
        moved += broadcast_index(index, shape)
    elif op is Ops.PERMUTE:
        moved += [index[arg.index(axis)] for axis in range(len(shape))]
    elif op is Ops.SHRINK:
        moved += [entry * part.step + part.start for entry, part in zip(index, arg, strict=True)]
    elif op is Ops.UNFOLD:
        moved += index[:-1]
        moved[arg.axis] = index[arg.axis] * arg.step + index[-1] * arg.dilation
    else:
        for entry, size, padding in zip(index, shape, arg, strict=True):
            shifted, pitch = entry - padding.before, padding.between + 1
            moved.append(shifted.floordiv(pitch))
            if padding.before != 0:
                inside &= shifted >= 0
            if padding.after != 0:
                inside &= moved[-1] < size
            inside &= shifted.floormod(pitch).eq(0)
    pairs = zip(moved, shape, strict=True)
    return tuple(ZERO if size == 1 else at.simplify() for at, size in pairs), inside.simplify()


def _matching_runs(a: Shape, b: Shape) -> Iterator[tuple[slice, slice]]:
    """Cuts two shapes of one size into the shortest runs of axes that have the same size."""
    i = j = 0
    while i < len(a) or j < len(b):
        first, second = i, j
        while i < len(a) or j < len(b):
            more = int((i, j) == (first, second))
            left, right = count_hint(a[first : i + more]), count_hint(b[second : j + more])
            if j == len(b) or (i < len(a) and left <= right):
                i += 1
            else:
                j += 1
            if product(a[:i]) == product(b[:j]):
                break
        yield slice(first, i), slice(second, j)


@functools.lru_cache(maxsize=8192)
def distinct_points(index: Index) -> Size | None:
    """How many elements `index` reaches, if it reaches each from one point of its ranges alone."""
    root = UOp.sink(*index)
    root, _ = split_digits(root, [axis for axis in root.ranges if axis.op is Ops.RANGE])
    ranges, seen = {axis for axis in root.ranges if axis.op is Ops.RANGE}, list[UOp]()
    for entry in root.src:
        steps = [(axis, symbolic_stride(entry, axis)) for axis in in_order(entry.ranges & ranges)]
        if entry.ranges - ranges or any(step is None or axis in seen for axis, step in steps):
            return None
        reach: Size = 1
        sized = [(axis, _magnitude(step)) for axis, step in steps if step is not None]
        for axis, step in sorted(sized, key=lambda pair: size_hint(pair[1])):
            if (reach != 1 or lower(step) < 0) and lower(tidy(step - reach)) < 0:
                return None
            seen.append(axis)
            reach = tidy(step * extent(axis))
    return volume(seen)


def _magnitude(step: Size) -> Size:
    return tidy(-step) if upper(step) <= 0 else step


@functools.lru_cache(maxsize=8192)
def invariant_run(index: Index, axis: UOp) -> int:
    """For how many consecutive steps of `axis` the index is constant, as a block's scale is."""
    root, parts = split_digits(UOp.sink(*index), [axis])
    idle = itertools.takewhile(lambda digit: digit not in root.ranges, reversed(parts[axis]))
    return volume_hint(idle)

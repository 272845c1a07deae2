"""Builds the nodes of tensor graphs, leaving out those that would do nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

from loomgrad.dtype import DType, Scalar, accumulator_of, dtypes
from loomgrad.uop.args import Along, Devices, Padding, Param, Shape, Size, Slice, Window
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.shapes import left_pad, tidy, with_nodes, with_size

_FUSED_PIECES = 4


def parameter(slot: int, shape: Shape, dtype: DType, device: Devices) -> UOp:
    """An input of a graph, which is row-major. `slot` tells it from others like it."""
    return UOp(Ops.PARAM, dtype, (), Param(slot, tuple(shape), device))


def to_device(x: UOp, device: Devices | None) -> UOp:
    return x if device in (None, x.device) else UOp(Ops.COPY, x.dtype, (x,), device)


def split(x: UOp, axis: int | None) -> UOp:
    """`x`, if it is sharded, with each device holding its share of `axis`, or else all of it."""
    return (
        x if x.axis == axis or type(x.device) is not tuple else UOp(Ops.SPLIT, x.dtype, (x,), axis)
    )


def full(shape: Shape, value: Scalar, dtype: DType, device: Devices | None) -> UOp:
    return expand(to_device(UOp.const(dtype, value), device), shape)


def full_like(x: UOp, value: Scalar) -> UOp:
    return full(x.shape, value, x.dtype, x.device)


def iota(size: Size) -> UOp:
    return UOp(Ops.IOTA, dtypes.index, (), (size,))


def positions(shape: Shape, axis: int) -> UOp:
    """The index along `axis`, in a shape that broadcasts to `shape`."""
    return reshape(iota(shape[axis]), with_size((1,) * len(shape), axis, shape[axis]))


def empty(shape: Shape, dtype: DType) -> UOp:
    return UOp(Ops.EMPTY, dtype, (), shape)


def reshape(x: UOp, shape: Shape) -> UOp:
    return x if x.shape == with_nodes(shape) else UOp(Ops.RESHAPE, x.dtype, (x,), shape)


def expand(x: UOp, shape: Shape) -> UOp:
    """Broadcasts `x`, adding leading axes as needed."""
    return x if x.shape == with_nodes(shape) else UOp(Ops.EXPAND, x.dtype, (x,), shape)


def permute(x: UOp, order: Sequence[int]) -> UOp:
    return x if list(order) == sorted(order) else UOp(Ops.PERMUTE, x.dtype, (x,), tuple(order))


def transpose(x: UOp) -> UOp:
    """Swaps the last two axes."""
    *batch, rows, columns = range(len(x.shape))
    return permute(x, (*batch, columns, rows))


def unsqueeze(x: UOp, axis: int) -> UOp:
    at = axis % (len(x.shape) + 1)
    return reshape(x, (*x.shape[:at], 1, *x.shape[at:]))


def shrink(x: UOp, slices: Sequence[Slice]) -> UOp:
    slices = with_nodes(tuple(slices))
    whole = all(part == (0, size, 1) for part, size in zip(slices, x.shape, strict=True))
    return x if whole else UOp(Ops.SHRINK, x.dtype, (x,), tuple(slices))


def flip(x: UOp, axes: Iterable[int]) -> UOp:
    slices = [Slice(0, size) for size in x.shape]
    for axis in axes:
        slices[axis] = Slice(x.shape[axis] - 1, x.shape[axis], -1)
    return shrink(x, slices)


def pad(x: UOp, paddings: Sequence[Padding]) -> UOp:
    idle = all(padding == (0, 0, 0) for padding in with_nodes(tuple(paddings)))
    return x if idle else UOp(Ops.PAD, x.dtype, (x,), tuple(paddings))


def pad_or_crop(x: UOp, pairs: Sequence[tuple[Size, Size]], value: Scalar = 0) -> UOp:
    """Adds `(before, after)` elements on each axis. Negative amounts crop."""
    paddings = [Padding(*map(_at_least_zero, pair)) for pair in pairs]  # type: ignore[arg-type]
    padded = pad(x, paddings)
    if value != 0 or math.copysign(1, value) < 0:
        padded = pad(full(x.shape, True, dtypes.bool, None), paddings).where(padded, value)
    slices = [
        Slice(tidy(added.before - before), tidy(before + size + after))
        for added, (before, after), size in zip(paddings, pairs, x.shape, strict=True)
    ]
    return shrink(padded, slices)


def _at_least_zero(amount: Size) -> Size:
    return max(amount, 0) if isinstance(amount, int) else amount


def concatenate(pieces: Sequence[UOp], axis: int) -> UOp:
    """A few pieces are selected among, which fuses. More are each written into one buffer."""
    starts = [*map(tidy, itertools.accumulate((each.shape[axis] for each in pieces), initial=0))]
    shape = with_size(pieces[0].shape, axis, starts[-1])
    blank = empty(shape, pieces[0].dtype)
    joined = to_device(blank, pieces[0].device)
    for number, (piece, start) in enumerate(zip(pieces, starts, strict=False)):
        if len(pieces) > _FUSED_PIECES:
            slices = [
                Slice(start if at == axis else 0, size) for at, size in enumerate(piece.shape)
            ]
            joined = update(joined, shrink(blank, slices), piece)
            continue
        paddings = [Padding(0, 0)] * len(shape)
        paddings[axis] = Padding(start, tidy(shape[axis] - starts[number + 1]))
        placed = pad(piece, paddings)
        joined = (positions(shape, axis) < start).where(joined, placed) if number else placed
    return joined


def unfold(x: UOp, window: Window) -> UOp:
    return UOp(Ops.UNFOLD, x.dtype, (x,), window)


def covering(window: Window, places: UOp) -> tuple[UOp, UOp]:
    """For each position, a row of the windows that may hold it, and of its offsets in them."""
    _, size, step, dilation = window
    place = reshape(places, (*places.shape, 1))
    if dilation == 1:
        overlap = iota(-(-size // step))
        return place.floordiv(step) - overlap, place.floormod(step) + overlap * step
    start = place - iota(size) * dilation
    return start.floormod(step).eq(0).where(start.floordiv(step), -1), iota(size)


def fold(x: UOp, window: Window, extent: Size) -> UOp:
    """The VJP of `unfold` on an axis of `extent`: sums the windows' entries for each position."""
    axis = window.axis
    others = [other for other in range(len(x.shape) - 1) if other != axis]
    parts = gather(permute(x, (axis, len(x.shape) - 1, *others)), covering(window, iota(extent)))
    total = reshape(sum_to(parts, with_size(parts.shape, 1, 1)), (extent, *parts.shape[2:]))
    return permute(total, (*range(1, axis + 1), 0, *range(axis + 1, len(total.shape))))


def reduce(x: UOp, op: Ops, axes: Iterable[int]) -> UOp:
    """Reduces `axes` to size 1, in the dtype of `x`."""
    needed = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return UOp(Ops.REDUCE_AXIS, x.dtype, (x,), Along(op, needed)) if needed else x


def sum_to(x: UOp, shape: Shape) -> UOp:
    """The VJP of broadcasting `shape` to that of `x`."""
    if x.shape == shape:
        return x
    axes = [axis for axis, size in enumerate(left_pad(shape, len(x.shape))) if size == 1]
    return reshape(reduce(x.cast(accumulator_of(x.dtype)), Ops.ADD, axes).cast(x.dtype), shape)


def scan(x: UOp, op: Ops, axis: int) -> UOp:
    return UOp(Ops.SCAN, x.dtype, (x,), Along(op, (axis,)))


def gather(x: UOp, indices: Sequence[UOp]) -> UOp:
    return UOp(Ops.GATHER, x.dtype, (x, *indices))


def take(x: UOp, axis: int, picks: UOp) -> UOp:
    """The slices along `axis` that `picks` name, whose axes take its place."""
    shape = (*x.shape[:axis], *picks.shape)
    return gather(x, [*[positions(shape, each) for each in range(axis)], picks])


def scatter(x: UOp, values: UOp, indices: Sequence[UOp], combine: Ops | None = None) -> UOp:
    """`x` with `values`, in order, put or combined where `gather` would read; none out of range."""
    return UOp(
        Ops.SCATTER, x.dtype, (x, expand(values, gather(x, indices).shape), *indices), combine
    )


def update(x: UOp, region: UOp, value: UOp) -> UOp:
    """`x` with `value` in `region`, which is a chain of movement ops over `empty`."""
    return UOp(Ops.UPDATE, x.dtype, (x, region, expand(value, region.shape)))


def view_of(x: UOp, region: UOp, start: UOp | None = None) -> UOp:
    """Applies to `x` the movement ops that lead to `region`, from `start` or from its EMPTY."""
    moves = []
    while region is not start and region.op in MOVEMENT:
        moves.append(region)
        region = region.src[0]
    for move in reversed(moves):
        x = move.with_src(x) if x.dtype is move.dtype else move.replace(dtype=x.dtype, src=(x,))
    return x


def contiguous(x: UOp) -> UOp:
    return UOp(Ops.CONTIGUOUS, x.dtype, (x,))


def detach(x: UOp) -> UOp:
    return UOp(Ops.DETACH, x.dtype, (x,))


def is_widening(x: UOp) -> bool:
    if x.op is not Ops.CAST:
        return False
    source = x.src[0].dtype
    return source.itemsize < x.dtype.itemsize and source.kind == x.dtype.kind


def as_stored(x: UOp) -> UOp:
    """`x` without a cast that only widens it."""
    return x.src[0] if is_widening(x) else x

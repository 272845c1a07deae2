"""Parallel loops and vector loops, and prefetching in them. A group is one task for one core."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loomgrad.codegen.builder import Builder, lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in
from loomgrad.dtype import dtypes
from loomgrad.kernels.simd.sizes import largest, low_hint, smallest
from loomgrad.plugin.kernels import Kernel, Scatter
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import exact_quotient, symbolic_stride
from loomgrad.uop.ranges import extent, load, volume
from loomgrad.uop.shapes import ceil_div, tidy

CACHE_LINE = 64


@contextmanager
def _group_share(b: Builder, count: Size) -> Iterator[UOp]:
    """Loops over this group's contiguous share of `count` items."""
    start, end = (as_index(count) * group // b.active for group in (b.group, b.group + 1))
    even = exact_quotient(tidy(count), b.active) if isinstance(b.active, int) else None
    with b.loop(end - start if even is None else even) as step:
        yield start + step


@contextmanager
def parallel_for(
    b: Builder, ranges: Sequence[UOp], pieces: Size = 1
) -> Iterator[tuple[Point, UOp]]:
    """Loops over this group's share of `ranges` × `pieces`. Yields the point and the piece.

    Only as many leading ranges are collapsed into one counter as it takes to balance the groups.
    """
    leading, enough = len(ranges), 8 * b.groups - 7
    while pieces == 1 and leading and low_hint(ranges[: leading - 1]) >= enough:
        leading -= 1
    with ExitStack() as loops:
        item = loops.enter_context(_group_share(b, volume(ranges[:leading]) * pieces))
        point = Point().at(ranges[:leading], item.floordiv(pieces), TRUE)
        for axis in ranges[leading:]:
            point = point.at([axis], loops.enter_context(b.loop(extent(axis))), TRUE)
        yield point, item.floormod(pieces)


def is_idempotent(kernel: Kernel) -> bool:
    """Whether doing a point's stores twice is the same as doing them once."""
    read = {node.src[0] for node in kernel.nodes if node.op is Ops.LOAD}
    return not isinstance(kernel, Scatter) and read.isdisjoint(
        each.src[0] for each in kernel.stores
    )


def vector_loop(
    b: Builder,
    point: Point,
    axis: UOp,
    width: int,
    idempotent: bool,
    piece: UOp | None = None,
    pieces: int = 1,
) -> Iterator[tuple[Point, UOp]]:
    """Vectorises `axis`: yields inside a loop over whole vectors, and again for any tail.

    Gives the point and the vector's position. With `piece`, only that share of the axis is done. If
    `idempotent`, the tail overlaps the vector before it, and so needs no mask.
    """
    size = as_index(extent(axis))
    whole = size.floordiv(width).simplify()
    first, count = as_index(0), whole
    if piece is not None and pieces > 1:
        first = (whole * piece).floordiv(pieces)
        count = (whole * (piece + 1)).floordiv(pieces) - first
    if whole.vmax > 0:
        with b.loop(count) as step:
            position = (first + step) * width + lanes(width)
            yield point.at([axis], position, TRUE), position
    if (rest := size.floormod(width).simplify()).vmax > 0:
        with b.when((rest > 0) & (TRUE if piece is None else piece.eq(pieces - 1))):
            position, inside = whole * width + lanes(width), lanes(width) < rest
            if idempotent and whole.vmin >= pieces:
                position, inside = size - width + lanes(width), TRUE
            elif idempotent and whole.vmax >= pieces:  # a full mask is the fastest
                position = (count > 0).where(size - width, whole * width) + lanes(width)
                inside = position < size
            yield point.at([axis], position, inside), position


def vector_count(ranges: Sequence[UOp], width: int) -> Size:
    return ceil_div(volume(ranges), width)


def block_length(most: Size, size: Size, start: UOp) -> UOp:
    """The length of a block of `most` at `start`, which is in range. The last may be short."""
    size = as_index(size)
    if isinstance(most, int) and exact_quotient(tidy(size), most) is not None:
        return as_index(most)
    length = smallest(size - start, most)
    is_symbolic = size.op is not Ops.CONST and size.vmin > 0
    return as_index(largest(length, 1) if is_symbolic else length)  # so that loads are hoisted


def hoist_loads(b: Builder, point: Point, roots: Iterable[UOp], axis: UOp) -> None:
    """Emits the loads that `point` fixes, before a loop over part of a symbolic `axis`.

    No load is otherwise hoisted from a loop that may be empty, nor is anything that uses it.
    """
    if isinstance(size := extent(axis), UOp) and size.vmin > 0:
        for access in accesses_in(roots):
            is_fixed = access.op is Ops.LOAD and access.ranges <= point.known.keys() - {axis}
            if is_fixed and not any(x.op in (Ops.REDUCE, Ops.PREFIX) for x in access.toposort()):
                b.emit(point(access))


def clamped(point: Point, ranges: Sequence[UOp], position: UOp) -> Point:
    """Like `Point.at`, but clamps `position` to the end of `ranges`, so that no load is gated."""
    return point.at(ranges, position.minimum(as_index(volume(ranges)) - 1), TRUE)


def prefetch(b: Builder, access: UOp) -> None:
    """Prefetches the cache line that a scalar load would read, whatever its gate."""
    b.effect(Ops.PREFETCH, dtypes.void, *access.src[:2])


def prefetch_ahead(b: Builder, point: Point, root: UOp, axis: UOp, steps: int) -> None:
    """Prefetches what `root` will access `steps` further along `axis` from a scalar point."""
    for access in accesses_in([root]):
        reads_data = any(node.op is Ops.LOAD for node in access.src[1].toposort())
        if not reads_data and (stride := symbolic_stride(access.src[1], axis)) not in (None, 0):
            prefetch(b, load(access.src[0], point(access.src[1]) + steps * stride))

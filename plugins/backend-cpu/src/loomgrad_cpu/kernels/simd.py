"""Loops over vectors and over threads, and what a vector access costs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loomgrad.backend import (
    TRANSCENDENTAL,
    TRUE,
    Builder,
    DType,
    Kernel,
    Ops,
    Point,
    Scatter,
    Size,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    dtypes,
    extent,
    lanes,
    load,
    max_volume,
    multiply_add,
    shuffle,
    stride_of,
    toposort,
    upper,
    volume,
)

_WORK_FOR_A_GROUP = 1 << 16  # operations on elements, below which waking a thread does not pay
_WORK_FOR_A_SPARE_GROUP = 1 << 19  # cores contend to claim each, and swap data between runs
_GROUPS_FOR_A_CORE = 4  # more than one, so that a slow core can take fewer
GATHER_CYCLES = 48
CACHE_LINE = 64


def width_for(kernel: Kernel, target: Target) -> int:
    """Lanes in a register, for the widest values in the kernel."""
    widest = max(node.dtype.itemsize for node in kernel.nodes if node.dtype is not dtypes.index)
    return target.vector_bytes // max(widest, 4)


def access_cycles(roots: Iterable[UOp], along: Sequence[UOp]) -> int:
    """Roughly what the loads and stores of `roots` take for one vector that lies `along`."""
    total = 0
    for access in accesses_in(roots):
        stride = stride_of(access, along)
        near = stride is not None and abs(stride) <= 4
        cycles = (1 if stride in (0, 1) else 3 * abs(stride or 0)) if near else GATHER_CYCLES
        total += cycles * (2 if access.op is Ops.STORE else 1)
    return total


def cycles_per_element(roots: Sequence[UOp], axis: UOp, width: int) -> float:
    """`access_cycles`, with arithmetic, over the lanes that a short axis really fills."""
    size = upper(extent(axis))
    return (access_cycles(roots, [axis]) + 4 * len(roots) + 4) * math.ceil(size / width) / size


def is_heavy(roots: Sequence[UOp]) -> bool:
    nodes = toposort(
        roots, lambda node: node.op is not Ops.REDUCE and node.dtype is not dtypes.index
    )
    return len(nodes) > 16 or any(node.op in TRANSCENDENTAL for node in nodes)


def group_count(items: int, work: int, target: Target) -> int:
    if target.cores == 1:
        return 1
    first = min(target.cores, work // _WORK_FOR_A_GROUP)
    balanced = min(_GROUPS_FOR_A_CORE * target.cores, work // _WORK_FOR_A_SPARE_GROUP)
    return max(1, min(items, max(first, balanced - balanced % target.cores)))


def work_in(kernel: Kernel, ranges: Iterable[UOp]) -> int:
    operations = sum(node.dtype is not dtypes.index and bool(node.src) for node in kernel.nodes)
    return max_volume(set(ranges)) * operations


@contextmanager
def share_of(b: Builder, count: Size) -> Iterator[UOp]:
    """Loops over this group's run of `count` items."""
    start, end = (as_index(count) * group // b.groups for group in (b.group, b.group + 1))
    even = isinstance(count, int) and count % b.groups == 0
    with b.loop(count // b.groups if even else end - start) as step:
        yield start + step


@contextmanager
def shared_loops(
    b: Builder, ranges: Sequence[UOp], pieces: Size = 1
) -> Iterator[tuple[Point, UOp]]:
    """Loops over this group's share of `ranges`, each point cut in `pieces`. Gives the piece too.

    Only as many leading ranges as balance the groups are divided out of one counter.
    """
    leading = len(ranges)
    while pieces == 1 and leading and max_volume(ranges[: leading - 1]) >= 8 * b.groups - 7:
        leading -= 1
    with ExitStack() as loops:
        item = loops.enter_context(share_of(b, volume(ranges[:leading]) * pieces))
        point = Point().at(ranges[:leading], item.floordiv(pieces), TRUE)
        for axis in ranges[leading:]:
            point = point.at([axis], loops.enter_context(b.loop(extent(axis))), TRUE)
        yield point, item.floormod(pieces)


def is_repeatable(kernel: Kernel) -> bool:
    """Whether doing a point's stores twice is the same as doing them once."""
    read = {node.src[0] for node in kernel.nodes if node.op is Ops.LOAD}
    return not isinstance(kernel, Scatter) and read.isdisjoint(
        each.src[0] for each in kernel.stores
    )


def vectors_along(
    b: Builder,
    point: Point,
    axis: UOp,
    width: int,
    repeatable: bool,
    piece: UOp | None = None,
    pieces: int = 1,
) -> Iterator[tuple[Point, UOp]]:
    """Yields inside a loop over whole vectors, and then once more for the tail, if any.

    Gives the point and the vector's position. With `piece`, only that share of the axis is done.
    A `repeatable` tail goes back over the vector before it, and so needs no mask.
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
            if repeatable and whole.vmin >= pieces:
                position, inside = size - width + lanes(width), TRUE
            yield point.at([axis], position, inside), position


def vector_count(ranges: Sequence[UOp], width: int) -> Size:
    return ceil_div(volume(ranges), width)


def even_share(whole: int, most: int) -> int:
    """The size of the fewest equal parts that have at most `most` each."""
    return math.ceil(whole / math.ceil(whole / most))


def up_to(most: int, total: Size, start: UOp) -> UOp:
    """The length of a block of `most` at `start`, where the last block may be short."""
    total = as_index(total)
    if total.op is Ops.CONST and total.arg % most == 0:
        return as_index(most)
    return (total - start).minimum(most).simplify()


def clamped(point: Point, ranges: Sequence[UOp], position: UOp) -> Point:
    """Past the end of `ranges` this stays at their last point, so that no load needs a gate."""
    return point.at(ranges, position.minimum(as_index(volume(ranges)) - 1), TRUE)


def prefetch(b: Builder, access: UOp) -> None:
    """Asks for the cache line that a scalar load would read, whatever its gate."""
    b.effect(Ops.PREFETCH, dtypes.void, *access.src[:2])


def prefetch_ahead(b: Builder, point: Point, root: UOp, axis: UOp, steps: int) -> None:
    """Asks for what `root` will load or store when a scalar point has moved along `axis`."""
    for access in accesses_in([root]):
        reads_data = any(node.op is Ops.LOAD for node in access.src[1].toposort())
        if not reads_data and (stride := stride_of(access, [axis])):
            prefetch(b, load(access.src[0], point(access.src[1]) + steps * stride))


class RegisterTile:
    """Sums of products: a scalar for each of `rows`, times a vector for each of `columns`."""

    def __init__(self, b: Builder, dtype: DType, width: int, rows: int, columns: int) -> None:
        self.totals = [[b.register(dtype, 0, width) for _ in range(columns)] for _ in range(rows)]

    def add(
        self,
        factor_at: Callable[[int], UOp],
        vector_at: Callable[[int], UOp],
        multiply_add: Callable[[UOp, UOp, UOp], UOp] = multiply_add,
    ) -> None:
        vectors = [vector_at(column) for column in range(len(self.totals[0]))]
        for row, totals in enumerate(self.totals):
            factor = factor_at(row)
            for total, vector in zip(totals, vectors, strict=True):
                total.set(multiply_add(factor, vector, total.get()))

    def items(self) -> list[tuple[tuple[int, int], UOp]]:
        """The sums, by row and column."""
        rows = enumerate(self.totals)
        return [((row, at), each.get()) for row, line in rows for at, each in enumerate(line)]


def transpose(rows: list[UOp], width: int) -> list[UOp]:
    """Transposes `width` vectors of `width` lanes, by swapping ever larger off-diagonal blocks."""
    block = 1
    while block < width:
        low = [lane + (width - block if lane & block else 0) for lane in range(width)]
        high = [lane + block for lane in low]
        rows = [
            shuffle(rows[at & ~block], rows[at | block], high if at & block else low, width)
            for at in range(width)
        ]
        block *= 2
    return rows


def sum_each(vectors: list[UOp]) -> UOp:
    """The sum of each vector's lanes, side by side. There are as many vectors as lanes."""
    width, block = len(vectors), 1
    while block < width:
        own = [lane + (width if lane & block else 0) for lane in range(width)]
        other = [pick ^ block for pick in own]
        vectors = [
            shuffle(a, b, own, width) + shuffle(a, b, other, width)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        block *= 2
    return vectors[0]

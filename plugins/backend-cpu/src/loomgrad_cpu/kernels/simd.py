"""What the CPU's kernels share: parallel and vector loops, a cost model and the microkernel.

A group is one task of the thread pool.
"""

from __future__ import annotations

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
    exact_quotient,
    extent,
    lanes,
    load,
    multiply_add,
    shuffle,
    stride_of,
    symbolic_stride,
    tidy,
    toposort,
    volume,
)
from loomgrad_cpu.kernels.sizes import divide, largest, low_hint, padding_factor, smallest

_GRAIN_SIZE = 1 << 16  # operations in a group, below which waking a thread does not pay
_EXTRA_GRAIN_SIZE = 1 << 19  # the same for a core's further groups, which cost locality
_GROUPS_PER_CORE = 4  # more than one, so that a slow core can take fewer
GATHER_CYCLES = 48
CACHE_LINE = 64


def vector_width(kernel: Kernel, target: Target) -> int:
    """Lanes in a register, for the widest values in the kernel."""
    widest = max(node.dtype.itemsize for node in kernel.nodes if node.dtype is not dtypes.index)
    return target.vector_bytes // max(widest, 4)


def access_cycles(roots: Iterable[UOp], along: Sequence[UOp]) -> int:
    """Estimates the cycles for the loads and stores of `roots`, vectorised `along` some ranges."""
    total = 0
    for access in accesses_in(roots):
        stride = stride_of(access, along)
        near = stride is not None and abs(stride) <= 4
        cycles = (1 if stride in (0, 1) else 3 * abs(stride or 0)) if near else GATHER_CYCLES
        total += cycles * (2 if access.op is Ops.STORE else 1)
    return total


def cycles_per_element(roots: Sequence[UOp], axis: UOp, width: int) -> float:
    """Estimates the cycles per element if `axis` is vectorised, with arithmetic and idle lanes."""
    size, each = extent(axis), access_cycles(roots, [axis]) + 4 * len(roots) + 4
    return each * padding_factor(size, width) / width


def short_width(axis: UOp, width: int) -> int:
    """An axis that is shorter than a register is one vector of its own length, with no mask."""
    return min(size, width) if isinstance(size := extent(axis), int) else width


def is_heavy(roots: Sequence[UOp]) -> bool:
    nodes = toposort(
        roots, lambda node: node.op is not Ops.REDUCE and node.dtype is not dtypes.index
    )
    return len(nodes) > 16 or any(node.op in TRANSCENDENTAL for node in nodes)


def group_count(items: Size, work: Size, target: Target) -> Size:
    """How many groups share `items`. At symbolic sizes, each launch has its own number."""
    if (cores := target.cores) == 1:
        return 1
    first = smallest(cores, divide(work, _GRAIN_SIZE))
    rounds = smallest(_GROUPS_PER_CORE, divide(work, _EXTRA_GRAIN_SIZE * cores))
    return largest(1, smallest(items, largest(first, rounds * cores)))


def work_in(kernel: Kernel, ranges: Iterable[UOp]) -> Size:
    operations = sum(node.dtype is not dtypes.index and bool(node.src) for node in kernel.nodes)
    return tidy(volume(dict.fromkeys(ranges)) * operations)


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


class Microkernel:
    """The GEMM microkernel: a register tile of `rows` × `columns` vector accumulators.

    `add` is one rank-1 update: a broadcast scalar for each row times a vector for each column.
    """

    def __init__(self, b: Builder, dtype: DType, width: int, rows: int, columns: int) -> None:
        self.accumulators = [
            [b.register(dtype, 0, width) for _ in range(columns)] for _ in range(rows)
        ]

    def add(
        self,
        factor_at: Callable[[int], UOp],
        vector_at: Callable[[int], UOp],
        multiply_add: Callable[[UOp, UOp, UOp], UOp] = multiply_add,
    ) -> None:
        vectors = [vector_at(column) for column in range(len(self.accumulators[0]))]
        for row, accumulators in enumerate(self.accumulators):
            factor = factor_at(row)
            for accumulator, vector in zip(accumulators, vectors, strict=True):
                accumulator.set(multiply_add(factor, vector, accumulator.get()))

    def items(self) -> list[tuple[tuple[int, int], UOp]]:
        """The accumulators' values, by row and column."""
        rows = enumerate(self.accumulators)
        return [((row, at), each.get()) for row, line in rows for at, each in enumerate(line)]


def horizontal_sums(vectors: list[UOp]) -> UOp:
    """A vector whose lane i is the sum of `vectors[i]`. There are as many vectors as lanes."""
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

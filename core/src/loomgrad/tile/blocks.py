"""Chooses the sizes of the blocks that a kernel leaves open, by formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator

from loomgrad.plugin.target import Target
from loomgrad.tile.dots import unit_of
from loomgrad.tile.ir import Node
from loomgrad.tile.lowering import Sizes, program_count, round_up
from loomgrad.tile.planning import Plan
from loomgrad.tile.serial import register_tile
from loomgrad.uop.shapes import next_power_of_two

_THREADS = 256
_LEAST_FOR_DOTS = 16
_ELEMENTS_PER_THREAD = 16  # of a kernel without dots
_GRAIN_SIZE = 1 << 14  # elements in a tile, below which a further program does not pay on a CPU


def _volume(node: Node, sizes: Sizes) -> int:
    return math.prod(x if isinstance(x, int) else sizes[x] for x in node.shape)


def _largest(nodes: Iterable[Node], sizes: Sizes) -> int:
    return max((_volume(node, sizes) for node in nodes), default=1)


def _halving(
    plan: Plan,
    first: Callable[[Node], int],
    least: int,
    fits: Callable[[Sizes], bool],
    is_parallel: Callable[[Sizes], bool],
) -> Iterator[dict[Node, int]]:
    """Halves the largest block until the tiles fit and the programs are enough, and then further.

    Of equal blocks the outermost goes first, since the innermost is mostly the contiguous one.
    """
    sizes = {loop: loop.arg.size or first(loop) for loop in plan.loops}

    def halve(loops: Iterable[Node]) -> bool:
        chosen = [loop for loop in loops if loop.arg.size is None and sizes[loop] > least]
        if chosen:
            sizes[max(chosen, key=sizes.__getitem__)] //= 2
        return bool(chosen)

    while not fits(sizes) and halve(plan.loops):
        pass
    while not is_parallel(sizes) and halve(plan.grid):
        pass
    yield dict(sizes)
    while halve(plan.loops):
        yield dict(sizes)


def _clipped(most: int, loop: Node) -> int:
    return min(most, next_power_of_two(max(loop.arg.longest, 1)))


def workgroup_sizes(plan: Plan, target: Target) -> Iterator[Sizes]:
    """With dots, registers bound the tiles. A step along the depth reads 128 bytes of each row."""
    threads = min(_THREADS, target.max_threads)
    held = [node for node in plan.variables if node.kind not in ("stage", "carry")]
    step = 128 // max([2, *[dot.inputs[0].dtype.itemsize for dot in plan.dots]])

    def first(loop: Node) -> int:
        most = (128 if loop.arg.is_grid else step) if plan.dots else threads * _ELEMENTS_PER_THREAD
        return _clipped(most, loop)

    def fits(sizes: Sizes) -> bool:
        if not plan.dots:
            return _largest(plan.nodes, sizes) <= threads * _ELEMENTS_PER_THREAD
        return sum(_volume(x, sizes) for x in held) <= 2.25 * threads * target.vector_registers

    def is_parallel(sizes: Sizes) -> bool:
        is_small = _largest(plan.dots or plan.nodes, sizes) <= 4 * threads
        return is_small or program_count(plan, sizes) >= target.cores

    return _halving(plan, first, _LEAST_FOR_DOTS if plan.dots else 1, fits, is_parallel)


def thread_count(plan: Plan, sizes: Sizes, target: Target) -> int:
    share = 16 if plan.dots else 4
    count = max(next_power_of_two(_largest(plan.nodes, sizes)) // share, target.subgroup_size)
    for dot in plan.dots if plan.uses_whole_rows else ():
        if unit := unit_of(dot, target):  # each subgroup has whole rows, and none should idle
            rows = dot.shape[0] if isinstance(dot.shape[0], int) else sizes[dot.shape[0]]
            count = min(count, next_power_of_two(-(-rows // unit.m)) * target.subgroup_size)
    return min(count, _THREADS, 1 << target.max_threads.bit_length() - 1)


def serial_sizes(plan: Plan, target: Target) -> Iterator[Sizes]:
    """The cache bounds the tiles. Blocks are evened out, in whole register tiles."""
    height, width = register_tile(plan, target)
    rows = {dot.shape[0] for dot in plan.dots}
    held = [node for node in plan.variables if node.kind != "carry"]

    def fits(sizes: Sizes) -> bool:
        nbytes = sum(_volume(node, sizes) * max(node.dtype.itemsize, 4) for node in held)
        return nbytes <= target.cache_bytes * (2 if plan.dots else 0.25)

    def is_parallel(sizes: Sizes) -> bool:
        wanted = 4 * target.cores if target.cores > 1 else 1
        return _largest(plan.nodes, sizes) <= _GRAIN_SIZE or program_count(plan, sizes) >= wanted

    def evened(loop: Node, size: int) -> int:
        longest = max(loop.arg.longest, 1)
        even = -(-longest // -(-longest // size))
        return round_up(even, height if loop in rows else width) if size >= width else size

    def first(loop: Node) -> int:
        if not plan.dots:
            return _clipped(_GRAIN_SIZE, loop)
        if loop.arg.is_grid and any(user.kind in ("start", "stop") for user in plan.users[loop]):
            # It bounds another loop, as in a triangle, whose diagonal blocks are half wasted.
            return _clipped(min(max(next_power_of_two(loop.arg.longest // 12 + 1), 64), 256), loop)
        return _clipped(512 if loop.arg.is_grid else 256, loop)

    for sizes in _halving(plan, first, _LEAST_FOR_DOTS if plan.dots else 1, fits, is_parallel):
        yield {loop: loop.arg.size or evened(loop, size) for loop, size in sizes.items()}

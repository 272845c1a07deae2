"""Chooses the sizes of the blocks that a kernel leaves open, by formulas."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from loomgrad.dtype import accumulator_of
from loomgrad.plugin.target import Target
from loomgrad.tile.dots import chains, unit_of
from loomgrad.tile.ir import Node
from loomgrad.tile.local_tiles import tile_bytes
from loomgrad.tile.lowering import Sizes, program_count, round_up
from loomgrad.tile.planning import Plan
from loomgrad.tile.serial import register_tile
from loomgrad.uop.shapes import ceil_div, next_power_of_two

_THREADS, _SUBGROUPS = 256, 4
_LOCAL_BYTES = 112 << 10
_LEAST_FOR_DOTS = 16
_ELEMENTS_PER_THREAD = 16  # of a kernel without dots
_GRAIN_SIZE = 1 << 14  # elements in a tile, below which a further program does not pay on a CPU


def _extents(node: Node, sizes: Sizes) -> list[int]:
    return [x if isinstance(x, int) else sizes[x] for x in node.shape]


def _volume(node: Node, sizes: Sizes) -> int:
    return math.prod(_extents(node, sizes))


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


class Launch(NamedTuple):
    sizes: Sizes
    threads: int
    stages: int


def simt_threads(side: int, target: Target) -> int:
    """A square of threads, for a dot without tensor cores whose shorter side is `side`."""
    return min(1 << (min(_THREADS, target.max_threads).bit_length() - 1) // 2, side // 2) ** 2


def local_budget(target: Target) -> int:
    """The local memory that still leaves a large core room for a second workgroup."""
    return min(target.local_bytes, _LOCAL_BYTES)


def workgroup_launches(plan: Plan, target: Target) -> Iterator[Launch]:
    threads = min(_THREADS, 1 << target.max_threads.bit_length() - 1)
    if plan.dots:
        yield from _launches_for_dots(plan, target, threads)
        return
    most = threads * _ELEMENTS_PER_THREAD
    for sizes in _halving(
        plan,
        functools.partial(_clipped, most),
        1,
        lambda sizes: _largest(plan.nodes, sizes) <= most,
        functools.partial(_fills, plan, plan.nodes, target),
    ):
        wanted = next_power_of_two(_largest(plan.nodes, sizes)) // 4
        yield Launch(sizes, min(max(wanted, target.subgroup_size), threads), 1)


def _fills(plan: Plan, tiles: Iterable[Node], target: Target, sizes: Sizes) -> bool:
    return _largest(tiles, sizes) <= 4 * _THREADS or program_count(plan, sizes) >= target.cores


def _launches_for_dots(plan: Plan, target: Target, most: int) -> Iterator[Launch]:
    """Registers bound the results, and local memory the operands. Few large warp tiles are best."""
    unit = next(filter(None, (unit_of(dot, target) for dot in plan.dots)), None)
    fewest = min(_SUBGROUPS * target.subgroup_size, most) if unit else most
    registers = fewest * target.vector_registers * (3 if unit else 1)
    step_bytes = 128 if plan.uses_whole_rows or (unit and target.async_copies) else 64
    step = step_bytes // max(2 if unit else 4, *[dot.inputs[0].dtype.itemsize for dot in plan.dots])
    ahead = {x for loop in plan.loops if not loop.arg.is_grid for x in plan.loadable_ahead(loop)}

    computed = {x for x in plan.variables if x.kind != "stage" and x.axes[1:]}
    staged = [x for dot in plan.dots for x in dot.inputs[:2]]
    if unit and chains(unit):  # what is computed stays in registers
        staged = [x for x in staged if x.arg or computed.isdisjoint(plan.inlined(x.inputs[0]))]

    def nbytes(sizes: Sizes, stages: int) -> int:
        total = 0
        for stage in staged:
            rows, columns = _extents(stage, sizes)
            dtype = stage.dtype if unit else accumulator_of(stage.dtype)
            size = tile_bytes(dtype, (rows, columns), target if unit else None)
            total += size * (stages if stage in ahead else 1)
        return total

    def fits(sizes: Sizes) -> bool:
        results = sum(_volume(dot, sizes) for dot in plan.dots)
        return results <= registers and nbytes(sizes, least) <= local_budget(target)

    def first(loop: Node) -> int:
        return _clipped(128 if loop.arg.is_grid else step, loop)

    least = 1 if plan.uses_whole_rows and not (unit and target.async_copies) else 2
    is_parallel = functools.partial(_fills, plan, plan.dots, target)
    for sizes in _halving(plan, first, _LEAST_FOR_DOTS, fits, is_parallel):
        threads = max(next_power_of_two(_largest(plan.dots, sizes)) // 16, target.subgroup_size)
        if unit and plan.uses_whole_rows:  # no subgroup should idle
            rows = min(_extents(dot, sizes)[0] for dot in plan.dots)
            threads = min(threads, next_power_of_two(ceil_div(rows, unit.m)) * target.subgroup_size)
        is_deep = unit and target.async_copies and nbytes(sizes, 3) <= local_budget(target)
        for count in dict.fromkeys(min(threads, each) for each in (fewest, most)):
            yield Launch(sizes, count, 3 if is_deep else least)
        yield Launch(sizes, min(threads, most), 1)


def serial_sizes(plan: Plan, target: Target) -> Iterator[Sizes]:
    """The cache bounds the tiles. Blocks are evened out, in whole register tiles."""
    height, width = register_tile(plan, target)
    rows, columns = ({dot.shape[at] for dot in plan.dots} for at in (0, 1))
    held = [node for node in plan.variables if node.kind != "carry"]

    def padded(node: Node, sizes: Sizes) -> int:
        """At the most, since either axis may be the one that is contiguous."""
        whole = [round_up(round_up(x, width), height) for x in _extents(node, sizes) if x > 1]
        return math.prod(whole) + (width * max(whole) if whole[1:] else 0)

    def fits(sizes: Sizes) -> bool:
        used, taken = (
            sum(count(node, sizes) * max(node.dtype.itemsize, 4) for node in held)
            for count in (_volume, padded)
        )
        is_cached = used <= target.cache_bytes * (2 if plan.dots else 0.25)
        return is_cached and taken <= (target.local_bytes or math.inf)

    def is_parallel(sizes: Sizes) -> bool:
        wanted = 4 * target.cores if target.cores > 1 else 1
        return _largest(plan.nodes, sizes) <= _GRAIN_SIZE or program_count(plan, sizes) >= wanted

    def evened(loop: Node, size: int) -> int:
        longest = max(loop.arg.longest, 1)
        even = ceil_div(longest, ceil_div(longest, size))
        is_rounded = size >= width or loop in columns  # which takes a vector's room anyway
        return round_up(even, height if loop in rows else width) if is_rounded else size

    def first(loop: Node) -> int:
        if not plan.dots:
            return _clipped(_GRAIN_SIZE, loop)
        if loop.arg.is_grid and any(user.kind in ("start", "stop") for user in plan.users[loop]):
            # It bounds another loop, as in a triangle, whose diagonal blocks are half wasted.
            return _clipped(min(max(next_power_of_two(loop.arg.longest // 12 + 1), 64), 256), loop)
        return _clipped(512 if loop.arg.is_grid else 256, loop)

    for sizes in _halving(plan, first, _LEAST_FOR_DOTS if plan.dots else 1, fits, is_parallel):
        yield {loop: loop.arg.size or evened(loop, size) for loop, size in sizes.items()}

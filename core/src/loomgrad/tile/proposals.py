"""The ways to run a tile kernel, best first: a lowering, and a size for each block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress

from loomgrad.codegen.builder import Builder
from loomgrad.codegen.claims import NamedKernel
from loomgrad.ops.tiled import TileProgram
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.settings import NOOPT
from loomgrad.tile.blocks import serial_sizes, thread_count, workgroup_sizes
from loomgrad.tile.dots import WorkgroupWithDots
from loomgrad.tile.lowering import Lowering, Sizes, TooLargeError
from loomgrad.tile.planning import Plan
from loomgrad.tile.serial import Serial
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import upper

_PLAIN_BLOCK = 4


def tile_proposals(kernel: NamedKernel, target: Target, program: TileProgram) -> Iterator[Proposal]:
    needed = [at for at, each in enumerate(kernel.results) if each is not None]
    zeroed = [at for at in needed if at in program.zeroed]
    zeros = (_zeros(kernel, zeroed, target),) if zeroed else ()

    def proposal(
        name: str, kind: Callable[..., Lowering], plan: Plan, sizes: Sizes, option: int
    ) -> Proposal:
        count = 2 if target.finds_races and zeroed else 1
        runs = [kind(kernel, plan, sizes, target, option) for _ in range(count)]
        runs[0].only_stamps = len(runs) > 1
        return Proposal(name, (*zeros, *[each.draft() for each in runs]))

    plan, has_workgroups = Plan(program, needed, is_plain=False), target.max_threads > 1
    choices = (workgroup_sizes if has_workgroups else serial_sizes)(plan, target)
    for sizes in () if NOOPT.value else choices:
        with suppress(TooLargeError):
            if has_workgroups:
                threads = thread_count(plan, sizes, target)
                yield proposal("tiles in a workgroup", WorkgroupWithDots, plan, sizes, threads)
            else:
                yield proposal("tiles in vectors", Serial, plan, sizes, False)
    plan = Plan(program, needed, is_plain=True)
    sizes = {loop: loop.arg.size or _PLAIN_BLOCK for loop in plan.loops}
    yield proposal("tiles in plain loops", Serial, plan, sizes, True)


def _zeros(kernel: NamedKernel, results: list[int], target: Target) -> Draft:
    size = max(upper(array.size) for array in map(kernel.results.__getitem__, results) if array)
    threads = min(target.max_threads, 256, size)
    share = 1 if target.max_threads > 1 else min(size, 1 << 16)
    b = Builder("zeros", math.ceil(size / (threads * share)), threads)
    with b.loop(share) as step:
        for result in results:
            offset = (b.group * threads + b.thread) * share + step
            b.store_all(kernel.store(result, offset, UOp.const(offset.dtype, 0)))
    return b.finish()

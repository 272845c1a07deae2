"""The ways to run a tile kernel, best first: a lowering, and a size for each block."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from loomgrad.codegen.builder import Builder
from loomgrad.codegen.claims import NamedKernel
from loomgrad.ops.tiled import TileProgram
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.settings import NOOPT
from loomgrad.tile.arrays import Input
from loomgrad.tile.blocks import serial_sizes, workgroup_launches
from loomgrad.tile.dots import WorkgroupWithDots
from loomgrad.tile.lowering import Lowering, TooLargeError
from loomgrad.tile.planning import Plan
from loomgrad.tile.proofs import finish
from loomgrad.tile.serial import Serial
from loomgrad.tile.tracing import tracing
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import upper

_PLAIN_BLOCK = 4


def inputs_of(kernel: NamedKernel) -> list[Input]:
    """For a shared kernel of a named operation. There are none if a size is symbolic."""
    shapes: list[Any] = [each.shape for each in kernel.operands]
    if not all(type(size) is int for shape in shapes for size in shape):
        return []
    return [Input(at, shapes[at], each.dtype) for at, each in enumerate(kernel.operands)]


def traced_proposals(
    kernel: NamedKernel, target: Target, body: Callable[[], None]
) -> Iterator[Proposal]:
    """For such a kernel, which must store each element once and have no bad index."""
    with tracing() as trace:
        body()
    return tile_proposals(kernel, target, finish(trace, kernel.name, is_trusted=True).program)


def tile_proposals(kernel: NamedKernel, target: Target, program: TileProgram) -> Iterator[Proposal]:
    needed = [at for at, each in enumerate(kernel.results) if each is not None]
    zeroed = [at for at in needed if at in program.zeroed]
    zeros = (_zeros(kernel, zeroed, target),) if zeroed else ()

    def proposal(name: str, lowering: Callable[[], Lowering]) -> Proposal:
        runs = [lowering() for _ in range(2 if target.finds_races and zeroed else 1)]
        runs[0].only_stamps = len(runs) > 1
        return Proposal(name, (*zeros, *[each.draft() for each in runs]))

    for name, lowering in () if NOOPT.value else _lowerings(kernel, target, program, needed):
        with suppress(TooLargeError):
            yield proposal(name, lowering)
    plan = Plan(program, needed, "plain")
    sizes = {loop: loop.arg.size or _PLAIN_BLOCK for loop in plan.loops}
    yield proposal("tiles in plain loops", partial(Serial, kernel, plan, sizes, target, True))


def _lowerings(
    kernel: NamedKernel, target: Target, program: TileProgram, needed: list[int]
) -> Iterator[tuple[str, Callable[[], Lowering]]]:
    if target.has_workgroups:
        plan = Plan(program, needed, "workgroup")
        for sizes, threads, stages in workgroup_launches(plan, target):
            given = kernel, plan, sizes, target, threads, stages
            yield "tiles in a workgroup", partial(WorkgroupWithDots, *given)
    else:
        plan = Plan(program, needed, "vectors")
        for sizes in serial_sizes(plan, target):
            yield "tiles in vectors", partial(Serial, kernel, plan, sizes, target, False)


def _zeros(kernel: NamedKernel, results: list[int], target: Target) -> Draft:
    size = max(upper(array.size) for array in map(kernel.results.__getitem__, results) if array)
    threads = min(target.max_threads, 256, size)
    share = 1 if target.has_workgroups else min(size, 1 << 16)
    b = Builder("zeros", math.ceil(size / (threads * share)), threads)
    with b.loop(share) as step:
        for result in results:
            offset = (b.group * threads + b.thread) * share + step
            b.store_all(kernel.store(result, offset, UOp.const(offset.dtype, 0)))
    return b.finish()

"""Helpers for reduction templates: ordering their passes, and blocked summation."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from loomgrad.codegen.builder import Accumulator, Builder
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div, upper

A = TypeVar("A", bound=Accumulator)

SUM_BLOCK = 256  # the most terms that go into one accumulator, which bounds rounding error


def passes_of(reductions: Sequence[UOp]) -> list[list[UOp]]:
    """Groups reductions so that each needs only the results of earlier groups."""
    level: dict[UOp, int] = {}
    for reduction in reductions:
        needed = (level[node] for node in reduction.src[0].toposort() if node in level)
        level[reduction] = max(needed, default=-1) + 1
    count = max(level.values()) + 1
    return [[each for each in reductions if level[each] == number] for number in range(count)]


def accumulate(
    b: Builder,
    totals: Sequence[A],
    count: Size,
    body: Callable[[UOp, Sequence[A]], None],
    weight: int = 1,
) -> None:
    """Loops `count` times over `body(step, accumulators)`, which adds `weight` terms to each.

    Long float sums are added up in a tree of blocks, which bounds their rounding error.
    """
    length = max(2, SUM_BLOCK // weight)
    rounds = any(total.op is Ops.ADD and total.memory.dtype.is_float for total in totals)
    if upper(count) <= length or not rounds:
        with b.loop(count) as step:
            body(step, totals)
        return

    def block(number: UOp, outer: Sequence[A]) -> None:
        inner = [total.fresh() for total in outer]
        whole = isinstance(count, int) and count % length == 0
        steps = length if whole else (as_index(count) - number * length).minimum(length)
        if isinstance(count, UOp):  # loads are hoisted only from a loop that is known to run
            steps = as_index(steps).maximum(1)
        with b.loop(steps) as step:
            body(number * length + step, inner)
        for total, part in zip(outer, inner, strict=True):
            total.absorb(part)

    accumulate(b, totals, ceil_div(count, length), block)

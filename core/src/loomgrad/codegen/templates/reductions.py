"""Reductions for GPUs: a team of threads shares each row."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in
from loomgrad.codegen.templates.split import can_split, split_reduction
from loomgrad.codegen.templates.workgroups import (
    aligned_width,
    at_vector,
    combine_threads,
    power_of_two,
    scattered,
    usual_threads,
    vector_volume,
)
from loomgrad.plugin.target import Target
from loomgrad.records.kernels import Ranges, Reduction
from loomgrad.records.programs import Draft, Proposal
from loomgrad.uop.node import UOp
from loomgrad.uop.ranges import max_volume
from loomgrad.uop.shapes import ceil_div, upper

_IN_FLIGHT = 4  # vectors that a thread loads together; a row of no more stays in its registers
_GROUPS_FOR_A_CORE = 8


class _Teams(NamedTuple):
    """Lanes lie along the reduced ranges, or with `across` along the last of `rows`."""

    rows: Ranges
    across: bool
    width: int
    size: int
    threads: int

    @property
    def per_group(self) -> int:
        return self.threads // self.size

    @property
    def row_width(self) -> int:
        return self.width if self.across else 1

    @property
    def term_width(self) -> int:
        return 1 if self.across else self.width

    @property
    def groups(self) -> int:
        return -(-upper(vector_volume(self.rows, self.row_width)) // self.per_group)


def team_reduction(kernel: Reduction, target: Target) -> Proposal:
    teams = _choose_teams(kernel, target)
    rounds = max_volume(kernel.reduced) // (teams.size * teams.term_width * _IN_FLIGHT)
    parts = min(rounds // 2, _GROUPS_FOR_A_CORE * target.cores // teams.groups)
    if parts >= 4 and can_split(kernel):
        return Proposal(
            "split reduction",
            tuple(draft_for(half, target) for half in split_reduction(kernel, parts)),
        )
    return Proposal(
        "column reduction" if teams.across else "row reduction", (draft_for(kernel, target),)
    )


def _choose_teams(kernel: Reduction, target: Target) -> _Teams:
    terms, threads = [each.src[0] for each in kernel.reductions], usual_threads(target)
    axis = min(reversed(kernel.rows), key=lambda each: scattered(terms, each), default=None)
    if axis is not None and scattered(terms, axis) < scattered(terms, kernel.reduced[-1]):
        rows = (*(each for each in kernel.rows if each is not axis), axis)
        width = aligned_width(terms, axis, target)
        vectors = upper(vector_volume(rows, width))
        wanted = min(max_volume(kernel.reduced) / _IN_FLIGHT, 2 * threads * target.cores / vectors)
        side = min(power_of_two(vectors), 32, threads)  # neighbours, whose accesses coalesce
        return _Teams(rows, True, width, min(power_of_two(wanted), threads // side), threads)
    mirrored = kernel.columns == kernel.reduced
    width = aligned_width(
        [*terms, *kernel.stores] if mirrored else terms, kernel.reduced[-1], target
    )
    vectors = max(upper(vector_volume(kernel.reduced, width)), max_volume(kernel.columns) // width)
    fills_device = max_volume(kernel.rows) * vectors >= _IN_FLIGHT * threads * target.cores
    most = min(target.max_threads, 1024) if kernel.columns else threads
    size = power_of_two(
        vectors / _IN_FLIGHT if fills_device else min(vectors, max(threads, vectors / _IN_FLIGHT))
    )
    size = min(max(size, min(power_of_two(vectors), 8)), most)
    return _Teams(
        kernel.rows,
        False,
        width,
        size,
        max(size, min(threads, size * power_of_two(max_volume(kernel.rows)))),
    )


def draft_for(kernel: Reduction, target: Target) -> Draft:
    teams = _choose_teams(kernel, target)
    b = Builder(kernel_name(kernel), teams.groups, teams.threads)
    if teams.across:
        team, member = b.thread % teams.per_group, b.thread // teams.per_group
    else:
        team, member = b.thread // teams.size, b.thread % teams.size
    point = at_vector(Point(), teams.rows, b.group * teams.per_group + team, teams.row_width)
    for reductions in passes_of(kernel.reductions):
        for reduction, total in zip(
            reductions, _reduce(b, point, reductions, teams, member), strict=True
        ):
            value = total if teams.across else reduce_lanes(total, reduction.arg, teams.width)
            stride = teams.per_group if teams.across else 1
            point = point.knowing(
                reduction, combine_threads(b, value, reduction.arg, teams.size, stride, target)
            )
    by_row = [each for each in kernel.stores if each.ranges.isdisjoint(kernel.columns)]
    if by_column := [each for each in kernel.stores if each not in by_row]:
        width = teams.term_width
        if kernel.columns != kernel.reduced and not teams.across:
            width = aligned_width(by_column, kernel.columns[-1], target)
        rounds, each_round = _rounds(kernel.columns, width, teams)
        with b.loop(rounds) as step:
            for turn in range(each_round):
                number = (step * each_round + turn) * teams.size + member
                b.store_all(at_vector(point, kernel.columns, number, width).all(by_column))
    if by_row:
        with b.when(member.eq(0)):
            b.store_all(point.all(by_row))
    return b.finish()


def _rounds(ranges: Ranges, width: int, teams: _Teams) -> tuple[int | UOp, int]:
    """How often a thread loops over a row, and how many vectors it takes each time."""
    vectors = vector_volume(ranges, width)
    each_round = min(_IN_FLIGHT, -(-upper(vectors) // teams.size))
    single = upper(vectors) <= each_round * teams.size
    return 1 if single else ceil_div(vectors, each_round * teams.size), each_round


def _reduce(
    b: Builder, point: Point, reductions: list[UOp], teams: _Teams, member: UOp
) -> list[UOp]:
    """This thread's share of each reduction."""
    ranges = reductions[0].src[1:]
    rounds, each_round = _rounds(ranges, teams.term_width, teams)

    def take(step: UOp, totals: Sequence[Accumulator]) -> None:
        numbers = [(step * each_round + turn) * teams.size + member for turn in range(each_round)]
        places = [at_vector(point, ranges, number, teams.term_width) for number in numbers]
        for place in places:  # loads come first, so that they are in flight together
            for access in place.all(accesses_in(each.src[0] for each in reductions)):
                b.emit(access)
        for place in places:
            for total, term in zip(
                totals, place.all([each.src[0] for each in reductions]), strict=True
            ):
                total.take(term, place.guard(ranges))

    totals = [b.accumulator(each, teams.width) for each in reductions]
    accumulate(b, totals, rounds, take, weight=each_round)
    return [total.get() for total in totals]

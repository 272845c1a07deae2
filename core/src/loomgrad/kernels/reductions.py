"""Reductions for GPUs: a team of threads shares each row."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.kernels.coarsening import best_repeat, repeated, sliding
from loomgrad.kernels.pointwise import parallel_maps
from loomgrad.kernels.split_k import split_passes, stores_by_role
from loomgrad.kernels.variance import shifted_variance
from loomgrad.kernels.vector_loops import Walk
from loomgrad.kernels.workgroups import (
    LocalPool,
    aligned_width,
    at_vector,
    combine_threads,
    load_first,
    local_bytes,
    power_of_two,
    scattered,
    usual_threads,
    vector_volume,
)
from loomgrad.plugin.kernels import Map, Ranges, Reduction
from loomgrad.plugin.programs import Draft, Proposal, Source
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.ranges import extent, max_volume
from loomgrad.uop.shapes import ceil_div, upper

_IN_FLIGHT = 4  # vectors that a thread loads together; a row of no more stays in its registers
_GROUPS_FOR_A_CORE = 4
_MOST_THREADS = 1024
_MANY_TERMS = 1 << 14  # for each core; from here a thread gains by taking several rows
_UNCACHED_TERMS = 1 << 16  # and from here a second pass over them goes to memory
_WINDOW_SIDE = 16  # at most
_MOST_REDUCTIONS, _MOST_SUMS = 9, 64  # for a thread with several rows; each lane is a sum


class _Layout(NamedTuple):
    """Lanes lie along the reduced ranges, or with `across` along the last of `rows`."""

    rows: Ranges
    across: bool
    row_width: int
    terms: Walk

    @staticmethod
    def of(kernel: Reduction, target: Target) -> _Layout:
        terms = [each.src[0] for each in kernel.reductions]
        axis = min(reversed(kernel.rows), key=lambda each: scattered(terms, each), default=None)
        if axis is not None and scattered(terms, axis) < scattered(terms, kernel.reduced[-1]):
            rows = (*(each for each in kernel.rows if each is not axis), axis)
            return _Layout(rows, True, aligned_width(terms, axis, target), Walk(kernel.reduced))
        roots = [*terms, *kernel.stores] if kernel.columns == kernel.reduced else terms
        return _Layout(kernel.rows, False, 1, Walk.of(roots, kernel.reduced, target))

    @property
    def teams(self) -> int:
        return upper(vector_volume(self.rows, self.row_width))


class _Plan(NamedTuple):
    """A workgroup has `threads` in teams of `size`. Rows are cut in `parts`."""

    size: int
    threads: int
    in_flight: int = _IN_FLIGHT
    parts: int = 1
    takes_turns: bool = False

    def groups(self, layout: _Layout) -> int:
        return -(-layout.teams * self.size // self.threads)


def team_reductions(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    terms = max_volume(kernel.rows + kernel.reduced) // target.cores
    is_plain = not kernel.columns and len(passes_of(kernel.reductions)) == 1
    if is_plain and terms >= _MANY_TERMS:
        yield from _over_windows(kernel, target)
        if (folded := _folded(kernel, target)) is not kernel:
            yield from itertools.islice(_in_teams(folded, target), 3)
    pair = shifted_variance(kernel) if terms >= _UNCACHED_TERMS else None
    if pair and next(_plans(kernel, _Layout.of(kernel, target), target)).parts > 1:
        steps = (next(_in_teams(each, target)).functions for each in pair)
        yield Proposal("shifted variance", tuple(itertools.chain(*steps)))
    yield from _in_teams(kernel, target)


def _over_windows(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    """Short windows, as in depthwise convolution: a thread has several, which share their loads."""
    if not kernel.rows or max_volume(kernel.reduced) > _WINDOW_SIDE**2:
        return
    last, terms = kernel.rows[-1], [each.src[0] for each in kernel.reductions]
    is_square = len(kernel.reduced) > 1 and max_volume(kernel.reduced[-1:]) <= _WINDOW_SIDE
    are_close = all(
        stride_of(each, [last]) in range(_WINDOW_SIDE + 1) for each in accesses_in(terms)
    )
    if not sliding(kernel, last) and not (is_square and are_close):
        return
    width = aligned_width(terms, last, target)
    axis, turns, _ = best_repeat(kernel, last, width)
    inner = (sliding(kernel, axis) or kernel.reduced)[-1]
    reduced = (*(each for each in kernel.reduced if each is not inner), inner)
    plan = _Plan(1, usual_threads(target), min(max_volume([inner]), 8))
    for count in dict.fromkeys([turns, 1, 2 * turns]) if axis is not last else [1]:
        several = repeated(kernel, axis, count)
        layout = _Layout(several.rows, True, width, Walk(reduced))
        yield Proposal("window reduction", (_build(several, layout, plan, target),))


def _folded(kernel: Reduction, target: Target) -> Reduction:
    """With a thread taking all of each short range that would have a large operand read again."""
    layout = _Layout.of(kernel, target)
    terms = [each.src[0] for each in kernel.reductions]
    large = [each for each in accesses_in(terms) if max_volume(each.ranges) > target.cache_bytes]
    for axis in layout.rows[: -1 if layout.across else None]:
        turns = max_volume([axis])
        count = len(kernel.reductions) * turns
        fits = count <= min(_MOST_REDUCTIONS, _MOST_SUMS // (layout.row_width * layout.terms.width))
        if fits and extent(axis) == turns and any(axis not in each.ranges for each in large):
            kernel = repeated(kernel, axis, turns)
    return kernel


def _in_teams(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    layout = _Layout.of(kernel, target)
    for plan in dict.fromkeys(_plans(kernel, layout, target)):
        if plan.parts == 1:
            name = "column reduction" if layout.across else "row reduction"
            yield Proposal(name, (_build(kernel, layout, plan, target),))
        elif kernels := split_passes(kernel, plan.parts):
            functions: list[Draft | Source] = []
            for number, each in enumerate(kernels):
                if isinstance(each, Map):
                    functions += next(parallel_maps(each, target)).functions
                elif number % 2 or (own := _Layout.of(each, target)).across != layout.across:
                    functions.append(draft_for(each, target))
                else:
                    functions.append(_build(each, own, plan, target))
            yield Proposal("split reduction", tuple(functions))


def draft_for(kernel: Reduction, target: Target) -> Draft:
    """The reduction as one function."""
    layout = _Layout.of(kernel, target)
    return _build(kernel, layout, _whole_rows(kernel, layout, target), target)


def _plans(kernel: Reduction, layout: _Layout, target: Target) -> Iterator[_Plan]:
    """The formula's choice, and then its neighbours."""
    whole, vectors = _whole_rows(kernel, layout, target), upper(layout.terms.vectors)
    launches = 2 * len(passes_of(kernel.reductions)) + bool(kernel.columns)

    def split(plan: _Plan, per_core: int) -> _Plan:
        rounds = vectors // (plan.size * plan.in_flight)
        parts = min(rounds // 2, per_core * target.cores // plan.groups(layout))
        return plan._replace(parts=parts) if parts > 1 and rounds >= 4 * launches else whole

    usual = usual_threads(target)
    team = whole._replace(size=min(whole.size, usual), threads=min(whole.threads, usual))
    yield (best := split(team, _GROUPS_FOR_A_CORE))
    if best.parts > 1:
        yield from (split(team, 2 * _GROUPS_FOR_A_CORE), split(team, _GROUPS_FOR_A_CORE // 2))
        yield split(team._replace(in_flight=2 * _IN_FLIGHT), _GROUPS_FOR_A_CORE)
        if layout.across and team.size > 1:
            yield split(team._replace(size=team.size // 2), _GROUPS_FOR_A_CORE)
    yield whole
    if whole.size > 1:
        half = whole._replace(size=whole.size // 2, threads=max(whole.size // 2, team.threads))
        yield from (half._replace(in_flight=2 * _IN_FLIGHT), half)
    if whole.size < min(vectors, target.max_threads, usual if layout.across else _MOST_THREADS):
        yield whole._replace(size=2 * whole.size, threads=max(2 * whole.size, whole.threads))
    if vectors > whole.size * _IN_FLIGHT:
        yield from (team, whole._replace(in_flight=2 * _IN_FLIGHT))


def _whole_rows(kernel: Reduction, layout: _Layout, target: Target) -> _Plan:
    threads, teams = usual_threads(target), layout.teams
    vectors = upper(layout.terms.vectors)
    fills_device = teams * vectors >= _IN_FLIGHT * threads * target.cores
    if layout.across:
        # Neighbouring teams' accesses coalesce. A small reduction gains more from larger teams.
        side = min(power_of_two(teams), 32 if fills_device else max(2, 8 // layout.row_width))
        wanted = min(vectors / _IN_FLIGHT, 2 * threads * target.cores / teams)
        return _Plan(min(power_of_two(wanted), max(threads // side, 1)), threads)
    vectors = max(vectors, max_volume(kernel.columns) // layout.terms.width)
    # Over just a few waves of threads, the last wave's time counts, so each takes less.
    is_brief = teams * vectors * len(kernel.reductions) <= _MANY_TERMS * target.cores
    share = _IN_FLIGHT // 2 if is_brief and not kernel.columns else _IN_FLIGHT
    most = min(target.max_threads, _MOST_THREADS)
    if teams >= 2 * target.cores and (not kernel.columns or vectors > most * _IN_FLIGHT):
        # With smaller teams, a core has other rows to load while one is summed.
        most = max(most // 2, threads) if kernel.columns or is_brief else threads
    fewest = min(vectors, 8 if fills_device else threads)
    size = min(power_of_two(max(vectors / share, fewest)), most)
    return _Plan(size, max(size, min(threads, size * power_of_two(teams))))


def _build(kernel: Reduction, layout: _Layout, plan: _Plan, target: Target) -> Draft:
    """Short of LOCAL memory, reductions take turns in it, and then teams shrink. One needs none."""
    while local_bytes(draft := _draft(kernel, layout, plan, target)) > target.local_bytes:
        if plan.takes_turns:
            threads = plan.threads // 2 if plan.size > 2 else usual_threads(target)
            plan = plan._replace(size=plan.size // 2, threads=threads)
        plan = plan._replace(takes_turns=True)
    return draft


def _draft(kernel: Reduction, layout: _Layout, plan: _Plan, target: Target) -> Draft:
    b = Builder(kernel_name(kernel), plan.groups(layout), plan.threads)
    pool = LocalPool(b) if plan.takes_turns else None
    teams = plan.threads // plan.size
    if layout.across:
        team, member, stride = b.thread % teams, b.thread // teams, teams
    else:
        team, member, stride = b.thread // plan.size, b.thread % plan.size, 1
    point = at_vector(Point(), layout.rows, b.group * teams + team, layout.row_width)
    by_row, by_column = stores_by_role(kernel)
    passes = passes_of(kernel.reductions)
    for reductions in passes:
        wanted = member.eq(0) if reductions is passes[-1] and not by_column else TRUE
        shares = _reduce(b, point, reductions, layout, plan, member)
        for reduction, share in zip(reductions, shares, strict=True):
            value = reduce_lanes(share, reduction.arg, layout.terms.width)
            total = combine_threads(
                b, value, reduction.arg, plan.size, stride, target, wanted, pool
            )
            point = point.knowing(reduction, total)
    if by_column:
        walk = layout.terms._replace(ranges=kernel.columns)
        if kernel.columns != kernel.reduced and not layout.across:
            walk = Walk.of(by_column, kernel.columns, target)
        rounds, each_round = _rounds(walk, plan)
        with b.loop(rounds) as step:
            places = _places(point, walk, plan, member, step, each_round)
            load_first(b, places, [each.src[3] for each in by_column])
            for place in places:
                with _if_inside(b, place, walk, rounds):
                    b.store_all(place.all(by_column))
        for place in walk.ends(point, member, plan.size):
            b.store_all(place.all(by_column))
    if by_row:
        with b.when(member.eq(0)):
            b.store_all(point.all(by_row))
    return b.finish()


def _rounds(walk: Walk, plan: _Plan) -> tuple[Size, int]:
    """How often a thread loops over a row, and how many vectors it takes each time."""
    share = -(-upper(walk.vectors) // plan.size)
    if share <= plan.in_flight:
        return 1, share
    each_round = -(-share // -(-share // plan.in_flight))
    return ceil_div(walk.vectors, each_round * plan.size), each_round


def _places(
    point: Point, walk: Walk, plan: _Plan, member: UOp, step: UOp, each_round: int
) -> list[Point]:
    turns = range(each_round)
    return [walk.vector(point, (step * each_round + turn) * plan.size + member) for turn in turns]


def _if_inside(b: Builder, place: Point, walk: Walk, rounds: Size) -> AbstractContextManager[None]:
    """Skips the arithmetic past a long row's end. A short row's is kept for its later passes."""
    guard = place.guard(walk.ranges)
    return b.when(TRUE if rounds == 1 or walk.width == 1 or guard.shape else guard)


def _reduce(
    b: Builder, point: Point, reductions: list[UOp], layout: _Layout, plan: _Plan, member: UOp
) -> list[UOp]:
    """This thread's share of each reduction."""
    walk, terms = layout.terms, [each.src[0] for each in reductions]
    rounds, each_round = _rounds(walk, plan)

    def take(place: Point, totals: Sequence[Accumulator], gate: UOp = TRUE) -> None:
        for total, term in zip(totals, place.all(terms), strict=True):
            total.take(term, (place.guard(walk.ranges) & gate).simplify())

    def take_round(step: UOp, totals: Sequence[Accumulator]) -> None:
        places = _places(point, walk, plan, member, step, each_round)
        load_first(b, places, terms)
        for place in places:
            with _if_inside(b, place, walk, rounds):
                take(place, totals)

    totals = [b.accumulator(each, layout.row_width * walk.width) for each in reductions]
    accumulate(b, totals, rounds, take_round, weight=each_round)
    for place in walk.ends(point, member, plan.size):
        take(place, totals, lanes(walk.width).eq(0))
    return [total.get() for total in totals]

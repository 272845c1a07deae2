"""Row and column reductions for GPUs, by subgroup (warp) shuffles and then LOCAL memory.

A team is the threads that reduce one row: from one thread to a whole workgroup. A short row stays
in registers between passes (a persistent reduction). A few long rows are split among workgroups,
and a second kernel combines the partial results.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

from loomgrad.codegen.accumulate import accumulate, passes_of
from loomgrad.codegen.builder import Accumulator, Builder, kernel_name, lanes, reduce_lanes
from loomgrad.codegen.point import Point
from loomgrad.codegen.strides import accesses_in, stride_of
from loomgrad.kernels.coarsening import best_coarsening, coarsened, window_ranges
from loomgrad.kernels.pointwise import pointwise_proposals
from loomgrad.kernels.split_k import split_passes, stores_by_role
from loomgrad.kernels.variance import shifted_variance
from loomgrad.kernels.vector_loops import VectorLoop
from loomgrad.kernels.workgroups import (
    LocalPool,
    aligned_width,
    at_vector,
    default_threads,
    hoist_loads,
    local_bytes,
    reduce_threads,
    uncoalesced_cost,
    vector_volume,
)
from loomgrad.plugin.kernels import Map, Ranges, Reduction
from loomgrad.plugin.programs import Draft, Proposal, Source
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.ranges import extent, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two, size_hint, upper

_IN_FLIGHT = 4  # vectors that a thread loads together; a row of no more stays in its registers
_GROUPS_FOR_A_CORE = 4
_MOST_THREADS = 1024
_MANY_TERMS = 1 << 14  # for each core; from here a thread gains by taking several rows
_UNCACHED_TERMS = 1 << 16  # and from here a second pass over them goes to memory
_WINDOW_SIDE = 16  # at most
_MOST_REDUCTIONS, _MOST_ACCUMULATORS = 9, 64  # for a thread with several rows; each lane is a sum


class _LaneMapping(NamedTuple):
    """Lanes lie along the reduced ranges, or with `across_rows` along the last of `rows`."""

    rows: Ranges
    across_rows: bool
    row_width: int
    terms: VectorLoop

    @staticmethod
    def of(kernel: Reduction, target: Target) -> _LaneMapping:
        terms = [each.src[0] for each in kernel.reductions]
        axis = min(
            reversed(kernel.rows), key=lambda each: uncoalesced_cost(terms, each), default=None
        )
        if axis is not None and uncoalesced_cost(terms, axis) < uncoalesced_cost(
            terms, kernel.reduced[-1]
        ):
            rows = (*(each for each in kernel.rows if each is not axis), axis)
            return _LaneMapping(
                rows, True, aligned_width(terms, axis, target), VectorLoop(kernel.reduced)
            )
        roots = [*terms, *kernel.stores] if kernel.columns == kernel.reduced else terms
        return _LaneMapping(kernel.rows, False, 1, VectorLoop.of(roots, kernel.reduced, target))

    @property
    def teams(self) -> Size:
        return vector_volume(self.rows, self.row_width)


class _Plan(NamedTuple):
    """A workgroup has `threads` in teams of `size`. Each row is split into `parts`."""

    size: int
    threads: int
    in_flight: int = _IN_FLIGHT
    parts: int = 1
    reuses_local: bool = False

    def groups(self, mapping: _LaneMapping) -> Size:
        return ceil_div(mapping.teams * self.size, self.threads)


def reduction_proposals(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    terms = volume_hint(kernel.rows + kernel.reduced) // target.cores
    is_plain = not kernel.columns and len(passes_of(kernel.reductions)) == 1
    if is_plain and terms >= _MANY_TERMS:
        yield from _window_reductions(kernel, target)
        if (coarse := _coarsened_for_reuse(kernel, target)) is not kernel:
            yield from itertools.islice(_team_reductions(coarse, target), 3)
    pair = shifted_variance(kernel) if terms >= _UNCACHED_TERMS else None
    if pair and next(_plans(kernel, _LaneMapping.of(kernel, target), target)).parts > 1:
        steps = (next(_team_reductions(each, target)).functions for each in pair)
        yield Proposal("shifted variance", tuple(itertools.chain(*steps)))
    yield from _team_reductions(kernel, target)


def _window_reductions(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    """For short windows, as in depthwise convolution: a thread takes several, and shares loads."""
    if not kernel.rows or volume_hint(kernel.reduced) > _WINDOW_SIDE**2:
        return
    last, terms = kernel.rows[-1], [each.src[0] for each in kernel.reductions]
    is_square = len(kernel.reduced) > 1 and volume_hint(kernel.reduced[-1:]) <= _WINDOW_SIDE
    are_close = all(
        stride_of(each, [last]) in range(_WINDOW_SIDE + 1) for each in accesses_in(terms)
    )
    if not window_ranges(kernel, last) and not (is_square and are_close):
        return
    width = aligned_width(terms, last, target)
    axis, factor, _ = best_coarsening(kernel, last, width)
    inner = (window_ranges(kernel, axis) or kernel.reduced)[-1]
    reduced = (*(each for each in kernel.reduced if each is not inner), inner)
    plan = _Plan(1, default_threads(target), min(volume_hint([inner]), 8))
    for count in dict.fromkeys([factor, 1, 2 * factor]) if axis is not last else [1]:
        coarse = coarsened(kernel, axis, count)
        mapping = _LaneMapping(coarse.rows, True, width, VectorLoop(reduced))
        yield Proposal("window reduction", (_build(coarse, mapping, plan, target),))


def _coarsened_for_reuse(kernel: Reduction, target: Target) -> Reduction:
    """Coarsens each short range along which a large operand would be read again."""
    mapping = _LaneMapping.of(kernel, target)
    terms = [each.src[0] for each in kernel.reductions]
    large = [each for each in accesses_in(terms) if volume_hint(each.ranges) > target.cache_bytes]
    for axis in mapping.rows[: -1 if mapping.across_rows else None]:
        factor = volume_hint([axis])
        count = len(kernel.reductions) * factor
        fits = count <= min(
            _MOST_REDUCTIONS, _MOST_ACCUMULATORS // (mapping.row_width * mapping.terms.width)
        )
        if fits and extent(axis) == factor and any(axis not in each.ranges for each in large):
            kernel = coarsened(kernel, axis, factor)
    return kernel


def _team_reductions(kernel: Reduction, target: Target) -> Iterator[Proposal]:
    mapping = _LaneMapping.of(kernel, target)
    for plan in dict.fromkeys(_plans(kernel, mapping, target)):
        if plan.parts == 1:
            name = "column reduction" if mapping.across_rows else "row reduction"
            yield Proposal(name, (_build(kernel, mapping, plan, target),))
        elif kernels := split_passes(kernel, plan.parts):
            functions: list[Draft | Source] = []
            for number, each in enumerate(kernels):
                if isinstance(each, Map):
                    functions += next(pointwise_proposals(each, target)).functions
                elif (
                    number % 2
                    or (own := _LaneMapping.of(each, target)).across_rows != mapping.across_rows
                ):
                    functions.append(reduction_draft(each, target))
                else:
                    functions.append(_build(each, own, plan, target))
            yield Proposal("split reduction", tuple(functions))


def reduction_draft(kernel: Reduction, target: Target) -> Draft:
    """The reduction as one function."""
    mapping = _LaneMapping.of(kernel, target)
    return _build(kernel, mapping, _unsplit_plan(kernel, mapping, target), target)


def _plans(kernel: Reduction, mapping: _LaneMapping, target: Target) -> Iterator[_Plan]:
    """The heuristic's plan, and then its neighbours for the autotuner."""
    unsplit, vectors = _unsplit_plan(kernel, mapping, target), size_hint(mapping.terms.vectors)
    launches = 2 * len(passes_of(kernel.reductions)) + bool(kernel.columns)

    def split(plan: _Plan, per_core: int) -> _Plan:
        rounds = vectors // (plan.size * plan.in_flight)
        parts = min(rounds // 2, per_core * target.cores // size_hint(plan.groups(mapping)))
        return plan._replace(parts=parts) if parts > 1 and rounds >= 4 * launches else unsplit

    default = default_threads(target)
    team = unsplit._replace(size=min(unsplit.size, default), threads=min(unsplit.threads, default))
    yield (best := split(team, _GROUPS_FOR_A_CORE))
    if best.parts > 1:
        yield from (split(team, 2 * _GROUPS_FOR_A_CORE), split(team, _GROUPS_FOR_A_CORE // 2))
        yield split(team._replace(in_flight=2 * _IN_FLIGHT), _GROUPS_FOR_A_CORE)
        if mapping.across_rows and team.size > 1:
            yield split(team._replace(size=team.size // 2), _GROUPS_FOR_A_CORE)
    yield unsplit
    if unsplit.size > 1:
        half = unsplit._replace(
            size=unsplit.size // 2, threads=max(unsplit.size // 2, team.threads)
        )
        yield from (half._replace(in_flight=2 * _IN_FLIGHT), half)
    if unsplit.size < min(
        vectors, target.max_threads, default if mapping.across_rows else _MOST_THREADS
    ):
        yield unsplit._replace(
            size=2 * unsplit.size, threads=max(2 * unsplit.size, unsplit.threads)
        )
    if vectors > unsplit.size * _IN_FLIGHT:
        yield from (team, unsplit._replace(in_flight=2 * _IN_FLIGHT))


def _unsplit_plan(kernel: Reduction, mapping: _LaneMapping, target: Target) -> _Plan:
    threads, teams = default_threads(target), size_hint(mapping.teams)
    vectors = size_hint(mapping.terms.vectors)
    fills_device = teams * vectors >= _IN_FLIGHT * threads * target.cores
    loads = accesses_in([each.src[0] for each in kernel.reductions])
    if not loads and not kernel.columns and teams >= _GROUPS_FOR_A_CORE * threads * target.cores:
        return _Plan(1, threads)  # there is nothing to coalesce
    if mapping.across_rows:
        # Neighbouring teams' accesses coalesce. A small reduction gains more from larger teams.
        side = min(next_power_of_two(teams), 32 if fills_device else max(2, 8 // mapping.row_width))
        wanted = min(vectors / _IN_FLIGHT, 2 * threads * target.cores / teams)
        return _Plan(min(next_power_of_two(wanted), max(threads // side, 1)), threads)
    vectors = max(vectors, volume_hint(kernel.columns) // mapping.terms.width)
    # With only a few waves of threads, the last wave's time counts, so each thread takes less.
    is_brief = teams * vectors * len(kernel.reductions) <= _MANY_TERMS * target.cores
    share = _IN_FLIGHT // 2 if is_brief and not kernel.columns else _IN_FLIGHT
    most = min(target.max_threads, _MOST_THREADS)
    if teams >= 2 * target.cores and (not kernel.columns or vectors > most * _IN_FLIGHT):
        # With smaller teams, a core has other rows to load while one is summed.
        most = max(most // 2, threads) if kernel.columns or is_brief else threads
    fewest = min(vectors, 8 if fills_device else threads)
    size = min(next_power_of_two(max(vectors / share, fewest)), most)
    return _Plan(size, max(size, min(threads, size * next_power_of_two(teams))))


def _build(kernel: Reduction, mapping: _LaneMapping, plan: _Plan, target: Target) -> Draft:
    """Fits the plan into LOCAL memory: first by reusing arrays, and then by smaller teams."""
    while local_bytes(draft := _draft(kernel, mapping, plan, target)) > target.local_bytes:
        if plan.reuses_local:
            threads = plan.threads // 2 if plan.size > 2 else default_threads(target)
            plan = plan._replace(size=plan.size // 2, threads=threads)
        plan = plan._replace(reuses_local=True)
    return draft


def _draft(kernel: Reduction, mapping: _LaneMapping, plan: _Plan, target: Target) -> Draft:
    b = Builder(kernel_name(kernel), plan.groups(mapping), plan.threads)
    pool = LocalPool(b) if plan.reuses_local else None
    teams = plan.threads // plan.size
    if mapping.across_rows:
        team, member, stride = b.thread % teams, b.thread // teams, teams
    else:
        team, member, stride = b.thread // plan.size, b.thread % plan.size, 1
    point = at_vector(Point(), mapping.rows, b.group * teams + team, mapping.row_width)
    by_row, by_column = stores_by_role(kernel)
    passes = passes_of(kernel.reductions)
    for reductions in passes:
        wanted = member.eq(0) if reductions is passes[-1] and not by_column else TRUE
        partials = _reduce(b, point, reductions, mapping, plan, member)
        for reduction, partial in zip(reductions, partials, strict=True):
            value = reduce_lanes(partial, reduction.arg, mapping.terms.width)
            total = reduce_threads(b, value, reduction.arg, plan.size, stride, target, wanted, pool)
            point = point.knowing(reduction, total)
    if by_column:
        loop = mapping.terms._replace(ranges=kernel.columns)
        if kernel.columns != kernel.reduced and not mapping.across_rows:
            loop = VectorLoop.of(by_column, kernel.columns, target)
        rounds, each_round = _rounds(loop, plan)
        with b.loop(rounds) as step:
            places = _places(point, loop, plan, member, step, each_round)
            hoist_loads(b, places, [each.src[3] for each in by_column])
            for place in places:
                with _if_inside(b, place, loop, rounds):
                    b.store_all(place.all(by_column))
        for place in loop.peeled(point, member, plan.size):
            b.store_all(place.all(by_column))
    if by_row:
        with b.when(member.eq(0)):
            b.store_all(point.all(by_row))
    return b.finish()


def _rounds(loop: VectorLoop, plan: _Plan) -> tuple[Size, int]:
    """How often a thread loops over a row, and how many vectors it takes each time."""
    if (most := ceil_div(upper(loop.vectors), plan.size)) <= plan.in_flight:
        return 1, most
    share = ceil_div(size_hint(loop.vectors), plan.size)
    each_round = ceil_div(share, ceil_div(share, plan.in_flight))
    return ceil_div(loop.vectors, each_round * plan.size), each_round


def _places(
    point: Point, loop: VectorLoop, plan: _Plan, member: UOp, step: UOp, each_round: int
) -> list[Point]:
    numbers = (step * each_round + nth for nth in range(each_round))
    return [loop.vector(point, number * plan.size + member) for number in numbers]


def _if_inside(
    b: Builder, place: Point, loop: VectorLoop, rounds: Size
) -> AbstractContextManager[None]:
    """Skips the arithmetic past a long row's end. A short row's is kept for later passes."""
    guard = place.guard(loop.ranges)
    return b.when(TRUE if rounds == 1 or loop.width == 1 or guard.shape else guard)


def _reduce(
    b: Builder, point: Point, reductions: list[UOp], mapping: _LaneMapping, plan: _Plan, member: UOp
) -> list[UOp]:
    """This thread's partial result of each reduction."""
    loop, terms = mapping.terms, [each.src[0] for each in reductions]
    rounds, each_round = _rounds(loop, plan)

    def take(place: Point, totals: Sequence[Accumulator], gate: UOp = TRUE) -> None:
        for total, term in zip(totals, place.all(terms), strict=True):
            total.take(term, (place.guard(loop.ranges) & gate).simplify())

    def take_round(step: UOp, totals: Sequence[Accumulator]) -> None:
        places = _places(point, loop, plan, member, step, each_round)
        hoist_loads(b, places, terms)
        for place in places:
            with _if_inside(b, place, loop, rounds):
                take(place, totals)

    totals = [b.accumulator(each, mapping.row_width * loop.width) for each in reductions]
    accumulate(b, totals, rounds, take_round, weight=each_round)
    for place in loop.peeled(point, member, plan.size):
        take(place, totals, lanes(loop.width).eq(0))
    return [total.get() for total in totals]

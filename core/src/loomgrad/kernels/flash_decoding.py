"""Flash decoding: attention for one query or a few, which is bound by reading the KV cache.

Keys and values go straight to registers. Each team of threads takes its own keys, with its threads
along the head dimension, and keeps its own online softmax; the teams' results are combined at the
end. A long sequence is also split among workgroups (split-KV), and a second kernel combines those.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from loomgrad.codegen.builder import Builder, kernel_name, lanes, multiply_add, shuffle
from loomgrad.codegen.point import Point
from loomgrad.dtype import dtypes
from loomgrad.kernels.key_ranges import first_key_for_tile, keys_for_tile, split_keys
from loomgrad.kernels.online_softmax import online_softmax, weight_of
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.kernels.workgroups import (
    aligned_width,
    at_vector,
    default_threads,
    grid_position,
    reduce_threads,
)
from loomgrad.plugin.kernels import Attention, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import max_volume, volume, volume_hint
from loomgrad.uop.shapes import ceil_div, next_power_of_two

_F32 = dtypes.float32
_MOST_QUERIES = 8
_MOST_ACCUMULATORS = 32  # in a thread's registers
_IN_FLIGHT = 4  # keys, for each team
_MOST_UNSPLIT_STEPS = 8  # steps through the keys; with more, split-KV is worth its launch


class _Plan(NamedTuple):
    """A workgroup has `queries`, and teams of `team` threads whose vectors have `width` lanes."""

    width: int
    team: int
    threads: int
    queries: int
    parts: int = 1

    @property
    def block(self) -> int:
        return self.threads // self.team * _IN_FLIGHT

    def groups(self, kernel: Attention) -> int:
        """At typical sizes."""
        return volume_hint(kernel.batch) * ceil_div(volume_hint(kernel.queries), self.queries)

    def vectors(self, along: Ranges) -> int:
        """How many vectors of one row a thread has."""
        return ceil_div(max_volume(along), self.team * self.width)


def flash_decoding_proposals(kernel: Attention, target: Target) -> Iterator[Proposal]:
    for plan in dict.fromkeys(_plans(kernel, target)):
        if plan.parts == 1:
            yield Proposal("flash decoding", (_Decoder(kernel, plan, target).draft(),))
        else:
            partial, combining = split_keys(kernel, plan.parts, plan.block)
            drafts = _Decoder(partial, plan, target).draft(), reduction_draft(combining, target)
            yield Proposal("split-KV flash decoding", drafts)


def _plans(kernel: Attention, target: Target) -> Iterator[_Plan]:
    """None for many queries, or if a row is too long for a subgroup's registers."""
    product, queries = kernel.product, volume_hint(kernel.queries)
    if queries > _MOST_QUERIES or not kernel.width or kernel.kept is not TRUE:
        return
    width = min(
        aligned_width([product.key], product.depth, target),
        aligned_width([kernel.value], kernel.width[-1], target),
    )
    longest = max(max_volume([product.depth]), max_volume(kernel.width))
    team = min(next_power_of_two(longest / width), target.subgroup_size)
    per_thread = next_power_of_two(longest / team)
    if per_thread > 8:
        return
    threads, keys = default_threads(target), volume_hint([kernel.keys])
    exchanged = threads // target.subgroup_size * team * (per_thread + 2) * _F32.itemsize
    most = min(next_power_of_two(queries), _MOST_ACCUMULATORS // per_thread)
    while most * exchanged > target.local_bytes:
        most //= 2
    if not most:
        return
    together, alone = _Plan(width, team, threads, most), _Plan(width, team, threads, 1)
    steps = ceil_div(keys, together.block)

    def split(plan: _Plan, per_core: int) -> _Plan:
        parts = min(steps // 2, per_core * target.cores // plan.groups(kernel))
        return plan._replace(parts=max(parts, 1))

    if steps > _MOST_UNSPLIT_STEPS:
        yield split(together, 2)
    # Queries that share keys read them once, unless cores would stand idle.
    yield alone if alone.groups(kernel) <= target.cores else together
    yield from (together, alone, split(together, 2), split(together, 4), split(alone, 4))


class _Decoder:
    def __init__(self, kernel: Attention, plan: _Plan, target: Target) -> None:
        self.kernel, self.plan, self.target = kernel, plan, target
        matrices, tiles = volume(kernel.batch), ceil_div(volume(kernel.queries), plan.queries)
        self.b = b = Builder(kernel_name(kernel), matrices * tiles, plan.threads)
        matrix, tile = grid_position(b, matrices, tiles)
        self.point, self.first = Point().at(kernel.batch, matrix, TRUE), tile * plan.queries
        self.teams, self.team = b.threads // plan.team, b.thread // plan.team
        self.depth = (kernel.product.depth,)
        self.per_thread = next_power_of_two(plan.vectors(kernel.width))
        self.queries = b.private(_F32, plan.queries * plan.vectors(self.depth) * plan.width)
        self.row_max = b.register(_F32, -math.inf, plan.queries)
        self.row_sum = b.register(_F32, 0, plan.queries)
        self.output = b.register(_F32, 0, plan.queries * self.per_thread * plan.width)

    def draft(self) -> Draft:
        b, kernel, plan = self.b, self.kernel, self.plan
        with b.loop(plan.queries, unroll=True) as query:
            here = self.point.at(kernel.queries, self.first + query)
            row = self._row(here, kernel.product.query, self.depth)
            for number, vector in enumerate(row):
                b.write(self.queries, self._lanes(query * len(row) + number), vector.cast(_F32))
        start = first_key_for_tile(kernel, self.point, self.first, plan.queries)
        end = keys_for_tile(kernel, self.point, self.first, plan.queries)
        with b.loop(ceil_div((end - start).maximum(0), plan.block)) as step:
            first = start + step * plan.block + self.team
            keys = [first + nth * self.teams for nth in range(_IN_FLIGHT)]
            self._attend([self.point.at([kernel.keys], key) for key in keys])
        self._finish()
        # For one query, a compiler would save registers by having fewer loads in flight.
        return replace(b.finish(), resident=2 if plan.queries == 1 else 1)

    def _lanes(self, vector: UOp) -> UOp:
        return vector * self.plan.width + lanes(self.plan.width)

    def _places(self, point: Point, along: Ranges) -> list[Point]:
        """This thread's vectors of one row."""
        plan, member = self.plan, self.b.thread % self.plan.team
        numbers = (number * plan.team + member for number in range(plan.vectors(along)))
        return [at_vector(point, along, number, plan.width) for number in numbers]

    def _row(self, point: Point, operand: UOp, along: Ranges) -> list[UOp]:
        places, guarded = self._places(point, along), (self.kernel.keys, *along)
        return [self.b.emit(each.guard(guarded).where(each(operand), 0)) for each in places]

    def _attend(self, keys: list[Point]) -> None:
        b, kernel = self.b, self.kernel
        rows = [self._row(key, kernel.product.key, self.depth) for key in keys]
        values = [self._row(key, kernel.value, kernel.width) for key in keys]
        with b.loop(self.plan.queries, unroll=True) as query:
            scores = [self._score(query, *each) for each in zip(keys, rows, strict=True)]
            old = (b.read(each.memory, query) for each in (self.row_max, self.row_sum))
            step = online_softmax(scores, next(old), next(old), weight_of, lambda x, _: x)
            weights, rescale, row_max, row_sum = step
            b.write(self.row_max.memory, query, row_max)
            b.write(self.row_sum.memory, query, row_sum)
            for number, vectors in enumerate(zip(*values, strict=True)):
                place = self._lanes(query * self.per_thread + number)
                output = b.read(self.output.memory, place) * rescale
                for weight, vector in zip(weights, vectors, strict=True):
                    output = multiply_add(weight, vector.cast(_F32), output)
                b.write(self.output.memory, place, output)

    def _score(self, query: UOp, key: Point, row: list[UOp]) -> UOp:
        b, kernel, plan = self.b, self.kernel, self.plan
        partial = UOp.const(_F32, 0)
        for number, vector in enumerate(row):
            pair = b.read(self.queries, self._lanes(query * len(row) + number)), vector.cast(_F32)
            for lane in range(plan.width):
                left, right = (shuffle(x, x, [lane], plan.width) if x.shape else x for x in pair)
                partial = multiply_add(left, right, partial)
        product = reduce_threads(b, partial, Ops.ADD, plan.team, 1, self.target)
        here = key.at(kernel.queries, self.first + query).knowing(kernel.product.node, product)
        return key.guard([kernel.keys]).where(here(kernel.score), -math.inf)

    def _finish(self) -> None:
        b, kernel, plan = self.b, self.kernel, self.plan
        reduce_teams = functools.partial(
            reduce_threads, b, count=self.teams, stride=plan.team, target=self.target
        )
        team_max, is_first = self.row_max.get(), self.team.eq(0)
        self.row_max.set(row_max := reduce_teams(team_max, Ops.MAX))
        rescale = b.register(_F32, 0, plan.queries)
        rescale.set(weight_of(team_max, row_max))
        with b.loop(plan.queries * self.per_thread, unroll=True) as vector:
            factor, held = b.read(rescale.memory, vector // self.per_thread), self._lanes(vector)
            b.write(self.output.memory, held, b.read(self.output.memory, held) * factor)
        self.row_sum.set(reduce_teams(self.row_sum.get() * rescale.get(), Ops.ADD, wanted=is_first))
        self.output.set(reduce_teams(self.output.get(), Ops.ADD, wanted=is_first))
        with b.when(is_first), b.loop(plan.queries, unroll=True) as query:
            here = self.point.at(kernel.queries, self.first + query)
            row_sum = b.read(self.row_sum.memory, query)
            for number, place in enumerate(self._places(here, kernel.width)):
                output = b.read(self.output.memory, self._lanes(query * self.per_thread + number))
                finished = place.knowing(kernel.result, output * (1 / row_sum))
                b.store_all(finished.all(kernel.result_stores))
            if kernel.row_stores:
                here = here.knowing(kernel.row_max, b.read(self.row_max.memory, query))
                with b.when(b.thread.eq(0)):
                    b.store_all(here.knowing(kernel.row_sum, row_sum).all(kernel.row_stores))

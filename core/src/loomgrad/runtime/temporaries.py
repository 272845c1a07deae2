"""The memory that a run needs only while it runs."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.errors import OutOfMemoryError
from loomgrad.plugin.steps import Allocation
from loomgrad.runtime.buffer import AllocationRequest, Buffer, request_for
from loomgrad.runtime.device import Device
from loomgrad.schedule.memory import Block, plan_memory
from loomgrad.uop.args import Size
from loomgrad.uop.shapes import upper


class _Plan(NamedTuple):
    room: list[int]
    """The value of each symbolic size that it has room for."""
    blocks: list[tuple[Block, AllocationRequest]]
    places: list[int]


class Temporaries:
    """Plans are made for the largest symbolic sizes so far, and so are seldom made again.

    `uses` lists the temporaries that each step uses, by their positions in `needs`.
    """

    def __init__(
        self, needs: Sequence[Allocation], uses: Sequence[Sequence[int]], symbolic: Sequence[Size]
    ) -> None:
        self._needs, self._uses, self._symbolic = needs, uses, symbolic
        self._plan = None if symbolic else self._planned([])
        self._kept: list[Buffer] | None = None
        self._is_resident, self.allocations = False, 0

    def make_resident(self) -> None:
        """Has it keep its buffers from run to run."""
        self._is_resident, self._kept = True, None
        if self._plan is not None and not self._symbolic:
            self._allocated(self._plan)

    def free(self) -> None:
        self._kept = None

    def take(self, sizes: list[int]) -> list[Buffer]:
        """A buffer for each. `sizes` starts with the values of the symbolic ones."""
        plan = self._plan
        if plan is not None and (not sizes or all(map(operator.le, sizes, plan.room))):
            return self._kept or self._allocated(plan)
        self._plan = self._kept = None
        if plan is not None:
            grown = [
                old if size <= old else min(size + size // 4, upper(each))
                for size, old, each in zip(sizes, plan.room, self._symbolic, strict=False)
            ]
            try:
                return self._allocated(self._planned(grown))
            except OutOfMemoryError:
                pass
        return self._allocated(self._planned(sizes[: len(self._symbolic)]))

    def _planned(self, room: list[int]) -> _Plan:
        values = dict(zip(self._symbolic, room, strict=True))
        needs = [Block(device, values.get(size, size)) for device, size in self._needs]  # type: ignore[arg-type]
        blocks, places = plan_memory(needs, self._uses, lambda name: Device[name].target)
        requests = [(each, request_for(each.device, each.nbytes)) for each in blocks]
        return _Plan(room, requests, places)

    def _allocated(self, plan: _Plan) -> list[Buffer]:
        made: list[Buffer] = []
        for (_, nbytes, within), request in plan.blocks:
            made.append(
                request.take() if within is None else made[within[0]].part(within[1], nbytes)
            )
        buffers = [*map(made.__getitem__, plan.places)]
        self._plan, self._kept = plan, buffers if self._is_resident else None
        self.allocations += 1
        return buffers

"""Memory planning: temporaries whose lifetimes do not overlap share memory."""

from __future__ import annotations

import bisect
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable

from loomgrad.plugin.steps import Allocation, Schedule, Step
from loomgrad.plugin.target import Target
from loomgrad.settings import MAX_BUFFER_SIZE

_LARGE = 1 << 18  # temporaries from this size on share an arena, where the target allows
_FEWEST_IN_ARENA = 4
_ALIGNMENT = 1024


def plan_memory(schedule: Schedule, target_of: Callable[[str], Target]) -> Schedule:
    last_use = {slot: turn for turn, step in enumerate(schedule.steps) for slot in step.buffers}
    lasting = dict.fromkeys([*range(schedule.inputs), *schedule.outputs])
    buffers = [schedule.buffers[slot] for slot in lasting]
    placed = {slot: place for place, slot in enumerate(lasting)}
    needs = [schedule.buffers[slot] for slot in last_use if slot not in lasting]
    large = Counter(need.device for need in needs if need.nbytes >= _LARGE)
    arenas = {
        device: _Arena(device, buffers)
        for device, count in large.items()
        if count >= _FEWEST_IN_ARENA and _allows_arena(target_of(device))
    }
    spares: dict[str, _Spares] = defaultdict(lambda: _Spares(buffers))

    def source_of(need: Allocation) -> _Arena | _Spares:
        return (need.nbytes >= _LARGE and arenas.get(need.device)) or spares[need.device]

    steps: list[Step] = []
    for turn, step in enumerate(schedule.steps):
        for slot in step.buffers:
            if slot not in placed:
                placed[slot] = source_of(schedule.buffers[slot]).take(schedule.buffers[slot])
        steps.append(step._replace(buffers=tuple(placed[slot] for slot in step.buffers)))
        for slot in dict.fromkeys(step.buffers):
            if slot not in lasting and last_use[slot] == turn:
                source_of(schedule.buffers[slot]).give_back(placed[slot])
    outputs = tuple(placed[slot] for slot in schedule.outputs)
    return dataclasses.replace(
        schedule, buffers=tuple(buffers), outputs=outputs, steps=tuple(steps)
    )


def _allows_arena(target: Target) -> bool:
    """False under a limit on buffer size, which an arena could exceed though its parts fit."""
    return target.divisible_memory and not (target.max_buffer_bytes or MAX_BUFFER_SIZE.value)


class _Spares:
    """A free list of whole buffers, reused by temporaries of a similar size."""

    def __init__(self, buffers: list[Allocation]) -> None:
        self.buffers = buffers
        self.idle: list[tuple[int, int]] = []  # sorted (bytes, place)

    def take(self, need: Allocation) -> int:
        """An idle buffer within a factor of two in size, grown if need be, or else a new one."""
        larger = bisect.bisect_left(self.idle, (need.nbytes, -1))
        for candidate in (larger, larger - 1):
            if 0 <= candidate < len(self.idle):
                nbytes, place = self.idle[candidate]
                if need.nbytes / 2 <= nbytes <= need.nbytes * 2:
                    del self.idle[candidate]
                    self.buffers[place] = Allocation(need.device, max(nbytes, need.nbytes))
                    return place
        self.buffers.append(need)
        return len(self.buffers) - 1

    def give_back(self, place: int) -> None:
        bisect.insort(self.idle, (self.buffers[place].nbytes, place))


class _Arena:
    """A best-fit allocator in one buffer, which grows when no gap fits."""

    def __init__(self, device: str, buffers: list[Allocation]) -> None:
        self.buffers, self.place = buffers, len(buffers)
        buffers.append(Allocation(device, 0))
        self.gaps: dict[int, int] = {}  # the end of each, by its start
        self.starts: dict[int, int] = {}  # the start of each, by its end
        self.spans: dict[int, tuple[int, int]] = {}

    def take(self, need: Allocation) -> int:
        size, whole = need.nbytes + -need.nbytes % _ALIGNMENT, self.buffers[self.place].nbytes
        fitting = [(end - start, start) for start, end in self.gaps.items() if end - start >= size]
        start = min(fitting)[1] if fitting else self.starts.get(whole, whole)
        if start in self.gaps and (end := self._close(start)) > start + size:
            self._open(start + size, end)
        self.buffers[self.place] = Allocation(need.device, max(whole, start + size))
        self.spans[len(self.buffers)] = start, start + size
        self.buffers.append(need._replace(within=(self.place, start)))
        return len(self.buffers) - 1

    def give_back(self, place: int) -> None:
        start, end = self.spans.pop(place)
        if start in self.starts:
            self._close(start := self.starts[start])
        self._open(start, self._close(end) if end in self.gaps else end)

    def _open(self, start: int, end: int) -> None:
        self.gaps[start], self.starts[end] = end, start

    def _close(self, start: int) -> int:
        del self.starts[end := self.gaps.pop(start)]
        return end

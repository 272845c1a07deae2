"""Lets temporaries whose lives do not overlap share a buffer."""

from __future__ import annotations

import bisect
from collections import defaultdict

from loomgrad.records.steps import Allocation, Schedule, Step


def plan_memory(schedule: Schedule) -> Schedule:
    last_use = {slot: turn for turn, step in enumerate(schedule.steps) for slot in step.buffers}
    lasting = dict.fromkeys([*range(schedule.inputs), *schedule.outputs])
    buffers = [schedule.buffers[slot] for slot in lasting]
    placed = {slot: place for place, slot in enumerate(lasting)}
    idle: dict[str, list[tuple[int, int]]] = defaultdict(list)  # sorted (bytes, place), by device
    steps: list[Step] = []
    for turn, step in enumerate(schedule.steps):
        for slot in step.buffers:
            if slot not in placed:
                need = schedule.buffers[slot]
                placed[slot] = _take(idle[need.device], need, buffers)
        steps.append(step._replace(buffers=tuple(placed[slot] for slot in step.buffers)))
        for slot in dict.fromkeys(step.buffers):
            if slot not in lasting and last_use[slot] == turn:
                device, nbytes = buffers[placed[slot]]
                bisect.insort(idle[device], (nbytes, placed[slot]))
    outputs = tuple(placed[slot] for slot in schedule.outputs)
    return Schedule(tuple(buffers), schedule.inputs, outputs, tuple(steps))


def _take(idle: list[tuple[int, int]], need: Allocation, buffers: list[Allocation]) -> int:
    """The idle buffer nearest in size, within a factor of two, grown if need be; or a new one."""
    larger = bisect.bisect_left(idle, (need.nbytes, -1))
    for candidate in (larger, larger - 1):
        if 0 <= candidate < len(idle) and need.nbytes / 2 <= idle[candidate][0] <= need.nbytes * 2:
            nbytes, place = idle.pop(candidate)
            buffers[place] = Allocation(need.device, max(nbytes, need.nbytes))
            return place
    buffers.append(need)
    return len(buffers) - 1

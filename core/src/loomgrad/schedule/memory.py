"""Memory planning: temporaries whose lifetimes do not overlap share memory."""

from __future__ import annotations

import bisect
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loomgrad.plugin.target import Target
from loomgrad.settings import MAX_BUFFER_SIZE

_LARGE = 1 << 18  # temporaries from this size on share an arena, where the target allows
_FEWEST_IN_ARENA = 4
_ALIGNMENT = 1024


class Block(NamedTuple):
    """A buffer of its own, or the bytes at an offset `within` an earlier block."""

    device: str
    nbytes: int
    within: tuple[int, int] | None = None


def plan_memory(
    needs: Sequence[Block], uses: Sequence[Sequence[int]], target_of: Callable[[str], Target]
) -> tuple[list[Block], list[int]]:
    """The blocks, and the one that serves each need. `uses` lists each step's needs."""
    last_use = {need: turn for turn, used in enumerate(uses) for need in used}
    blocks: list[Block] = []
    large = Counter(need.device for need in needs if need.nbytes >= _LARGE)
    arenas = {
        device: _Arena(device, blocks)
        for device, count in large.items()
        if count >= _FEWEST_IN_ARENA and _allows_arena(target_of(device))
    }
    spares: dict[str, _Spares] = defaultdict(lambda: _Spares(blocks))

    def source_of(need: Block) -> _Arena | _Spares:
        return (need.nbytes >= _LARGE and arenas.get(need.device)) or spares[need.device]

    places: dict[int, int] = {}
    for turn, used in enumerate(uses):
        for at in used:
            if at not in places:
                places[at] = source_of(needs[at]).take(needs[at])
        for at in dict.fromkeys(used):
            if last_use[at] == turn:
                source_of(needs[at]).give_back(places[at])
    return blocks, [places[at] for at in range(len(needs))]


def _allows_arena(target: Target) -> bool:
    """False under a limit on buffer size, which an arena could exceed though its parts fit."""
    return target.divisible_memory and not (target.max_buffer_bytes or MAX_BUFFER_SIZE.value)


class _Spares:
    """A free list of whole buffers, reused by temporaries of a similar size."""

    def __init__(self, buffers: list[Block]) -> None:
        self.buffers = buffers
        self.idle: list[tuple[int, int]] = []  # sorted (bytes, place)

    def take(self, need: Block) -> int:
        """An idle buffer within a factor of two in size, grown if need be, or else a new one."""
        larger = bisect.bisect_left(self.idle, (need.nbytes, -1))
        for candidate in (larger, larger - 1):
            if 0 <= candidate < len(self.idle):
                nbytes, place = self.idle[candidate]
                if need.nbytes / 2 <= nbytes <= need.nbytes * 2:
                    del self.idle[candidate]
                    self.buffers[place] = Block(need.device, max(nbytes, need.nbytes))
                    return place
        self.buffers.append(need)
        return len(self.buffers) - 1

    def give_back(self, place: int) -> None:
        bisect.insort(self.idle, (self.buffers[place].nbytes, place))


class _Arena:
    """A best-fit allocator in one buffer, which grows when no gap fits."""

    def __init__(self, device: str, buffers: list[Block]) -> None:
        self.buffers, self.place = buffers, len(buffers)
        buffers.append(Block(device, 0))
        self.gaps: dict[int, int] = {}  # the end of each, by its start
        self.starts: dict[int, int] = {}  # the start of each, by its end
        self.spans: dict[int, tuple[int, int]] = {}

    def take(self, need: Block) -> int:
        size, whole = need.nbytes + -need.nbytes % _ALIGNMENT, self.buffers[self.place].nbytes
        fitting = [(end - start, start) for start, end in self.gaps.items() if end - start >= size]
        start = min(fitting)[1] if fitting else self.starts.get(whole, whole)
        if start in self.gaps and (end := self._close(start)) > start + size:
            self._open(start + size, end)
        self.buffers[self.place] = Block(need.device, max(whole, start + size))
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

"""First-fit allocation in the memory that the emulator shares with this process."""

from __future__ import annotations

import bisect
from typing import NamedTuple

from loomgrad.backend import Allocator
from loomgrad_dsp.simulator.emulator import MEMORY_BYTES, Emulator
from loomgrad_dsp.target import TARGET

_ALIGNMENT = TARGET.vector_bytes


class Block(NamedTuple):
    offset: int
    nbytes: int

    @property
    def end(self) -> int:
        return self.offset + self.nbytes


class EmulatedAllocator(Allocator):
    def __init__(self, emulator: Emulator) -> None:
        self.emulator = emulator
        # In order. An unaligned access reads the whole vectors that it touches, hence the margins.
        self._gaps = [Block(_ALIGNMENT, MEMORY_BYTES - 2 * _ALIGNMENT)]

    def allocate(self, nbytes: int) -> Block:
        nbytes = max(-(-nbytes // _ALIGNMENT), 1) * _ALIGNMENT
        for at, gap in enumerate(self._gaps):
            if gap.nbytes >= nbytes:
                rest = Block(gap.offset + nbytes, gap.nbytes - nbytes)
                self._gaps[at : at + 1] = [rest] if rest.nbytes else []
                return Block(gap.offset, nbytes)
        raise MemoryError(f"the DSP has 32-bit addresses, and {MEMORY_BYTES >> 30} GiB for tensors")

    def free(self, handle: Block) -> None:
        gaps, start, end = self._gaps, handle.offset, handle.end
        self.emulator.discard(start, end)
        first = last = bisect.bisect(gaps, handle)
        if first and gaps[first - 1].end == start:
            start = gaps[first := first - 1].offset
        if last < len(gaps) and gaps[last].offset == end:
            end, last = gaps[last].end, last + 1
        gaps[first:last] = [Block(start, end - start)]

    def part(self, handle: Block, offset: int, nbytes: int) -> Block:
        return Block(handle.offset + offset, nbytes)

    def copy_in(self, handle: Block, data: memoryview) -> None:
        self._view(handle)[: data.nbytes] = data.cast("B")

    def copy_out(self, data: memoryview, handle: Block) -> None:
        data.cast("B")[:] = self._view(handle)[: data.nbytes]

    def copy(self, target: Block, source: Block, nbytes: int) -> None:
        self.copy_in(target, self._view(source)[:nbytes])

    def address_of(self, block: Block) -> int:
        """As a kernel sees it."""
        return self.emulator.base + block.offset

    def _view(self, block: Block) -> memoryview:
        self.emulator.wait()
        return memoryview(self.emulator.memory)[block.offset : block.end]

"""A tile in local memory, laid out so that neither its lines nor its columns conflict in banks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loomgrad.dtype import DType
from loomgrad.plugin.target import Target
from loomgrad.tile.lowering import round_up
from loomgrad.uop.graph import UOp

CHUNK_BYTES = 16  # stay together and aligned


class LocalTile(NamedTuple):
    """Lines are padded by a chunk, or else swizzled: each has its chunks in another order."""

    memory: UOp
    lines: int
    pitch: int
    swizzled: int = 1
    """How many neighbouring chunks change places."""
    period: int = 1
    """How many lines fill the banks once, and so can have the same order."""

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.memory.dtype.itemsize

    def offset(self, buffer: UOp, line: UOp, within: UOp) -> UOp:
        start, count = (buffer * self.lines + line) * self.pitch, self.swizzled
        if count == 1:
            return start + within
        number, turn = within.floordiv(self.chunk), line.floordiv(self.period).floormod(count)
        moved = number.floordiv(count) * count + (number.floormod(count) ^ turn).floormod(count)
        return start + moved * self.chunk + within.floormod(self.chunk)


def _can_swizzle(line_bytes: int, bank_bytes: int) -> bool:
    return bool(bank_bytes) and not (line_bytes % bank_bytes and bank_bytes % line_bytes)


def tile_bytes(dtype: DType, sizes: tuple[int, int], swizzling: Target | None) -> int:
    """The most that one buffer takes, in either order. Only a target that is given swizzles it."""
    banks = swizzling.bank_bytes if swizzling else 0
    lengths = [round_up(each * dtype.itemsize, CHUNK_BYTES) for each in sizes]
    pitches = [each + CHUNK_BYTES * (not _can_swizzle(each, banks)) for each in lengths]
    return max(sizes[0] * pitches[1], sizes[1] * pitches[0])


def local_tile(
    allocate: Callable[[DType, int], UOp],
    dtype: DType,
    sizes: Sequence[int],
    buffers: int,
    bank_bytes: int,
) -> LocalTile:
    lines, nbytes = sizes[0], round_up(sizes[1] * dtype.itemsize, CHUNK_BYTES)
    can_swizzle = _can_swizzle(nbytes, bank_bytes)
    pitch = (nbytes if can_swizzle else nbytes + CHUNK_BYTES) // dtype.itemsize
    memory = allocate(dtype, buffers * lines * pitch)
    if not can_swizzle:
        return LocalTile(memory, lines, pitch)
    swizzled = min(nbytes, bank_bytes) // CHUNK_BYTES
    return LocalTile(memory, lines, pitch, swizzled, max(bank_bytes // nbytes, 1))

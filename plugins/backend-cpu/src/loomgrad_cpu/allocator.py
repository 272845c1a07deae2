"""Host memory."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad.backend import Allocator
from loomgrad_cpu.headroom import require_memory

_ALIGNMENT = 64
_DLPACK_CPU = 1


class Block(int):
    """An allocation: an address that a launch can pass as it is, and the array that owns it."""

    data: npt.NDArray[np.uint8]

    def __new__(cls, address: int, data: npt.NDArray[np.uint8]) -> Block:
        block = super().__new__(cls, address)
        block.data = data
        return block


class _Adopted(int):
    """Another library's memory. An array of it is made only for a copy.

    One that was kept would pin a small chunk of the C heap, beside the very memory that its owner
    frees and allocates again. The heap would then grow at every step.
    """

    nbytes: int

    @property
    def data(self) -> npt.NDArray[np.uint8]:
        return np.asarray((ctypes.c_uint8 * self.nbytes).from_address(self))


def aligned_block(nbytes: int, alignment: int = _ALIGNMENT) -> Block:
    padded = np.empty(nbytes + alignment, np.uint8)
    skip = -(start := padded.ctypes.data) % alignment
    return Block(start + skip, padded[skip : skip + nbytes])


class HostAllocator(Allocator):
    def allocate(self, nbytes: int) -> Block:
        try:
            block = aligned_block(nbytes)
        except ValueError as error:  # NumPy's error for a size past the address space
            raise MemoryError from error
        require_memory("for Python beside the tensors")
        return block

    def free(self, handle: Block) -> None:
        """Does nothing: the memory is freed with the last reference to its block."""

    def copy_in(self, handle: Block, data: memoryview) -> None:
        handle.data[: len(data)] = data

    def copy_out(self, data: memoryview, handle: Block) -> None:
        data[:] = handle.data.data[: len(data)]

    def copy(self, target: Block, source: Block, nbytes: int) -> None:
        target.data[:nbytes] = source.data[:nbytes]

    def copy_from_peer(self, target: Block, peer: Allocator, source: Block, nbytes: int) -> bool:
        self.copy(target, source, nbytes)
        return True

    def part(self, handle: Block, offset: int, nbytes: int) -> Block:
        return Block(handle + offset, handle.data[offset : offset + nbytes])

    def export(self, handle: Block) -> tuple[int, int, int]:
        return _DLPACK_CPU, 0, int(handle)

    def adopt(self, address: int, nbytes: int) -> Any:
        block = _Adopted(address)
        block.nbytes = nbytes
        return block

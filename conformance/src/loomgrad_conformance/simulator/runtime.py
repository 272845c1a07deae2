"""The simulated device's memory and launches, with the checks that hardware would make."""

from __future__ import annotations

import _ctypes
import ctypes
import functools
import os
import tempfile
import threading
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from loomgrad.backend import Allocator, DeviceError, Runtime, Scalar, Signature, Target
from loomgrad_conformance.simulator.compiler import compile_machine

_GUARD = 256  # bytes on each side of a buffer, and its alignment
_POISON = 0xFF  # a NaN in the usual floats
_running = threading.Lock()  # the machine's state is global


class Block(NamedTuple):
    """Memory, with a guard before and after it."""

    address: int
    data: npt.NDArray[np.uint8]

    @property
    def inside(self) -> npt.NDArray[np.uint8]:
        return self.data[_GUARD:-_GUARD]


class GuardedAllocator(Allocator):
    def allocate(self, nbytes: int) -> Block:
        if nbytes > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
            raise MemoryError
        room = np.full(nbytes + 3 * _GUARD, _POISON, np.uint8)
        skip = -room.ctypes.data % _GUARD
        return Block(room.ctypes.data + skip + _GUARD, room[skip : skip + nbytes + 2 * _GUARD])

    def free(self, handle: Block) -> None:
        """The memory goes with the last reference to its block."""

    def copy_in(self, handle: Block, data: memoryview) -> None:
        handle.inside[: len(data)] = data

    def copy_out(self, data: memoryview, handle: Block) -> None:
        data[:] = handle.inside.data[: len(data)]


def _load(binary: bytes, mode: int = ctypes.RTLD_LOCAL) -> ctypes.CDLL:
    with tempfile.NamedTemporaryFile(suffix=".so") as file:
        file.write(binary)
        file.flush()
        return ctypes.CDLL(file.name, mode)


@functools.cache
def _machine() -> ctypes.CDLL:
    machine = _load(compile_machine(), ctypes.RTLD_GLOBAL)
    machine.simulator_launch.restype = ctypes.c_char_p
    return machine


class Function:
    def __init__(self, binary: bytes, signature: Signature) -> None:
        self.signature, self.machine = signature, _machine()
        self.library = library = _load(binary)
        self.entry = library.simulator_entry
        weakref.finalize(self, _ctypes.dlclose, library._handle)


def scalars_from(words: bytes, signature: Signature) -> list[Scalar]:
    """The scalars that a backend's own runtime laid out, each at the start of a 64-bit word."""
    return [
        np.frombuffer(words, variable.dtype.numpy, 1, 8 * number)[0].item()
        for number, variable in enumerate(signature.variables)
    ]


class Launch(NamedTuple):
    """What the machine runs. `more_arguments` follow the words of the buffers and scalars."""

    groups: int
    threads: int
    local_bytes: int
    more_arguments: bytes = b""


class SimulatedRuntime(Runtime):
    def __init__(self, target: Target) -> None:
        self.target = target

    def load(self, binary: bytes, signature: Signature) -> Function:
        target = self.target
        if signature.threads > target.max_threads or signature.local_bytes > target.local_bytes:
            raise DeviceError(
                f"{signature.name} asks for {signature.threads} threads and {signature.local_bytes}"
                f" local bytes, but the limits are {target.max_threads} and {target.local_bytes}"
            )
        if signature.groups > target.max_groups or len(signature.buffers) > target.max_buffers:
            raise DeviceError(
                f"{signature.name} asks for {signature.groups} groups and {len(signature.buffers)}"
                f" buffers, but the limits are {target.max_groups} and {target.max_buffers}"
            )
        return Function(binary, signature)

    def prepare(
        self, function: Function, buffers: Sequence[Block], scalars: Sequence[Scalar]
    ) -> Launch:
        """Called just before each launch. A backend with a `Signature.extra` overrides it."""
        signature = function.signature
        return Launch(signature.groups_for(scalars), signature.threads, signature.local_bytes)

    def launch(
        self, function: Function, buffers: Sequence[Block], scalars: Sequence[Scalar]
    ) -> None:
        signature = function.signature
        words = [np.uint64(block.address).tobytes() for block in buffers]
        for variable, value in zip(signature.variables, scalars, strict=True):
            words.append(np.array(value, variable.dtype.numpy).tobytes().ljust(8, b"\0"))
        # The bytes just past what each written buffer is said to hold, and those just before it.
        edges = [
            edge
            for memory, block in zip(signature.buffers, buffers, strict=True)
            if memory in signature.written
            for end in [min(memory.arg.size * memory.dtype.itemsize, len(block.inside)) + _GUARD]
            for edge in (block.data[:_GUARD], block.data[end : end + _GUARD])
        ]
        before = [edge.tobytes() for edge in edges]
        with _running:
            given = self.prepare(function, buffers, scalars)
            sizes = given.groups, given.threads, self.target.subgroup_size, given.local_bytes
            arguments = b"".join([*words, given.more_arguments])
            fault = function.machine.simulator_launch(function.entry, arguments, *sizes)
        if not fault and before != [edge.tobytes() for edge in edges]:
            fault = b"a store is outside its buffer"
        if fault:
            raise DeviceError(f"{signature.name} failed on the simulator: {fault.decode()}")

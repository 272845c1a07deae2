"""The PYTHON device: an interpreter of programs, which refuses whatever a GPU leaves undefined."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from loomgrad.backend import (
    TRANSCENDENTAL,
    Allocator,
    Compiler,
    DeviceInfo,
    MatrixUnit,
    Renderer,
    Runtime,
    Scalar,
    Signature,
    Target,
    dtypes,
    hookimpl,
)
from loomgrad_conformance.python_device.listing import Instruction, ListingRenderer, parse
from loomgrad_conformance.python_device.machine import Machine

API_VERSION = 2

_SUBGROUP = 32
_JUNK = 0xCD  # new memory holds this, so that a read of what was never written shows


def _dealt(rows: int, columns: int) -> tuple[tuple[tuple[int, int], ...], ...]:
    """Each element goes to the next thread, row by row."""
    elements = list(itertools.product(range(rows), range(columns)))
    return tuple(tuple(elements[thread::_SUBGROUP]) for thread in range(_SUBGROUP))


def _in_blocks(*corners: tuple[int, int], order: int = 1) -> Any:
    """Each thread has two neighbours in each 8×8 block, as on NVIDIA's GPUs."""
    pairs = [[divmod(2 * thread + at, 8)[::order] for at in (0, 1)] for thread in range(_SUBGROUP)]
    return tuple(tuple((x + i, y + j) for x, y in corners for i, j in each) for each in pairs)


# Only the second can use LOAD_MATRICES, and keep attention's weights in its registers.
_LAYOUTS = {
    dtypes.bfloat16: (_dealt(16, 16), _dealt(16, 8), _dealt(16, 8)),
    dtypes.float16: (
        _in_blocks((0, 0), (8, 0), (0, 8), (8, 8)),
        _in_blocks((0, 0), (8, 0), order=-1),
        _in_blocks((0, 0), (8, 0)),
    ),
}
TARGET = Target(
    "python",
    native_dtypes=frozenset(dtypes.all),
    native_functions=TRANSCENDENTAL,
    vector_bytes=16,
    vector_registers=64,
    max_threads=256,
    subgroup_size=_SUBGROUP,
    local_bytes=48 << 10,
    cores=16,
    attention_width=128,
    attention_dropout=True,
    attention_queries=1,
    finds_races=True,
    matrix_units=tuple(
        MatrixUnit(f"m16n8k16.{dtype.name}", 16, 8, 16, dtype, dtypes.float32, *layouts)
        for dtype, layouts in _LAYOUTS.items()
    ),
    async_copies=True,
    loads_matrices=True,
    bank_bytes=128,
)


class ListingCompiler(Compiler):
    """The listing is its own binary."""

    toolchain = "python"

    def compile(self, text: str) -> bytes:
        return text.encode()


class ArrayAllocator(Allocator):
    def allocate(self, nbytes: int) -> Any:
        return np.full(nbytes, _JUNK, np.uint8)

    def free(self, handle: Any) -> None:
        pass

    def copy_in(self, handle: Any, data: memoryview) -> None:
        handle[: len(data)] = data

    def copy_out(self, data: memoryview, handle: Any) -> None:
        data[:] = handle[: len(data)].data


class InterpretingRuntime(Runtime):
    def load(self, binary: bytes, signature: Signature) -> tuple[Signature, list[Instruction]]:
        return signature, parse(binary.decode())

    def launch(self, function: Any, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        signature, instructions = function
        Machine(TARGET, signature, instructions, buffers, scalars).run()


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    return [DeviceInfo("an interpreter that checks bounds and barriers", partitions=64)]


@hookimpl
def loomgrad_target() -> Target:
    return TARGET


@hookimpl
def loomgrad_renderer() -> Renderer:
    return ListingRenderer()


@hookimpl
def loomgrad_compiler() -> Compiler:
    return ListingCompiler()


@hookimpl
def loomgrad_allocator() -> Allocator:
    return ArrayAllocator()


@hookimpl
def loomgrad_runtime() -> Runtime:
    return InterpretingRuntime()

"""A device that schedules, renders and counts, but holds no memory and computes nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad.backend import (
    TRANSCENDENTAL,
    Allocator,
    CFamilyRenderer,
    Compiler,
    DeviceInfo,
    Renderer,
    Runtime,
    Scalar,
    Signature,
    Target,
    dtypes,
    hookimpl,
)

API_VERSION = 2

_TARGET = Target(
    "null",
    native_dtypes=frozenset(dtypes.all),
    native_functions=TRANSCENDENTAL,
    max_buffers=256,
    divisible_memory=True,
    computes=False,
)


class NullRenderer(CFamilyRenderer):
    type_names = {dtype: dtype.name for dtype in dtypes.all}  # noqa: RUF012


class NullCompiler(Compiler):
    toolchain = "null"

    def compile(self, text: str) -> bytes:
        return text.encode()


class NullAllocator(Allocator):
    """Reads give zeros."""

    def allocate(self, nbytes: int) -> None:
        pass

    def free(self, handle: Any) -> None:
        pass

    def copy_in(self, handle: Any, data: memoryview) -> None:
        pass

    def copy_out(self, data: memoryview, handle: Any) -> None:
        data[:] = bytes(len(data))

    def copy(self, target: Any, source: Any, nbytes: int) -> None:
        pass

    def copy_from_peer(self, target: Any, peer: Allocator, source: Any, nbytes: int) -> bool:
        return True

    def part(self, handle: Any, offset: int, nbytes: int) -> None:
        pass


class NullRuntime(Runtime):
    def load(self, binary: bytes, signature: Signature) -> None:
        pass

    def launch(self, function: Any, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        pass


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    return [DeviceInfo("no hardware: counts kernels, FLOPs and bytes", partitions=1024)]


@hookimpl
def loomgrad_target() -> Target:
    return _TARGET


@hookimpl
def loomgrad_renderer() -> Renderer:
    return NullRenderer()


@hookimpl
def loomgrad_compiler() -> Compiler:
    return NullCompiler()


@hookimpl
def loomgrad_allocator() -> Allocator:
    return NullAllocator()


@hookimpl
def loomgrad_runtime() -> Runtime:
    return NullRuntime()

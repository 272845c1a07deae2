"""Loads functions and launches them, one at a time or as a HIP graph."""

# mypy: allow-untyped-calls

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import contextmanager
from typing import Any, NamedTuple

from rocm.bindings import hip

from loomgrad.backend import (
    Call,
    DeviceError,
    Graph,
    Runtime,
    Scalar,
    Signature,
    TrackedGraph,
    entry_name,
    scalar_packer,
)
from loomgrad_amd.driver import Context, check

_MOST_THREADS = 2**32 - 1  # of a launch


class _Arguments(NamedTuple):
    groups: int
    words: bytes


def _check_threads(signature: Signature, groups: int) -> None:
    if (threads := groups * signature.threads) > _MOST_THREADS:
        raise DeviceError(
            f"{signature.name} needs {threads:,} threads, but HIP allows {_MOST_THREADS:,}"
        )


class Function:
    """`_parameters` is where HIP finds a pointer to each argument, all of which it copies."""

    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        if signature.active is None:
            _check_threads(signature, signature.groups)
        self.signature, self._stream = signature, context.stream
        self._binary = binary  # HIP may read it after loading
        with context.current():
            module = check(hip.hipModuleLoadData(binary))
            context.release_with(self, hip.hipModuleUnload, module)
            self._handle = check(hip.hipModuleGetFunction(module, entry_name(signature.name)))
        self._pack_buffers = struct.Struct(f"<{len(signature.buffers)}Q").pack
        self._pack_scalars = scalar_packer(signature)
        count = len(signature.buffers) + len(signature.variables)
        self._words = ctypes.create_string_buffer(8 * count)
        first = ctypes.addressof(self._words)
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self._parameters = ctypes.addressof(self._pointers)

    def pack(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> _Arguments:
        _check_threads(self.signature, groups := self.signature.groups_for(scalars))
        return _Arguments(groups, self._pack_buffers(*buffers) + self._pack_scalars(scalars))

    def launch(self, arguments: _Arguments) -> None:
        signature, (groups, self._words.raw) = self.signature, arguments
        sizes = groups, 1, 1, signature.threads, 1, 1, signature.local_bytes
        check(hip.hipModuleLaunchKernel(self._handle, *sizes, self._stream, self._parameters, None))

    def node(self, arguments: _Arguments) -> Any:
        """That launch as a graph's node, which is good until the function is next used."""
        signature, (groups, self._words.raw) = self.signature, arguments
        node = hip.hipKernelNodeParams()
        node.func, node.kernelParams = self._handle, self._parameters
        node.sharedMemBytes = signature.local_bytes
        for size, x in ((node.gridDim, groups), (node.blockDim, signature.threads)):
            size.x, size.y, size.z = x, 1, 1
        return node


class _Segment:
    """Launches with fixed arguments, as one HIP graph."""

    def __init__(self, context: Context, launches: Iterable[tuple[Function, _Arguments]]) -> None:
        self._stream, graph = context.stream, check(hip.hipGraphCreate(0))
        context.release_with(self, hip.hipGraphDestroy, graph)
        previous, count = None, 0
        for function, given in launches:
            node = check(hip.hipGraphAddKernelNode(graph, previous, count, function.node(given)))
            previous, count = node.createRef(), 1
        self._executable = check(hip.hipGraphInstantiateWithFlags(graph, 0))
        context.release_with(self, hip.hipGraphExecDestroy, self._executable)

    def launch(self) -> None:
        check(hip.hipGraphLaunch(self._executable, self._stream))


class HIPGraph(TrackedGraph):
    """Calls whose arguments have ever changed are launched singly, and those between as graphs.

    A node is never patched, since HIP takes device memory for each patch and does not reuse it.
    """

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        self._context = context
        self._given: dict[int, _Arguments] = {}
        self._changing: set[int] = set()
        self._parts: list[_Segment | int] = []

    def launch(self, stale: Set[int]) -> None:
        for number in stale:
            given = self.calls[number].function.pack(*self.arguments(number))
            if given != self._given.get(number, given) and number not in self._changing:
                self._parts = []
                self._changing.add(number)
            self._given[number] = given
        with self._context.current():
            self._parts = self._parts or list(self._divide())
            for part in self._parts:
                if isinstance(part, _Segment):
                    part.launch()
                else:
                    self.calls[part].function.launch(self._given[part])

    def _divide(self) -> Iterator[_Segment | int]:
        for changing, run in itertools.groupby(range(len(self.calls)), self._changing.__contains__):
            numbers = list(run)
            if changing or len(numbers) == 1:
                yield from numbers
            else:
                launches = ((self.calls[n].function, self._given[n]) for n in numbers)
                yield _Segment(self._context, launches)


class HIPRuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        with self.context.current():
            function.launch(function.pack(buffers, scalars))

    def synchronize(self) -> None:
        self.context.synchronize()

    def time(self, work: Callable[[], object]) -> float:
        with self.context.current():
            start, end = (check(hip.hipEventCreate()) for _ in range(2))
            try:
                check(hip.hipEventRecord(start, self.context.stream))
                work()
                check(hip.hipEventRecord(end, self.context.stream))
                check(hip.hipEventSynchronize(end))
                return float(check(hip.hipEventElapsedTime(start, end))) / 1000
            finally:
                hip.hipEventDestroy(start)
                hip.hipEventDestroy(end)

    @contextmanager
    def on_stream(self, stream: int) -> Iterator[None]:
        """`stream` is a raw hipStream_t of this GPU, or 0 for its default stream."""
        context = self.context
        context.wait_stream(context.stream, context, stream)
        try:
            yield
        finally:
            context.wait_stream(stream, context, context.stream)

    def graph(self, calls: Sequence[Call]) -> Graph:
        return HIPGraph(self.context, calls)

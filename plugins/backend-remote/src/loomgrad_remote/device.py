"""Memory and launches. This side numbers the handles, so only reading and waiting need a reply."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loomgrad.backend import Allocator, Call, DeviceError, Graph, Runtime, Scalar, Signature, Source
from loomgrad.extend import OutOfMemoryError, release_cached_memory, to_wire
from loomgrad_remote.link import Handle, Link, OwningHandle
from loomgrad_remote.protocol import NO_REPLY, frame


class _Proxy:
    def __init__(self, link: Link, index: int) -> None:
        self._link, self._index = link, index

    def _create(self, command: str, *arguments: object) -> Handle:
        handle = OwningHandle(self._link)
        self._link.tell(command, handle.number, *arguments)
        return handle

    def _wait_for(self, command: str, *arguments: object) -> tuple[Any, bytes]:
        try:
            return self._link.ask(command, *arguments)
        except OutOfMemoryError:
            release_cached_memory(f"REMOTE:{self._index}")  # `allocate` was too early to ask for it
            raise


class RemoteAllocator(_Proxy, Allocator):
    def allocate(self, nbytes: int) -> Handle:
        # It must not own the memory: one collected in a cycle with its buffer returns to the cache.
        handle = Handle(self._link)
        self._link.tell("allocate", handle.number, self._index, nbytes)
        return handle

    def free(self, handle: Handle) -> None:
        handle.drop()

    def reuse(self, handle: Handle) -> None:
        self._link.post(frame((NO_REPLY, "reuse", handle.number)))

    def part(self, handle: Handle, offset: int, nbytes: int) -> Handle:
        return self._create("part", handle.number, offset, nbytes)

    def copy_in(self, handle: Handle, data: memoryview) -> None:
        self._link.tell("copy_in", handle.number, payload=data)

    def copy_out(self, data: memoryview, handle: Handle) -> None:
        _, contents = self._wait_for("copy_out", handle.number, len(data))
        if len(contents) != len(data):
            raise DeviceError(f"the worker sent {len(contents):,} bytes for {len(data):,}")
        data[:] = contents

    def copy(self, target: Handle, source: Handle, nbytes: int) -> None:
        self._link.tell("copy", target.number, source.number, nbytes)

    def copy_from_peer(self, target: Handle, peer: Allocator, source: Handle, nbytes: int) -> bool:
        self.copy(target, source, nbytes)
        return True


class RemoteGraph(Graph):
    def __init__(self, link: Link, handle: Handle, calls: Sequence[Call]) -> None:
        self._link, self._handle = link, handle
        # A replay is also given the slots of a run's other graphs, and of other devices.
        self._buffers = {slot for call in calls for slot in call.buffers}
        self._scalars = {slot for call in calls for slot in call.scalars}

    def replay(self, buffers: Mapping[int, Any], scalars: Mapping[int, Scalar]) -> None:
        handles = [(slot, each.number) for slot, each in buffers.items() if slot in self._buffers]
        values = [(slot, each) for slot, each in scalars.items() if slot in self._scalars]
        self._link.tell("replay", self._handle.number, handles, values)


class _Function(OwningHandle):
    most_threads: int | None = None


class RemoteRuntime(_Proxy, Runtime):
    def __init__(self, link: Link, index: int, limits_threads: bool) -> None:
        super().__init__(link, index)
        self._limits_threads = limits_threads
        self._unasked: dict[int, _Function] = {}

    def load(self, binary: bytes, signature: Signature) -> _Function:
        function, source = _Function(self._link), Source(signature, binary.decode())
        self._link.tell("load", function.number, self._index, payload=to_wire(source))
        if self._limits_threads:
            self._unasked[function.number] = function
        return function

    def most_threads(self, function: _Function) -> int | None:
        """One round trip answers for all the functions that were loaded since the last."""
        if function.number in self._unasked:
            asked = self._unasked.copy()
            limits, _ = self._link.ask("most_threads", [*asked])
            for each, limit in zip(asked.values(), limits, strict=True):
                each.most_threads = limit
                self._unasked.pop(each.number, None)
        return function.most_threads

    def launch(
        self, function: Handle, buffers: Sequence[Handle], scalars: Sequence[Scalar]
    ) -> None:
        self._link.tell("launch", function.number, [each.number for each in buffers], scalars)

    def graph(self, calls: Sequence[Call]) -> RemoteGraph:
        listed = [(call.function.number, call.buffers, call.scalars) for call in calls]
        return RemoteGraph(self._link, self._create("graph", listed), calls)

    def synchronize(self) -> None:
        self._wait_for("synchronize", self._index)

    def time(self, work: Callable[[], object]) -> float:
        """By the remote device's own clock, without the time on the link."""
        self._link.tell("start_timing", self._index)
        try:
            work()
        finally:
            self._link.tell("stop_timing")
        return float(self._wait_for("seconds")[0])

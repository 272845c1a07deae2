"""Runs the client's commands, and tracks what is lost when one of them fails.

The client has gone on by then. So the memory that a failed command was to write is marked as lost,
and so is all that is computed from it, until the memory goes to a new tensor.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from loomgrad.backend import Call, Graph, Scalar, Source
from loomgrad.extend import OpenDevice, from_wire, load_sources
from loomgrad_remote.protocol import Bytes, Failure
from loomgrad_remote.worker.codegen import unsealed
from loomgrad_remote.worker.devices import Devices


@dataclass(eq=False)
class _Memory:
    device: OpenDevice
    nbytes: int
    parent: _Memory | None = None
    handle: Any = None
    is_allocated: bool = False

    @property
    def whole(self) -> _Memory:
        return self.parent or self


@dataclass(eq=False)
class _Function:
    device: OpenDevice
    source: Source
    handle: Any = None
    failure: Failure | None = None

    def written(self, arguments: Sequence[Any]) -> Iterable[Any]:
        """Those of a launch's buffers that it writes."""
        signature = self.source.signature
        return itertools.compress(arguments, map(signature.written.__contains__, signature.buffers))


@dataclass(eq=False)
class _Graph:
    calls: list[Call]
    """Their functions are `_Function`s."""
    native: Graph | None = None
    failure: Failure | None = None
    buffers: dict[int, _Memory] = field(default_factory=dict)
    scalars: dict[int, Scalar] = field(default_factory=dict)
    changed: set[int] = field(default_factory=set)
    """The slots of the buffers that `native` has yet to be given."""

    def replay(self) -> None:
        buffers, scalars = self.buffers, self.scalars
        if self.native is not None:
            self.native.replay({slot: buffers[slot].handle for slot in self.changed}, {**scalars})
        else:
            for function, slots, numbers in self.calls:
                arguments = [buffers[x].handle for x in slots], [scalars[x] for x in numbers]
                function.device.runtime.launch(function.handle, *arguments)
        self.changed.clear()


class Executor:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._memory: dict[int, _Memory] = {}
        self._functions: dict[int, _Function] = {}
        self._graphs: dict[int, _Graph] = {}
        self._unloaded: list[_Function] = []
        self._lost: dict[_Memory, Failure] = {}
        self._unreported: Failure | None = None

    def report(self, failure: Failure) -> None:
        """Has the next wait raise it, unless an earlier one is still to be raised."""
        self._unreported = self._unreported or failure

    def raise_unreported(self) -> None:
        failure, self._unreported = self._unreported, None
        if failure is not None:
            raise failure.error()

    def _attempt(
        self,
        work: Callable[[], object],
        used: Iterable[_Memory] = (),
        written: Iterable[_Memory] = (),
        failure: Failure | None = None,
    ) -> Failure | None:
        """Does `work`, unless it is known to fail or uses lost memory. Gives any failure."""
        if failure is None and self._lost:
            failure = next(filter(None, (self._lost.get(each.whole) for each in used)), None)
        if failure is None:
            try:
                work()
                return None
            except Exception as error:
                failure = Failure.of(error)
        self.report(failure)
        for memory in written:
            self._lost.setdefault(memory.whole, failure)
        return failure

    def allocate(self, number: int, index: int, nbytes: int) -> None:
        memory = self._memory[number] = _Memory(self._devices[index], nbytes)
        self._allocate(memory)

    def _allocate(self, memory: _Memory) -> None:
        def work() -> None:
            device, nbytes = memory.device, memory.nbytes
            try:
                memory.handle, memory.is_allocated = device.allocator.allocate(nbytes), True
            except MemoryError as error:
                raise MemoryError(
                    f"device {device.name} is out of memory: cannot allocate {nbytes:,} bytes"
                    f"{f' ({error})' if str(error) else ''}"
                ) from None

        self._attempt(work, written=[memory])

    def part(self, number: int, of: int, offset: int, nbytes: int) -> None:
        outer = self._memory[of]
        part = self._memory[number] = _Memory(outer.device, nbytes, outer.whole)

        def work() -> None:
            part.handle = outer.device.allocator.part(outer.handle, offset, nbytes)

        self._attempt(work, [outer], [part])

    def reuse(self, number: int) -> None:
        memory = self._memory[number]
        self._lost.pop(memory, None)
        if memory.is_allocated:
            memory.device.allocator.reuse(memory.handle)
        else:
            self._allocate(memory)

    def drop(self, number: int) -> None:
        self._functions.pop(number, None)
        self._graphs.pop(number, None)
        if (memory := self._memory.pop(number, None)) is not None:
            self._lost.pop(memory, None)
            if memory.is_allocated:
                self._attempt(lambda: memory.device.allocator.free(memory.handle))
            memory.handle = None  # a graph may still have it in a slot

    def copy_in(self, number: int, data: Bytes = b"") -> None:
        memory = self._memory[number]
        copy_in = memory.device.allocator.copy_in
        self._attempt(lambda: copy_in(memory.handle, memoryview(data)), [memory], [memory])

    def copy(self, to: int, of: int, nbytes: int) -> None:
        target, source = self._memory[to], self._memory[of]
        own, peer = target.device.allocator, source.device.allocator

        def work() -> None:
            if target.device is source.device:
                own.copy(target.handle, source.handle, nbytes)
            elif not own.copy_from_peer(target.handle, peer, source.handle, nbytes):
                peer.copy_out(staged := memoryview(bytearray(nbytes)), source.handle)
                own.copy_in(target.handle, staged)

        self._attempt(work, [target, source], [target])

    def copy_out(self, number: int, nbytes: int) -> tuple[None, Bytes]:
        self.raise_unreported()
        memory = self._memory[number]
        if (failure := self._lost.get(memory.whole)) is not None:
            raise failure.error("this tensor was lost to an earlier error: ")
        memory.device.allocator.copy_out(data := memoryview(bytearray(nbytes)), memory.handle)
        return None, data

    def synchronize(self, index: int) -> tuple[None, Bytes]:
        self._attempt(self._devices[index].runtime.synchronize)
        self.raise_unreported()
        return None, b""

    def load(self, number: int, index: int, source: bytes) -> None:
        """Only notes it, so that a run of these is compiled side by side."""
        self._functions[number] = _Function(self._devices[index], unsealed(from_wire(source)))
        self._unloaded.append(self._functions[number])

    def finish_loads(self) -> None:
        if self._unloaded:
            unloaded, self._unloaded = self._unloaded, []
            for device, functions in itertools.groupby(unloaded, attrgetter("device")):
                self._load(device, list(functions))

    def _load(self, device: OpenDevice, functions: list[_Function]) -> None:
        try:
            handles = load_sources(device, [each.source for each in functions])
        except Exception as error:
            if len(functions) == 1:
                functions[0].failure = failure = Failure.of(error)
                self.report(failure)
            else:  # only those that fail alone are at fault
                for function in functions:
                    self._load(device, [function])
        else:
            for function, handle in zip(functions, handles, strict=True):
                function.handle = handle

    def most_threads(self, numbers: list[int]) -> tuple[list[int | None], Bytes]:
        """One that did not load has no limit: the next wait raises its failure."""
        functions = map(self._functions.__getitem__, numbers)
        limits = [None if x.failure else x.device.runtime.most_threads(x.handle) for x in functions]
        return limits, b""

    def launch(self, number: int, buffers: list[int], scalars: list[Scalar]) -> None:
        function, used = self._functions[number], [self._memory[each] for each in buffers]
        launch, handles = function.device.runtime.launch, [each.handle for each in used]
        written, failure = function.written(used), function.failure
        self._attempt(lambda: launch(function.handle, handles, scalars), used, written, failure)

    def graph(self, number: int, listed: list[tuple[int, list[int], list[int]]]) -> None:
        calls = [Call(self._functions[at], tuple(slots), tuple(rest)) for at, slots, rest in listed]
        graph = self._graphs[number] = _Graph(calls)

        def work() -> None:
            loaded = [call._replace(function=call.function.handle) for call in calls]
            graph.native = calls[0].function.device.runtime.graph(loaded)

        unloaded = next(filter(None, (call.function.failure for call in calls)), None)
        graph.failure = self._attempt(work, failure=unloaded)

    def replay(
        self, number: int, buffers: list[tuple[int, int]], scalars: list[tuple[int, Scalar]]
    ) -> None:
        graph = self._graphs[number]
        for slot, memory in buffers:
            graph.buffers[slot] = self._memory[memory]
            graph.changed.add(slot)
        graph.scalars.update(scalars)
        slots = (slot for function, used, _ in graph.calls for slot in function.written(used))
        written = map(graph.buffers.__getitem__, slots)
        self._attempt(graph.replay, graph.buffers.values(), written, graph.failure)

"""Loads shaders and dispatches them, one at a time or many in one command buffer."""

from __future__ import annotations

import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature, dtypes
from loomgrad_webgpu.driver import UNIFORM, Context, Dispatch
from loomgrad_webgpu.renderer import grid_of

_FORMATS = {dtypes.float32: "f4x", dtypes.uint64: "Q"}  # or else "q"


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Function:
    """Its first binding is the shader's `Arguments`: eight zero bytes, then eight for a scalar."""

    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        self._context = context
        formats = [_FORMATS.get(variable.dtype, "q") for variable in signature.variables]
        self.arguments = struct.Struct("<8x" + "".join(formats))
        self.uniform_bytes = _round_up(self.arguments.size, 16)
        self._grid = grid_of(signature.groups)
        kinds = [
            "storage" if buffer in signature.written else "read-only-storage"
            for buffer in signature.buffers
        ]
        with context:
            self._pipeline, self._layout = context.pipeline(binary.decode(), ["uniform", *kinds])

    @cached_property
    def uniform(self) -> Any:
        """Where a single launch puts its scalars."""
        return self._context.device.create_buffer(size=self.uniform_bytes, usage=UNIFORM)

    def bound(self, uniform: Any, buffers: Sequence[Any]) -> Dispatch:
        bind_group = self._context.bind(self._layout, [uniform, *buffers])
        return Dispatch(self._pipeline, bind_group, self._grid)


class WebGPUGraph(Graph):
    """A command buffer runs only once, so what is kept is the bind groups and a uniform buffer."""

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        self._context, self._calls = context, calls
        self._buffers: dict[int, Any] = {}
        self._scalars: dict[int, Scalar] = {}
        self._dispatches: dict[int, Dispatch] = {}
        self._users: dict[int, list[int]] = defaultdict(list)
        self._starts: dict[int, int] = {}  # of each call's scalars in the uniform buffer
        size, alignment = 0, context.device.limits["min-uniform-buffer-offset-alignment"]
        for number, call in enumerate(calls):
            for slot in call.buffers:
                self._users[slot].append(number)
            if call.scalars:
                self._starts[number] = size
                size += _round_up(call.function.uniform_bytes, alignment)
        self._packed = bytearray(size)
        with context:
            self._uniform = context.device.create_buffer(size=size, usage=UNIFORM)

    def replay(self, buffers: Mapping[int, Any], scalars: Mapping[int, Scalar]) -> None:
        self._buffers.update(buffers)
        self._scalars.update(scalars)
        numbers = range(len(self._calls))
        stale = {number for slot in buffers for number in self._users[slot]}
        with self._context:
            for number in stale if self._dispatches else numbers:
                self._dispatches[number] = self._bind(number)
            for number, start in self._starts.items():
                function, _, slots = self._calls[number]
                function.arguments.pack_into(self._packed, start, *map(self._scalars.get, slots))
            if self._packed:
                self._context.queue.write_buffer(self._uniform, 0, self._packed)
            self._context.submit(self._dispatches[number] for number in numbers)

    def _bind(self, number: int) -> Dispatch:
        function: Function = self._calls[number].function
        uniform = self._context.zeros
        if (start := self._starts.get(number)) is not None:
            uniform = {"buffer": self._uniform, "offset": start, "size": function.uniform_bytes}
        return function.bound(
            uniform, [self._buffers[slot] for slot in self._calls[number].buffers]
        )


class WebGPURuntime(Runtime):
    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        with self.context:
            uniform = function.uniform if scalars else self.context.zeros
            if scalars:
                self.context.queue.write_buffer(uniform, 0, function.arguments.pack(*scalars))
            self.context.submit([function.bound(uniform, buffers)])

    def synchronize(self) -> None:
        with self.context:
            self.context.queue.on_submitted_work_done_sync()

    def graph(self, calls: Sequence[Call]) -> Graph:
        return WebGPUGraph(self.context, calls)

"""Loads shaders and dispatches them, one at a time or many in one command buffer."""

from __future__ import annotations

from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature, TrackedGraph, scalar_packer
from loomgrad_webgpu.driver import UNIFORM, Context, Window
from loomgrad_webgpu.loop_limit import ceilings_in, check_ceilings
from loomgrad_webgpu.native import Dispatch
from loomgrad_webgpu.renderer import grid_of

_ZEROS = 8  # bytes at the start of a shader's `Arguments`, before eight for each scalar


def _round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Function:
    """A compute pipeline, whose first binding is the shader's `Arguments`."""

    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        self._context, self._name = context, signature.name
        self._ceilings = ceilings_in(binary.decode())
        self.pack_scalars = scalar_packer(signature)
        self.uniform_bytes = _round_up(_ZEROS + 8 * len(signature.variables), 16)
        self._words = b""  # what `_uniform` holds
        self._groups_for, (self._columns, _) = signature.groups_for, grid_of(signature.groups)
        kinds = [
            "storage" if buffer in signature.written else "read-only-storage"
            for buffer in signature.buffers
        ]
        with context:
            self._pipeline, self._layout = context.pipeline(binary.decode(), ["uniform", *kinds])

    @cached_property
    def _uniform(self) -> Any:
        return self._context.device.create_buffer(size=self.uniform_bytes, usage=UNIFORM)

    def uniform_with(self, scalars: Sequence[Scalar]) -> Any:
        """The `Arguments` of a single launch."""
        if not scalars:
            return self._context.zeros
        if (words := self.pack_scalars(scalars)) != self._words:
            self._context.queue.write_buffer(self._uniform, _ZEROS, words)
            self._words = words
        return self._uniform

    def dispatch(self, uniform: Any, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> Dispatch:
        """The shader numbers its workgroups by the columns of the largest grid."""
        check_ceilings(self._name, self._ceilings, scalars)
        groups = self._groups_for(scalars)
        grid = min(groups, self._columns), -(-groups // self._columns)
        return Dispatch(self._pipeline, self._context.bind(self._layout, uniform, *buffers), grid)


class WebGPUGraph(TrackedGraph):
    """A command buffer runs only once, so what is kept is the bind groups and a uniform buffer."""

    def __init__(self, context: Context, calls: Sequence[Call]) -> None:
        super().__init__(calls)
        self._context = context
        self._dispatches: dict[int, Dispatch] = {}
        self._starts: dict[int, int] = {}  # of each call's scalars in the uniform buffer
        size, alignment = 0, context.device.limits["min-uniform-buffer-offset-alignment"]
        for number, call in enumerate(calls):
            if call.scalars:
                self._starts[number] = size
                size += _round_up(call.function.uniform_bytes, alignment)
        self._packed, self._sent = bytearray(size), bytes(size)
        with context:
            self._uniform = context.device.create_buffer(size=size, usage=UNIFORM)

    def launch(self, stale: Set[int]) -> None:
        with self._context:
            for number in stale:
                self._update(number)
            if self._packed != self._sent:
                self._context.queue.write_buffer(self._uniform, 0, self._packed)
                self._sent = bytes(self._packed)
            self._context.submit([self._dispatches[at] for at in range(len(self.calls))])

    def _update(self, number: int) -> None:
        function: Function = self.calls[number].function
        (buffers, scalars), uniform = self.arguments(number), self._context.zeros
        if scalars:
            start, words = self._starts[number], function.pack_scalars(scalars)
            self._packed[start + _ZEROS : start + _ZEROS + len(words)] = words
            uniform = Window(self._uniform, start, function.uniform_bytes)
        self._dispatches[number] = function.dispatch(uniform, buffers, scalars)


class WebGPURuntime(Runtime):
    loads_in_parallel = True

    def __init__(self, context: Context) -> None:
        self.context = context

    def load(self, binary: bytes, signature: Signature) -> Function:
        return Function(self.context, binary, signature)

    def launch(self, function: Function, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        with self.context:
            uniform = function.uniform_with(scalars)
            self.context.submit([function.dispatch(uniform, buffers, scalars)])

    def synchronize(self) -> None:
        with self.context:
            self.context.queue.on_submitted_work_done_sync()

    def graph(self, calls: Sequence[Call]) -> Graph:
        return WebGPUGraph(self.context, calls)

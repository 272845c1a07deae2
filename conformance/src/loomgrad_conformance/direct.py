"""Runs a hand-built function on the default device, with no scheduler or template in between."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from loomgrad import Device
from loomgrad.backend import Builder, Source, UOp, lower
from loomgrad_conformance import journal
from loomgrad_conformance.compare import compare, require
from loomgrad_conformance.reference.tape import Values
from loomgrad_conformance.watcher import announce

_CANARY = np.full(256, 0xA5, np.uint8)


@contextmanager
def allocated(values: Values) -> Iterator[Any]:
    """A handle to device memory that holds `values`."""
    allocator = Device.default.allocator
    handle = allocator.allocate(-(-values.nbytes // 256) * 256)  # as the core rounds sizes
    try:
        allocator.copy_in(handle, _bytes_of(values).data)
        yield handle
    finally:
        Device.default.synchronize()
        allocator.free(handle)


def contents(handle: Any, like: Values) -> Values:
    values = np.empty(like.shape, like.dtype)
    Device.default.allocator.copy_out(_bytes_of(values).data, handle)
    return values


def _bytes_of(values: Values) -> Values:
    return values.reshape(-1).view(np.uint8)


class PartialBackendError(Exception):
    """The case is about generated kernels, of which a partial backend has none."""


def require_own_kernels() -> None:
    if fallback := Device.default.fallback:
        raise PartialBackendError(f"its generated kernels run on {fallback}")


class Function:
    """What a builder holds, compiled and loaded."""

    def __init__(self, builder: Builder) -> None:
        require_own_kernels()
        device = Device.default
        rules = device.hooks.loomgrad_rewrites(stage="program", target=device.target)
        program = lower(builder.finish(), device.target, rules)
        self.source = Source(program.signature, device.renderer.render(program))
        announce(self.source, "hand")
        binary = device.compiler.compile(self.source.text)
        self.handle = device.runtime.load(binary, program.signature)

    def arguments(self, handles: Mapping[UOp, Any]) -> list[Any]:
        """Found by slot, since lowering changes the dtype of an emulated float's memory."""
        by_slot = {memory.arg.slot: handle for memory, handle in handles.items()}
        return [by_slot[each.arg.slot] for each in self.source.signature.buffers]

    def __call__(self, inputs: Mapping[UOp, Values], output: UOp) -> Values:
        """Launches it with `inputs` in their GLOBALs, and checks the canary after `output`."""
        arrays = {each: values.astype(each.dtype.numpy) for each, values in inputs.items()}
        journal.note(inputs={f"global{each.arg.slot}": x for each, x in arrays.items()})
        before = arrays[output]
        arrays = {**arrays, output: np.r_[_bytes_of(before), _CANARY]}
        with ExitStack() as stack:
            handles = {each: stack.enter_context(allocated(x)) for each, x in arrays.items()}
            Device.default.runtime.launch(self.handle, self.arguments(handles), [])
            after, canary = np.split(contents(handles[output], arrays[output]), [before.nbytes])
        spoilt = np.flatnonzero(canary != _CANARY)
        require(
            not spoilt.size, f"a store is past the output's end, at bytes {spoilt[:8]} after it"
        )
        return after.view(before.dtype).reshape(before.shape)


def check_function(
    builder: Builder, inputs: Mapping[UOp, Values], output: UOp, expected: Values
) -> None:
    """Launches the function with `inputs` in their GLOBALs, and checks `output` exactly."""
    got = Function(builder)({output: np.zeros(expected.shape), **inputs}, output)
    compare("the output", got, expected, output.dtype)

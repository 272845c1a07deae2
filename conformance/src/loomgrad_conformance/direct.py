"""Runs a hand-built function on the default device, with no scheduler or template in between."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from loomgrad import Device
from loomgrad.backend import Builder, UOp, lower
from loomgrad_conformance.compare import WrongResultError, compare
from loomgrad_conformance.reference.tape import Values


@contextmanager
def allocated(values: Values) -> Iterator[Any]:
    """A handle to device memory that holds `values`."""
    allocator = Device.default.allocator
    handle = allocator.allocate(-(-values.nbytes // 256) * 256)  # as the core rounds sizes
    try:
        allocator.copy_in(handle, values.reshape(-1).view(np.uint8).data)
        yield handle
    finally:
        Device.default.synchronize()
        allocator.free(handle)


def contents(handle: Any, like: Values) -> Values:
    values = np.empty(like.shape, like.dtype)
    Device.default.allocator.copy_out(values.reshape(-1).view(np.uint8).data, handle)
    return values


def check_function(
    builder: Builder, inputs: Mapping[UOp, Values], output: UOp, expected: Values
) -> None:
    """Launches the function with `inputs` in their GLOBALs, and checks `output` exactly."""
    device = Device.default
    rules = device.hooks.loomgrad_rewrites(stage="program", target=device.target)
    program = lower(builder.finish(), device.target, rules)
    text = device.renderer.render(program)
    function = device.runtime.load(device.compiler.compile(text), program.signature)
    arrays = {output: np.zeros(expected.shape), **inputs}
    arrays = {each: values.astype(each.dtype.numpy) for each, values in arrays.items()}
    with ExitStack() as stack:
        handles = {each: stack.enter_context(allocated(values)) for each, values in arrays.items()}
        device.runtime.launch(function, [handles[each] for each in program.signature.buffers], [])
        got = contents(handles[output], arrays[output])
    try:
        compare("the output", got, expected, output.dtype)
    except WrongResultError as error:
        raise WrongResultError(f"{error}\n{builder.name}, built by hand:\n{text}") from None

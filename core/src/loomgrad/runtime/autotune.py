"""Autotuning (`BEAM`): times a kernel's candidates on buffers of their own, and keeps the best."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from loomgrad.dtype import Scalar, dtypes
from loomgrad.errors import OutOfMemoryError
from loomgrad.plugin.events import Built, Searched
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Signature, scratch_of
from loomgrad.plugin.protocols import Call, Runtime
from loomgrad.plugin.trace import emit
from loomgrad.runtime import disk_cache
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.device import Device
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import size_hint

Functions: TypeAlias = tuple[tuple[Signature, Any], ...]

FORMAT_VERSION = 1  # an entry is the position of the winner among the candidates, in decimal
_ROUNDS = 3
_SECONDS_FOR_A_ROUND = 1e-3
_MOST_REPEATS = 16
_CLEAR_GAIN = 0.98  # a candidate must take less than this share of the default's time to win
_PATTERN = 1 << 16  # random elements, which repeat to fill a buffer


def autotune(
    candidates: Sequence[Built], load: Callable[[Sequence[Built]], list[Functions]]
) -> Built:
    """The fastest candidate; the first if they cannot be timed safely or memory runs out."""
    first = candidates[0]
    device = Device[first.device]
    if len(candidates) == 1 or (values := _trial_values(first.kernel)) is None:
        return first
    key = (
        f"search {FORMAT_VERSION}\0{device.toolchain}\0{device.info.description}",
        repr([[(s.signature.groups, s.text) for s in each.sources] for each in candidates]),
    )
    if remembered := disk_cache.get(*key):
        return candidates[int(remembered)]
    try:
        loaded = load(candidates)
        if thread_limit(device.runtime, loaded[0]):
            return first  # which is then built, and tuned, for fewer threads
        able = [at for at, each in enumerate(loaded) if not thread_limit(device.runtime, each)]
        seconds = _time(first, [loaded[at] for at in able], values)
    except OutOfMemoryError:
        return first
    winner = seconds.index(min(seconds)) if min(seconds) < _CLEAR_GAIN * seconds[0] else 0
    disk_cache.put(*key, str(able[winner]).encode())
    emit(Searched(tuple(candidates[at] for at in able), tuple(seconds), winner))
    return candidates[able[winner]]


def thread_limit(runtime: Runtime, functions: Functions) -> int | None:
    """The threads that all of them can have, if one needs too many registers for its own."""
    limits = [(runtime.most_threads(function), each.threads) for each, function in functions]
    return min((most for most, threads in limits if most and most < threads), default=None)


def _trial_values(kernel: Kernel) -> dict[UOp, Scalar] | None:
    """Values to time with, sizes at their largest. None if an access would be out of bounds."""
    values: dict[UOp, Scalar] = {
        each: size_hint(each) if each.dtype is dtypes.index else min(max(1, each.vmin), each.vmax)
        for each in kernel.variables
    }
    known = {variable: variable.const_like(value) for variable, value in values.items()}
    for access in kernel.nodes if known else ():
        if access.op in (Ops.LOAD, Ops.STORE):
            memory, offset = access.src[:2]
            if (fixed := offset.substitute(known)) is not offset:
                fixed = fixed.simplify()
                if fixed.vmin < 0 or fixed.vmax >= memory.arg.size:
                    return None
    return values


def _time(built: Built, loaded: list[Functions], values: dict[UOp, Scalar]) -> list[float]:
    runtime = Device[built.device].runtime
    buffers = {each.arg.slot: _filled(built, each) for each in built.kernel.buffers}
    scratch = scratch_of(built.kernel, [each for functions in loaded for each, _ in functions])
    buffers |= {slot: Buffer.new(built.device, each.nbytes) for slot, each in scratch.items()}
    handles = {slot: buffer.handle for slot, buffer in buffers.items()}
    timers = [_timer(runtime, functions, handles, values) for functions in loaded]
    rounds = [[timer() for timer in timers] for _ in range(_ROUNDS)]
    return [min(times) for times in zip(*rounds, strict=True)]


def _timer(
    runtime: Runtime, functions: Functions, handles: dict[int, Any], values: dict[UOp, Scalar]
) -> Callable[[], float]:
    """A function that times one run. Short runs repeat in a graph, to hide launch overhead."""
    variables, scalars = list(values), dict(enumerate(values.values()))
    calls = [
        Call(
            function,
            tuple(memory.arg.slot for memory in signature.buffers),
            tuple(map(variables.index, signature.variables)),
        )
        for signature, function in functions
    ]

    def launch(repeats: int = 1) -> None:
        for function, slots, numbers in calls * repeats:
            runtime.launch(function, [handles[s] for s in slots], [scalars[n] for n in numbers])

    launch()
    calls = [call for call, (each, _) in zip(calls, functions, strict=True) if not each.prepares]
    repeats = min(1 + int(_SECONDS_FOR_A_ROUND / max(runtime.time(launch), 1e-9)), _MOST_REPEATS)
    work = functools.partial(launch, repeats)
    if (graph := runtime.graph(calls * repeats)) is not None:
        graph.replay(handles, scalars)
        work = functools.partial(graph.replay, {}, {})
    return lambda: runtime.time(work) / repeats


def _filled(built: Built, memory: UOp) -> Buffer:
    """A trial input: floats near 1, or integers that span a gather's or scatter's range."""
    random, count = np.random.default_rng(0), min(memory.arg.size, _PATTERN)
    pattern = (
        random.uniform(0.5, 1.5, count)
        if memory.dtype.is_float
        else random.integers(_index_limit(built.kernel, memory), size=count)
    )
    elements = np.resize(pattern.astype(memory.dtype.numpy), memory.arg.size)
    return Buffer.from_array(built.device, elements)


def _index_limit(kernel: Kernel, memory: UOp) -> int:
    """The largest bound that the kernel checks the elements of `memory` against, at least 2."""
    limits = [2]
    for node in kernel.nodes:
        if node.op is Ops.CMPLT and node.src[1].op is Ops.CONST:
            index = node.src[0]
            while index.op in (Ops.CAST, Ops.WHERE):  # negative indices are wrapped by a choice
                index = index.src[-1]
            if index.op is Ops.LOAD and index.src[0] is memory:
                limits.append(int(min(node.src[1].arg, dtypes.int32.max)))
    return max(limits)

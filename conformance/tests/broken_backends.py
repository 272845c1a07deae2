"""Backends with one fault each. All are the PYTHON device but for that fault."""

import dataclasses
import os
import signal
import time

import numpy as np

from loomgrad.backend import Ops, Span, dtypes, hookimpl
from loomgrad_conformance import python_device
from loomgrad_conformance.python_device import TARGET, ArrayAllocator, InterpretingRuntime
from loomgrad_conformance.python_device.machine import Machine
from loomgrad_conformance.python_device.memory import LocalMemory


class Backend:
    API_VERSION = 1

    def __init__(self, target=TARGET, allocator=ArrayAllocator, runtime=InterpretingRuntime):
        self.target, self.allocator, self.runtime = target, allocator, runtime

    loomgrad_devices = staticmethod(python_device.loomgrad_devices)
    loomgrad_renderer = staticmethod(python_device.loomgrad_renderer)
    loomgrad_compiler = staticmethod(python_device.loomgrad_compiler)

    @hookimpl
    def loomgrad_target(self):
        return self.target

    @hookimpl
    def loomgrad_allocator(self):
        return self.allocator()

    @hookimpl
    def loomgrad_runtime(self):
        return self.runtime()


def executing(op, wrong):
    """A backend that runs `op` as `wrong(right, instruction, *operands)`."""

    class WrongMachine(Machine):
        def _execute(self, instruction, operands, active):
            def right(*operands, **changes):
                return Machine._execute(self, instruction._replace(**changes), operands, active)

            if instruction.op is op:
                return wrong(right, instruction, *operands)
            return right(*operands)

    class WrongRuntime(InterpretingRuntime):
        def launch(self, function, buffers, scalars):
            WrongMachine(TARGET, *function, buffers, scalars).run()

    return Backend(runtime=WrongRuntime)


def launching(wrong):
    """A backend that launches by `wrong(right, function, buffers, scalars)`."""

    class WrongRuntime(InterpretingRuntime):
        def launch(self, *arguments):
            wrong(super().launch, *arguments)

    return Backend(runtime=WrongRuntime)


def declaring(**changes):
    return Backend(dataclasses.replace(TARGET, **changes))


def _truncate_to_bfloat16(right, instruction, x):
    if instruction.dtype is dtypes.bfloat16:
        x = (x.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return right(x)


def _sum_in_float32(right, instruction, a, b):
    total = right(a, b)
    return total.astype(np.float32).astype(total.dtype) if instruction.dtype.is_float else total


def _at_most_65535_groups(right, function, *arguments):
    signature, instructions = function
    fewer = dataclasses.replace(signature, groups=min(signature.groups, 65535))
    right((fewer, instructions), *arguments)


class LateAllocator(ArrayAllocator):
    """Reads the caller's memory only when the result is wanted."""

    def copy_in(self, handle, data):
        self.pending = handle, data

    def copy_out(self, data, handle):
        super().copy_in(*self.pending)
        super().copy_out(data, handle)


class SmallAllocator(ArrayAllocator):
    """Has room for only half of the largest buffer that is declared."""

    def allocate(self, nbytes):
        assert nbytes <= 1 << 16
        if nbytes > 1 << 15:
            raise MemoryError
        return super().allocate(nbytes)


class StaleGraphs(InterpretingRuntime):
    """A graph keeps the buffers that it was first given."""

    def graph(self, calls):
        runtime, slots, values = self, {}, {}

        class Graph:
            def replay(self, buffers, scalars):
                slots.update(buffers | slots)
                values.update(scalars)
                for function, used, given in calls:
                    runtime.launch(
                        function, [slots[at] for at in used], [values[at] for at in given]
                    )

        return Graph()


class TiredGraphs(InterpretingRuntime):
    """A graph of different calls runs only the first time."""

    def graph(self, calls):
        runtime, slots = self, {}

        class Graph:
            def replay(self, buffers, scalars):
                if not slots or len(set(map(id, calls))) == 1:
                    slots.update(buffers)
                    for function, used, _ in calls:
                        runtime.launch(function, [slots[at] for at in used], [])

        return Graph()


class FaultsLater(InterpretingRuntime):
    """Runs launches only when it is waited for, as a GPU may, and dies of a product."""

    waiting = []  # noqa: RUF012 (the allocator shares it)

    def launch(self, *arguments):
        self.waiting.append(arguments)

    def synchronize(self):
        while self.waiting:
            function, *rest = self.waiting.pop(0)
            if any(each.op is Ops.MUL and each.dtype is dtypes.float32 for each in function[1]):
                signal.raise_signal(signal.SIGBUS)
            super().launch(function, *rest)


class WaitingAllocator(ArrayAllocator):
    def copy_out(self, data, handle):
        FaultsLater().synchronize()
        super().copy_out(data, handle)


def _storing_one_more(right, function, buffers, scalars):
    right(function, buffers, scalars)
    output = function[0].buffers[0]
    buffers[0][output.arg.size * output.dtype.itemsize] = 0


def ignoring_gate(op, when):
    """Only accesses for which `when(memory, gate, span)` holds lose their gates."""

    def wrong(right, instruction, memory, at, gate, *value):
        is_lost = when(memory, gate, instruction.arg and Span(*instruction.arg))
        return right(memory, at, _OPEN if is_lost else gate, *value)

    return executing(op, wrong)


_OPEN = np.ones((1, 1), bool)
_unit = TARGET.matrix_units[0]

dropped_barrier = executing(Ops.BARRIER, lambda *_: None)
flooring_division = executing(Ops.QUOTIENT, lambda _, __, a, b: a // b)
truncating_float_division = executing(Ops.FDIV, lambda right, _, a, b: np.trunc(right(a, b)))
ignored_load_mask = executing(
    Ops.LOAD, lambda right, _, memory, at, gate: right(memory, at.clip(0, memory.size - 1), _OPEN)
)
ignored_store_mask = executing(Ops.STORE, lambda right, _, m, at, gate, x: right(m, at, _OPEN, x))
narrow_load_ignores_gate = ignoring_gate(
    Ops.LOAD, lambda memory, _, span: span and span.lanes == 2 and memory.elements.itemsize == 1
)
strided_store_ignores_gate = ignoring_gate(Ops.STORE, lambda _, __, span: span and span.stride < 0)
local_scatter_ignores_gate = ignoring_gate(
    Ops.STORE,
    lambda memory, gate, span: isinstance(memory, LocalMemory) and gate.shape[1] > 1 and not span,
)
stores_past_the_end = launching(_storing_one_more)
max_drops_nan = executing(Ops.MAX, lambda _, __, a, b: np.fmax(a, b))
logical_shift = executing(
    Ops.SHR,
    lambda _, __, a, b: (a.view(f"u{a.itemsize}") >> b.view(f"u{b.itemsize}")).view(a.dtype),
)
rounds_ties_up = executing(Ops.ROUND, lambda _, __, x: np.floor(x + x.dtype.type(0.5)))
coarse_exp = executing(Ops.EXP, lambda right, _, x: right(x) * x.dtype.type(1.0002))
truncating_bfloat16 = executing(Ops.CAST, _truncate_to_bfloat16)
false_float64 = executing(Ops.ADD, _sum_in_float32)
subgroup_keeps_own_value = executing(Ops.SUBGROUP_XOR, lambda _, __, x: x)
wrong_matrix_layout = declaring(
    matrix_units=(dataclasses.replace(_unit, b_layout=_unit.b_layout[::-1]),)
)
false_local_memory = declaring(local_bytes=2 * TARGET.local_bytes)
short_scalars = launching(
    lambda right, function, buffers, scalars: right(function, buffers, [x % 65536 for x in scalars])
)
few_groups = launching(_at_most_65535_groups)
late_copy = Backend(allocator=LateAllocator)
stale_graph = Backend(runtime=StaleGraphs)
tired_graph = Backend(runtime=TiredGraphs)
idle_multiply_add = executing(Ops.MULACC, lambda _, __, a, b, c: a)
crashing = launching(lambda *_: os._exit(1))
faults_later = Backend(allocator=WaitingAllocator, runtime=FaultsLater)
hanging = launching(lambda *_: time.sleep(600))
declares_nothing = declaring(native_dtypes=frozenset({dtypes.float32}))
small_buffers = declaring(max_buffer_bytes=4096)
strictly_small_buffers = Backend(
    dataclasses.replace(TARGET, max_buffer_bytes=1 << 16, attention_width=0), SmallAllocator
)
no_float64 = declaring(native_dtypes=TARGET.native_dtypes - {dtypes.float64})

"""What the hand-built functions that measure ceilings have in common."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np

from loomgrad import Device
from loomgrad.backend import Builder, Target, UOp, dtypes, lanes, scratch
from loomgrad_conformance.bench.results import Ceiling, Unit
from loomgrad_conformance.bench.timing import power_of_two_below
from loomgrad_conformance.compare import require
from loomgrad_conformance.direct import Function, allocated, check_function, contents
from loomgrad_conformance.reference.tape import Values

_USUAL_LANES = 8


class Probe(NamedTuple):
    """A function that moves or computes `amount`, and must leave `expected` in `output`."""

    description: str
    amount: int
    builder: Builder
    inputs: Mapping[UOp, Values]
    output: UOp
    expected: Values

    def seconds(self, timing: Callable[[Callable[[], object]], float]) -> float:
        function = Function(self.builder)
        with self.buffers() as handles:
            arguments = function.handle, function.arguments(handles), ()
            launch = functools.partial(Device.default.runtime.launch, *arguments)
            launch()  # which may finish compiling it
            return timing(launch)

    @contextmanager
    def buffers(self) -> Iterator[dict[UOp, Any]]:
        """Their handles. The output is checked when the block ends."""
        blank = np.zeros(self.expected.shape, self.output.dtype.numpy)
        with ExitStack() as stack:
            handles = {
                memory: stack.enter_context(allocated(np.asarray(values, memory.dtype.numpy)))
                for memory, values in {self.output: blank, **self.inputs}.items()
            }
            yield handles
            is_right = np.array_equal(contents(handles[self.output], blank), self.expected)
        require(is_right, f"{self.builder.name} ({self.description}) gave a wrong result")


def highest(name: str, unit: Unit, rates: Iterable[tuple[float, str]]) -> Ceiling:
    return Ceiling(name, unit, *max(rates))


def threads_of(target: Target) -> int:
    return power_of_two_below(min(target.max_threads, 256))


@functools.cache
def widths_of(target: Target) -> list[int]:
    """Lanes of four bytes. Hardware may have vectors that its target does not declare yet."""
    if (declared := power_of_two_below(target.vector_bytes // 4)) > 1:
        return [declared]
    output, b = scratch(dtypes.int32, _USUAL_LANES), Builder("trying_vectors")
    b.write(output, lanes(_USUAL_LANES), lanes(_USUAL_LANES).cast(dtypes.int32))
    try:
        check_function(b, {}, output, np.arange(_USUAL_LANES))
    except Exception:  # a renderer that was never asked for vectors may fail in any way
        return [1]
    return [1, _USUAL_LANES]

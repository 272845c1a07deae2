"""Sizes that depend on data. A recording computes each in a stage of its own, before the rest.

A stage writes nothing, so a size that fails a guard can still have the function recorded again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loomgrad.dtype import Scalar, dtypes
from loomgrad.pickling import pickled_as
from loomgrad.runtime.executable import Executable
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.shape_guards import ShapeGuards
from loomgrad.tensor.storage.checks import raise_if_failed
from loomgrad.tensor.storage.executables import executable_for, with_executables
from loomgrad.tensor.storage.versions import StorageVersion
from loomgrad.tensor.symbolic import as_number
from loomgrad.tensor.tracing import Trace, refuse_while_recording, unobserved
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import upper


@pickled_as("stage")
class Stage(NamedTuple):
    """Its outputs are the data, the size and the flags. Later kernels read that very data."""

    executable: Executable
    inputs: int
    """How many of the recording's inputs it takes, before its `literals`."""
    literals: Sequence[AnyBuffer]
    data: AnyBuffer
    """As it was first computed. It stands among later `literals` for what a replay computes."""
    scalars: list[Scalar]
    shape_guards: ShapeGuards
    bind_slots: Sequence[int | None]

    def run(
        self, inputs: list[AnyBuffer], values: list[Scalar], made: dict[AnyBuffer, AnyBuffer]
    ) -> int | None:
        """The size, or None if a guard or a check fails."""
        if (known := self.shape_guards.extended(values)) is None:
            return None
        given = [*inputs[: self.inputs], *[made.get(each, each) for each in self.literals]]
        scalars = with_values(self.scalars, self.bind_slots, known)
        made[self.data], *numbers = self.executable.run(given, scalars)
        size, *flags = map(_integer, numbers)
        return None if any(flags) else size


def with_values(
    scalars: list[Scalar], slots: Sequence[int | None], values: Sequence[Scalar]
) -> list[Scalar]:
    scalars = list(scalars)
    for slot, value in zip(slots, values, strict=True):
        if slot is not None:
            scalars[slot] = value
    return scalars


def _integer(buffer: AnyBuffer) -> int:
    return int(buffer.to_array((), dtypes.int32.numpy))


def measure(trace: Trace, data: TensorBase, size: TensorBase, most: Size | None) -> tuple[UOp, int]:
    """Computes `data` and a `size` of it now. Gives the data's node, and a symbol for the size."""
    trace.begin_stage()
    outputs = [StorageVersion.of(data._node), StorageVersion.of(size._node.cast(dtypes.int32))]
    with unobserved():
        stage, value = with_executables(_first_run, trace, outputs)
    trace.stages.append(stage)
    symbol = trace.env.symbol(value, value, 0, None if most is None else upper(most))
    return StorageVersion.holding(stage.data, data.dtype, outputs[0].shape), as_number(symbol)


def _first_run(trace: Trace, outputs: list[StorageVersion]) -> tuple[Stage, int]:
    key = trace.key_of(outputs)
    if any(entry[0] is Ops.CALL for entry in key.entries):
        refuse_while_recording("make a tensor whose shape depends on a plugin's call", trace)
    if any(bind in key.binds for _, made, _ in trace.host_calls for bind in made):
        trace.refuse("makes a tensor whose shape depends on random draws")
    executable, scalars = executable_for(key, [*outputs, *key.add_flags()], {}, True)
    given = [each.buffer for each in key.inputs if each.buffer is not None]
    data, size, *flags = executable.run(given, scalars)
    for flag, check in zip(map(_integer, flags), key.flags.values(), strict=True):
        if flag:
            raise check.error(flag)
    for version in key.inputs[len(trace.versions) :]:
        raise_if_failed(version)
    guards = ShapeGuards.of(key.numbers, trace.guarded_sizes, trace.binds, trace.env)
    slots = key.slots_of([*guards.binds, *trace.env.derived])
    count = len(trace.versions)
    return Stage(executable, count, given[count:], data, scalars, guards, slots), _integer(size)

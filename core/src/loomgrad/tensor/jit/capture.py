"""Compiles a trace into a recording, and runs that for the first time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.settings import BEAM, JITBEAM, TRAINING, Context
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import tensors_in
from loomgrad.tensor.jit.inputs import Found, TensorGuard, read_values
from loomgrad.tensor.jit.outputs import describe, sources_of
from loomgrad.tensor.jit.recording import Recording
from loomgrad.tensor.jit.shape_guards import ShapeGuards
from loomgrad.tensor.storage.executables import executable_for
from loomgrad.tensor.storage.graph_key import GraphKey
from loomgrad.tensor.storage.value_ranges import range_of
from loomgrad.tensor.storage.versions import Storage, View, new_version
from loomgrad.tensor.tracing import Trace
from loomgrad.uop.graph import toposort


class DisturbedError(Exception):
    """Another thread changed or computed tensors while the function used them."""


def capture(trace: Trace, result: Any, rebound: Collection[TensorBase]) -> Recording:
    """Compiles `trace`. The `rebound` tensors vary from call to call."""
    left = [result, [tensor._grad for tensor in trace.grads_set], list(trace.repointed)]
    for tensor in tensors_in(left[:2]):
        trace.note_use(tensor)
    positions = {storage: position for position, storage in enumerate(trace.versions)}
    guards = _guards_of(trace, positions)
    changing = {
        position
        for (source, _), position, *_ in guards
        if position is not None and (isinstance(source, int) or source in rebound)
    }
    written = sorted(map(positions.__getitem__, trace.writes))
    template, fresh = describe([*left, trace.last_call], positions)
    storages, starts = list(positions), list(trace.versions.values())
    writes = [storages[position].version for position in written]
    regions = toposort([tensor._impl.region for tensor in tensors_in(left)])
    key = trace.key_of([*writes, *fresh], regions)
    if _is_disturbed(trace, key):
        raise DisturbedError
    outputs = [*writes, *fresh, *key.add_flags()]
    constants = () if key.sharded else _constants(trace, changing.union(written))
    with Context(BEAM=JITBEAM.value or BEAM.value):
        donated = dict(enumerate(written))
        executable, scalars = executable_for(key, outputs, donated, True, constants)
    shape_guards = ShapeGuards.of(
        [*key.numbers, *regions], trace.guarded_sizes, trace.binds, trace.env
    )
    drawn = [bind for _, made, _ in trace.host_calls for bind in made]
    all_binds = [*shape_guards.binds, *trace.env.derived, *drawn]
    is_ranged = [each.dtype.is_int and 0 not in each.shape for each in fresh]
    return Recording(
        executable=executable.resident(),
        guards=guards,
        pinned=trace.pinned,
        changing=sorted(changing),
        literals=[each.buffer for each in key.inputs[len(starts) :] if each.buffer is not None],
        index_ranges=[(positions[storage], each) for storage, each in trace.index_ranges],
        scalars=scalars,
        binds=all_binds,
        bind_slots=key.slots_of(all_binds),
        host_calls=[function for function, *_ in trace.host_calls],
        host_sizes=[sizes for *_, sizes in trace.host_calls],
        stages=trace.stages,
        shape_guards=shape_guards,
        written=written,
        fresh=[
            (each.dtype, each.shape, range_of(each, trace.versions) if has_range else None)
            for each, has_range in zip(fresh, is_ranged, strict=True)
        ],
        sources=sources_of(starts, writes, fresh),
        checks=list(key.flags.values()),
        template=template,
        grads_set=list(trace.grads_set.values()),
        repointed=list(trace.repointed.values()),
    )


def _guards_of(trace: Trace, positions: dict[Storage, int]) -> list[TensorGuard]:
    return [
        TensorGuard(locator, None, None, None, None, None)
        if each is None
        else TensorGuard(
            locator, positions[each], region, flag, each.version.device, each.version.axis
        )
        for locator, each, region, flag in trace.inputs
    ]


def _constants(trace: Trace, changing: set[int]) -> tuple[int, ...]:
    """Captured inputs that are unlikely to change, and so may be prepacked. None in training."""
    if TRAINING.value or trace.grads_set or any(each.flags.is_parameter for each in trace.writes):
        return ()
    numbered = enumerate(trace.versions)
    return tuple(at for at, storage in numbered if not (at in changing or storage.exported))


def _is_disturbed(trace: Trace, key: GraphKey) -> bool:
    """Whether another thread changed or computed an input's versions during the trace."""
    for storage, writes in trace.writes.items():
        is_alone = storage.generation == trace.versions[storage].generation + len(writes)
        if not is_alone or any(each.buffer is not None for each in writes):
            return True
    for version in (*key.inputs, *key.passed):
        if (impl := None if version.impl is None else version.impl()) is not None:
            start = None if impl.storage in trace.writes else trace.versions.get(impl.storage)
            if start is not None and version.generation != start.generation:
                return True
    return trace.is_disturbed


def first_run(
    recording: Recording,
    trace: Trace,
    tensors: list[TensorBase],
    made: Sequence[TensorBase],
    aliases: dict[TensorBase, TensorBase],
) -> None:
    """Runs the recording in place of the traced graph. Hold the lock from `capture` until now.

    The tensors that the function `made` get the results.
    """
    storages, start = list(trace.versions), trace.start
    values = [bind.src[1].arg for bind in recording.binds]

    def release() -> None:
        """Drops lazy values, which would count as readers of what the run overwrites."""
        for locator in recording.grads_set:
            locator.find(tensors, {})._grad = None
        for tensor in made:
            if tensor._born > start:
                tensor._impl = Storage(new_version(tensor.dtype, tensor.shape, tensor.device))

    with Uninterrupted():
        for storage in trace.writes:
            storage.advance(trace.versions[storage])
            storage.home, storage.writes_in_place = None, False
        vars(trace).clear()  # it would count as a reader too
        nothing = Found([], set(), None, [None] * len(storages), [], [])
        inputs = read_values(nothing, storages, list(range(len(storages))))
        ranges = recording.index_ranges
        inputs[0].extend(recording.literals)
        results = recording.run(storages, inputs, object(), ranges, values, tensors, {}, release)
        for tensor, result in zip(made, tensors_in(results), strict=True):
            if tensor._born > start:
                tensor._settle_in(result._impl)
        for tensor, alias in aliases.items():
            alias._settle_in(View(tensor._impl, tensor._impl.region))

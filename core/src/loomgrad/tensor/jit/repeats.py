"""Repeats the last replay for arguments of the same types, without looking its recording up again.

Most calls are such, and for a small model the lookup would take longer than the kernels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from loomgrad import settings
from loomgrad.dtype import dtypes
from loomgrad.runtime.device import engine_lock
from loomgrad.tensor.jit.arguments import MISMATCH, Arguments
from loomgrad.tensor.jit.outputs import Output, is_flat
from loomgrad.tensor.jit.recording import Recording
from loomgrad.tensor.storage.versions import Storage, new_version


def repeater(
    recording: Recording, arguments: Arguments, suspects: Callable[[], object]
) -> Callable[[Sequence[Any]], Any] | None:
    """None unless the call took whole tensors, and only made new ones from them and its weights.

    The function gives `MISMATCH` for anything unusual, which the full replay then deals with.
    """
    result, inputs = recording.template[0], recording.inputs
    outputs, given = [result] if type(result) is Output else result, arguments.tensors
    if not (_only_makes_tensors(recording, outputs) and inputs.varying == [*range(len(given))]):
        return None
    if arguments.kwargs or len(arguments.args) != len(given) or arguments.binds:
        return None
    if inputs.has_other_guards or any(map(operator.is_not, arguments.args, given)):
        return None
    if any(type(each._impl) is not Storage or type(each.device) is tuple for each in given):
        return None
    count, stamp, default_int = len(given), settings.stamp(), dtypes.default_int
    types = [
        (type(x), x._impl.shape, x.dtype.part, x.device, x.requires_grad, x._impl.flags.is_leaf)
        for x in given
    ]
    ranges = [(at, *allowed.bounds) for at, allowed in recording.index_ranges]
    made = [
        (*fresh, output.requires_grad, output.kind._at)
        for fresh, output in zip(recording.numbered_fresh, outputs, strict=True)
    ]
    run, provenances_of = recording.executable.runner(recording.scalars), recording.provenances.of
    container, literals = type(result) if outputs is result else None, recording.literals

    def repeat(args: Sequence[Any]) -> Any:
        is_alike = len(args) == count and dtypes.default_int is default_int
        if not is_alike or settings.stamp() != stamp or suspects():
            return MISMATCH
        with engine_lock:
            if (known := inputs.unchanged()) is None:
                return MISMATCH
            all_storages, captured, constants, all_buffers, checked, shared = known
            storages, buffers = [], []
            for tensor, (kind, shape, dtype, device, requires_grad, is_leaf) in zip(args, types):  # noqa: B905
                storage = tensor._impl if type(tensor) is kind else None
                if type(storage) is not Storage or storage in captured or storage in storages:
                    return MISMATCH
                version, flags = storage.version, storage.flags
                if (
                    (version.buffer is None or version.checks or storage.exported)
                    or (version.shape != shape or version.dtype is not dtype)
                    or (version.device != device or flags.requires_grad is not requires_grad)
                    or flags.is_leaf != is_leaf
                ):
                    return MISMATCH
                storages.append(storage)
                buffers.append(version.buffer)
            if checked or shared:
                return MISMATCH
            if captured or literals:
                storages += all_storages[count:]
                buffers += (*all_buffers[count:], *literals)
            for at, low, high in ranges:
                values = storages[at].version.value_range
                if values is None or values[0] < low or values[1] > high:
                    return MISMATCH
            results: list[Any] = run(buffers)
            provenances = provenances_of(storages, constants)
        for at, dtype, shape, value_range, number, requires_grad, tensor_at in made:
            version = new_version(dtype, shape, results[at].device, (), results[at])
            version.value_range = value_range
            version.provenance = None if number is None else provenances[number]
            results[at] = tensor_at(storage := Storage(version))
            storage.flags.requires_grad = requires_grad
        return results[0] if container is None else container(results)

    return repeat


def _only_makes_tensors(recording: Recording, outputs: Any) -> bool:
    """Whether each output is all of a fresh storage, in order, and nothing else happens."""
    effects = recording.written, recording.grads_set, recording.repointed, recording.host_calls
    if any(effects) or recording.checks or recording.pinned or not is_flat(outputs):
        return False
    whole = [each.position for each in outputs if each.is_fresh and each.region is None]
    is_whole = len(whole) == len(outputs) == len(recording.fresh) and whole == sorted(set(whole))
    return is_whole and not recording.executable.is_sharded

"""Repeats the last replay for arguments of the same types, without looking its recording up again.

Most calls are such, and for a small model the lookup would take longer than the kernels.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.runtime.device import engine_lock
from loomgrad.tensor.jit.arguments import MISMATCH, Arguments, call_settings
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
    count, settings, default_int = len(given), call_settings(), dtypes.default_int
    types = [
        (at, x.shape, x.dtype, x.device, x.requires_grad, x._impl.flags.is_leaf)
        for at, x in enumerate(given)
    ]
    made = [
        (*fresh, output.requires_grad, output.kind._at)
        for fresh, output in zip(recording.numbered_fresh, outputs, strict=True)
    ]
    allocate, launch = recording.executable.allocate, recording.executable.launch
    index_ranges, scalars, literals = recording.index_ranges, recording.scalars, recording.literals
    provenances_of, container = (
        recording.provenances.of,
        None if outputs is not result else type(result),
    )

    def repeat(args: Sequence[Any]) -> Any:
        if len(args) != count or call_settings() != settings or suspects():
            return MISMATCH
        with engine_lock:
            known = inputs.unchanged()
            if (
                known is None
                or known.checked
                or known.shared
                or dtypes.default_int is not default_int
            ):
                return MISMATCH
            storages, given = known.storages.copy(), known.buffers.copy()
            for at, shape, dtype, device, requires_grad, is_leaf in types:
                storage = getattr(args[at], "_impl", None)
                if type(storage) is not Storage or storage.exported or storage in known.distinct:
                    return MISMATCH
                version, flags = storage.version, storage.flags
                if (
                    (version.buffer is None or version.checks or storage in storages[:at])
                    or (version.shape != shape or version.dtype is not dtype)
                    or (version.device != device or flags.requires_grad is not requires_grad)
                    or flags.is_leaf != is_leaf
                ):
                    return MISMATCH
                storages[at], given[at] = storage, version.buffer
            for at, allowed in index_ranges:
                if not allowed.includes(storages[at].version.value_range):
                    return MISMATCH
            given += literals
            buffers, results = allocate(given)
            launch(buffers, scalars)
            provenances = provenances_of(storages, known.stamp)
        for at, dtype, shape, value_range, number, requires_grad, tensor_at in made:
            version = new_version(dtype, shape, results[at].device, (), results[at])
            version.value_range = value_range
            version.provenance = None if number is None else provenances[number]
            (storage := Storage(version)).flags.requires_grad = requires_grad
            results[at] = tensor_at(storage)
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

"""`DEBUG_NANS`: finds the operation that made a NaN, before any result is stored."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.dtype import dtypes
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.tensor.storage.checks import any_flag
from loomgrad.tensor.storage.executables import executable_for, with_executables
from loomgrad.tensor.storage.graph_key import GraphKey, needed_sources
from loomgrad.tensor.storage.versions import StorageVersion
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import line_of
from loomgrad.uop.opcodes import ALU, Ops

_COMPUTING = ALU - {Ops.WHERE} | {Ops.CAST, Ops.NAMED, Ops.RESULT, Ops.REDUCE_AXIS, Ops.SCAN}


def refuse_nans(versions: Sequence[StorageVersion]) -> None:
    """Computes them on trial, and if one has a NaN, everything under it too."""
    spoilt = _with_nans([each for each in versions if each.buffer is None])
    nodes = _with_nans(toposort(spoilt, sources=needed_sources)) if spoilt else {}
    for result in spoilt:
        path: list[UOp] = [result]
        while source := [each for each in _sources(path[-1]) if each in nodes][:1]:
            path += source
        if computing := [each for each in path if each.op in _COMPUTING]:
            raise FloatingPointError(_explain(computing[-1], computing[-1] is path[-1]))


def _sources(node: UOp) -> Sequence[UOp]:
    return node.src[0].src if node.op is Ops.RESULT else needed_sources(node)


def _explain(node: UOp, is_maker: bool) -> str:
    call, line = node.src[0] if node.op is Ops.RESULT else node, line_of(node)
    name = call.arg.operation.name if call.op is Ops.NAMED else node.op.name.lower()
    place = f"{line.file}:{line.number}: " if line else ""
    phase = "the gradient of this line" if line and line.gradient else "this line"
    deed = "made a NaN" if is_maker else "was given a NaN that no operation here had made"
    return f"{place}{phase} {deed}, in {name} of shape {node.shape}"


def _with_nans(nodes: Sequence[UOp]) -> dict[UOp, None]:
    floats = [each for each in nodes if each.dtype.is_float and each.device and 0 not in each.shape]
    flags = [StorageVersion.of(any_flag(each.ne(each))) for each in floats]
    buffers = with_executables(_on_trial, flags) if flags else []
    found = (each.to_array((), dtypes.uint32.numpy) for each in buffers)
    return {node: None for node, flag in zip(floats, found, strict=True) if flag}


def _on_trial(flags: list[StorageVersion]) -> list[AnyBuffer]:
    """Unlike `realize`, this changes no tensor."""
    (key := GraphKey()).add(flags)
    executable, scalars = executable_for(key, flags, {})
    buffers, results = executable.allocate([each.buffer for each in key.inputs], scalars)
    executable.launch(buffers, scalars)
    return results

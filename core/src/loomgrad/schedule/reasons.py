"""Tells tools why values have buffers where fusion had no choice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import loop_of
from loomgrad.plugin.events import BufferRequired
from loomgrad.plugin.trace import emit
from loomgrad.schedule.loops import LoopCall, LoopResult
from loomgrad.schedule.prepare import holder, is_transfer
from loomgrad.schedule.problem import Problem
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import line_of
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import call_under

_OWN_KERNELS = {
    Ops.UPDATE: "a write to a slice is a kernel of its own",
    Ops.SCATTER: "an indexed write is a kernel of its own",
    Ops.SCAN: "a cumulative operation ends its kernel",
    Ops.CUSTOM: "a custom kernel writes it",
}
_MARKED = "contiguous() asks for it, or realize() in a TinyJit, here or inside the operation"


def tell_required_buffers(problem: Problem, nodes: list[UOp], readers: Mapping[UOp, UOp]) -> None:
    """`readers` has, for each value that is needed as a whole buffer, a node that needs it so."""
    reasons = dict.fromkeys(problem.materialized, _MARKED)
    reasons |= _of_operations(nodes)  # each kind of reason prevails over those before it
    reasons |= {value: _of_reader(reader) for value, reader in readers.items()}
    reasons |= _of_outputs(problem)
    for node in nodes:
        if node in reasons and node.op is not Ops.PARAM and node.device is not None:
            emit(BufferRequired(node, reasons[node]))


def _of_operations(nodes: list[UOp]) -> Iterator[tuple[UOp, str]]:
    for node in nodes:
        if node.op in _OWN_KERNELS:
            yield node, _OWN_KERNELS[node.op]
        elif is_transfer(node):
            yield node, f"it is copied from {node.src[0].device}"
        elif node.op is Ops.CALL:
            yield node, f"it is a result of {_callee(node)}"
        elif node.op is Ops.RESULT:
            call = call_under(node)
            yield node, f"it is a further result of {call.arg.operation}, saved by the same kernel"
            yield node.src[0], f"its kernel also saves further results of {call.arg.operation}"
        elif node.op is Ops.NAMED:
            for operand in loop_of(node).materialized(node):
                yield holder(operand), f"{node.arg.operation} reads this operand from a buffer"


def _of_reader(reader: UOp) -> str:
    if is_transfer(reader):
        return f"it is copied to {reader.device}"
    if reader.op in (Ops.UPDATE, Ops.SCATTER):
        return "a later write changes only a part of it"
    return f"{_callee(reader)} takes whole buffers"


def _callee(call: UOp) -> str:
    if isinstance(call.arg, LoopCall | LoopResult):
        return "a scan"
    return "a custom kernel" if call.op is Ops.CUSTOM else f"the call of {call.arg.name}"


def _is_flag(value: UOp) -> bool:
    """Whether it has the form that `any_flag` gives."""
    words = holder(value.src[0]) if value.op is Ops.REDUCE_AXIS else value
    is_one_word = value.dtype is dtypes.uint32 and all(size == 1 for size in value.shape)
    return is_one_word and words.op is Ops.BITCAST


def _of_outputs(problem: Problem) -> Iterator[tuple[UOp, str]]:
    for value, home in zip(problem.graph.src, problem.donated, strict=True):
        if home is not None:
            yield value, "it is written in place, as by assign, an optimizer or a step of a scan"
        elif _is_flag(value):
            yield value, "it is the flag of a check, as that an index is in range"
        elif (line := line_of(value)) and line.gradient:
            yield value, "it is a gradient that outlives this graph, as one in .grad does"
        else:
            yield value, "it outlives this graph: the program realizes, reads or returns it here"

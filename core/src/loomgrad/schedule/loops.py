"""Gives each `scan` a schedule of its own, for one step, and leaves a call in the graph.

A step writes in place: its carries are donated, and so are the stacks that it adds a row to.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import NamedTuple

from loomgrad.dtype import dtypes
from loomgrad.ops.loops import parameters_of, row_of, scan_op, without_annotations
from loomgrad.ops.registry import is_call
from loomgrad.plugin.steps import ForLoop, Schedule
from loomgrad.schedule.prepare import is_free, is_transfer
from loomgrad.schedule.problem import Problem
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import capacity, upper

_MOST_STEPS = 1 << 16  # that kernels are built for, unless a loop is longer
_MOST_BYTES = 1 << 28  # of a stack with that many rows, which autotuning allocates


class LoopCall(NamedTuple):
    """The `arg` of a CALL that runs a loop. Its sources start with the carries' first values."""

    step: ForLoop
    results: tuple[UOp, ...]
    """An EMPTY like each of the carries and the stacks."""
    carries: int
    shape: Shape = ()


class LoopResult(NamedTuple):
    """The `arg` of a CALL that stands for one of the `results` of its source."""

    number: int
    shape: Shape


class _Loop:
    """Scans of the same operands and carries, such as one and the one that saves its residuals."""

    def __init__(self, call: UOp, body: UOp) -> None:
        form = call.arg.keywords
        self.call, self.length, self.reverse = call, call.src[0].shape[0], form["reverse"]
        self.nexts = body.src[: form["carries"]]
        self.first_captured = form["carries"] + form["sequences"]
        self.carries: set[int] = set()
        """The slots of those that are needed."""
        self.rows: dict[UOp, None] = {}

    def needed_operands(self) -> list[int]:
        """Their slots. A carry is needed if a result is computed from it, at any later step."""
        while True:
            roots = UOp.sink(*self.rows, *[self.nexts[slot] for slot in self.carries])
            slots = self.carries.union(parameters_of(roots))
            if (carries := {slot for slot in slots if slot < len(self.nexts)}) == self.carries:
                return sorted(slots)
            self.carries = carries


def outline_loops(problem: Problem, schedule: Callable[[Problem], Schedule]) -> None:
    nodes = problem.graph.toposort()
    if not (bodies := {node: _body_of(node) for node in nodes if is_call(node, scan_op)}):
        return
    merged: dict[Hashable, _Loop] = {}
    loops: dict[UOp, _Loop] = {}
    for call, body in bodies.items():
        loop = _Loop(call, body)
        key = call.src, loop.nexts, loop.first_captured, loop.reverse
        loops[call] = merged.setdefault(key, loop)

    live, read = {problem.graph}, defaultdict[_Loop, list[int]](list)
    for node in reversed(nodes):
        if node in loops and loops[node].call is node:  # all its results have been met
            read[loops[node]] = loops[node].needed_operands()
            live.update(node.src[1 + slot] for slot in read[loops[node]])
        elif node in live and node.op is Ops.RESULT and (call := node.src[0]) in loops:
            if 0 in node.shape:
                continue
            if node.arg <= len(loops[call].nexts):
                loops[call].carries.add(node.arg - 1)
            else:
                loops[call].rows[bodies[call].src[node.arg - 1]] = None
        elif node in live:
            live.update(node.src)

    done: dict[UOp, UOp] = {}
    results: dict[_Loop, dict[int | UOp, UOp]] = {}
    for node in filter(live.__contains__, nodes):
        if node.op is not Ops.RESULT or (call := node.src[0]) not in loops:
            done[node] = node.with_src(*[done[source] for source in node.src])
        elif 0 in node.shape:
            done[node] = tensors.full_like(node, 0)
        else:
            if (loop := loops[call]) not in results:
                operands = {slot: done[call.src[1 + slot]] for slot in read[loop]}
                results[loop] = _outlined(loop, operands, problem, schedule)
            at = node.arg - 1
            done[node] = results[loop][at if at < len(loop.nexts) else bodies[call].src[at]]
    problem.graph = done[problem.graph]


def _body_of(call: UOp) -> UOp:
    return without_annotations(call.arg.keywords["body"])


def _outlined(
    loop: _Loop,
    operands: Mapping[int, UOp],
    outer: Problem,
    schedule: Callable[[Problem], Schedule],
) -> dict[int | UOp, UOp]:
    """The loop's results: each carry by its slot, and each stack by the value of its rows."""
    if loop.length == 0:
        return {slot: operands[slot] for slot in loop.carries}
    device = str(loop.call.device)
    carries = [slot for slot in sorted(loop.carries) if 0 not in operands[slot].shape]
    parameters = parameters_of(UOp.sink(*[loop.nexts[slot] for slot in carries], *loop.rows))
    sequences = [at for at in sorted(parameters) if len(loop.nexts) <= at < loop.first_captured]
    length, step = _counters(loop, [*loop.rows, *map(parameters.__getitem__, sequences)], outer)
    inputs: list[UOp] = []

    def new_input(shape: Shape, like: UOp) -> UOp:
        inputs.append(tensors.parameter(len(inputs), shape, like.dtype, like.device or device))
        return inputs[-1]

    sources = [operands[slot] for slot in carries]
    values = {slot: new_input(operands[slot].shape, operands[slot]) for slot in carries}
    stacks = [new_input((length, *row.shape), row) for row in loop.rows]
    written, captured = len(inputs), dict[UOp, UOp]()
    if not carries and all(0 in parameters[slot].shape for slot in sequences):
        sources.append(tensors.full((), 0, dtypes.int32, device))  # which gives the call its device
        new_input((), sources[0])
    for slot, parameter in sorted(parameters.items()):
        if 0 in parameter.shape:
            values[slot] = tensors.full_like(parameter, 0)
        elif slot in sequences:
            sources.append(operands[slot])
            values[slot] = row_of(new_input((length, *parameter.shape), parameter), step)
        elif slot >= loop.first_captured:
            if (base := _stored_part(operands[slot])) is not None and base not in captured:
                sources.append(base)
                captured[base] = new_input(base.shape, base)
            values[slot] = operands[slot].substitute({} if base is None else {base: captured[base]})
    renamed = {each: values[slot] for slot, each in parameters.items()}
    roots = UOp.sink(*[loop.nexts[slot] for slot in carries], *loop.rows).substitute(renamed).src
    outputs = [*roots[: len(carries)]] + [
        _with_row(stack, step, row)
        for stack, row in zip(stacks, roots[len(carries) :], strict=True)
    ]
    body = Problem(
        UOp.sink(*outputs),
        inputs,
        [*outer.variables, length, step],
        list(range(written)),
        set(captured.values()),
        outer.targets,
        outer.is_claimed,
        outer.delegates,
    )
    kept = tuple((each.arg.slot, base in outer.constants) for base, each in captured.items())
    run = ForLoop(schedule(body), loop.length, loop.reverse, (), kept)
    shapes = [each.shape for each in sources[: len(carries)]]
    shapes += [(loop.length, *row.shape) for row in loop.rows]
    likes = tuple(map(tensors.empty, shapes, [each.dtype for each in inputs]))
    call = UOp(Ops.CALL, dtypes.float32, tuple(sources), LoopCall(run, likes, len(carries)))
    keys: list[int | UOp] = [*carries, *loop.rows]
    return {
        key: UOp(Ops.CALL, like.dtype, (call,), LoopResult(number, like.shape))
        for number, (key, like) in enumerate(zip(keys, likes, strict=True))
    }


def _counters(loop: _Loop, rows: Iterable[UOp], outer: Problem) -> tuple[UOp, UOp]:
    """Variables for the length and the step. Their bounds seldom depend on the length."""
    widest = max([1, *[capacity(each.shape) * each.dtype.itemsize for each in rows]])
    most = max(min(_MOST_STEPS, _MOST_BYTES // widest), 2)
    if upper(loop.length) > most:
        most = 1 << (upper(loop.length) - 1).bit_length()
    number = len(outer.variables)  # which grows with each level of nesting
    return UOp.variable(f"length{number}", 1, most), UOp.variable(f"step{number}", 0, most - 1)


def _stored_part(captured: UOp) -> UOp | None:
    """What must be in a buffer for a step to read a captured value, such as a transposed weight."""
    while captured.device is not None and is_free(captured) and not is_transfer(captured):
        if captured.op is Ops.SHRINK and captured.src[0].op is not Ops.PARAM:
            break
        captured = captured.src[0]
    return None if captured.device is None else captured


def _with_row(stack: UOp, step: UOp, row: UOp) -> UOp:
    blank = tensors.empty(stack.shape, stack.dtype)
    return tensors.update(stack, row_of(blank, step), row)

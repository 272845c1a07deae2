"""`LOOM_SPEC=2`: proves that a program's loads and stores stay inside their memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from loomgrad.codegen.fragments import BLOCK
from loomgrad.errors import SettingError, SpecError
from loomgrad.plugin.programs import Program
from loomgrad.uop.graph import TRUE, UOp, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.tensors import iota

if TYPE_CHECKING:
    from loomgrad.uop.solver import Solver


def prove_in_bounds(program: Program, premises: Iterable[UOp] = ()) -> None:
    """Most accesses need only the bounds of their offsets. z3 is asked about the rest."""
    solver = _solver()
    known = list(premises)  # and then what holds inside each open loop and branch
    variables = [each for each in program.signature.variables if each.dtype.is_int]
    proved = set()
    for node in program.instructions:
        if node.op is Ops.RANGE:
            known.append(node < node.src[0])
        elif node.op is Ops.IF:
            known.append(node.src[0])
        elif node.op is Ops.END:
            known.pop()
        for memory, offset, gate in _accesses(node):
            if 0 <= offset.vmin and offset.vmax < memory.arg.size:
                continue
            conditions = *known, gate, (offset < 0) | (offset >= memory.arg.size)
            for values in () if conditions in proved else _cases(conditions, variables):
                constants = {each: each.const_like(value) for each, value in values.items()}
                at, *given = UOp.sink(offset, *conditions).substitute(constants).src
                if example := solver.example(given, at):
                    reached = example.pop(at)
                    raise SpecError(
                        _explain(program, node, memory, reached, values | example), node
                    )
            proved.add(conditions)


def _accesses(node: UOp) -> Iterator[tuple[UOp, UOp, UOp]]:
    """The memory, the offsets and the gate of each access that an instruction makes."""
    if node.op in (Ops.LOAD, Ops.STORE):
        memory, offset, gate = node.src[:3]
        yield (
            memory,
            offset + iota(span.lanes) * span.stride if (span := node.arg) else offset,
            gate,
        )
    elif node.op is Ops.COPY_ASYNC:
        yield node.src[0], node.src[1] + iota(node.arg), node.src[2]
        yield node.src[3], node.src[4] + iota(node.arg), TRUE
    elif node.op is Ops.LOAD_MATRICES:
        yield node.src[0], node.src[1] + iota(BLOCK), TRUE


def _cases(conditions: Iterable[UOp], variables: Iterable[UOp]) -> list[dict[UOp, int]]:
    """Nonlinear arithmetic is undecidable, so variables that make it so get a few values each."""
    factors: list[UOp] = []
    for node in toposort(conditions):
        if node.op in (Ops.QUOTIENT, Ops.REMAINDER):
            factors.append(node.src[1])
        elif node.op is Ops.MUL and all(each.op is not Ops.CONST for each in node.src):
            factors += node.src
    inside = set(toposort(factors, sources=lambda node: () if node.op is Ops.RANGE else node.src))
    if not (found := [each for each in variables if each in inside]):
        return [{}]
    samples = {each: _samples(int(each.vmin), int(each.vmax)) for each in found}
    return [
        {
            each: values[(case + turn * at) % len(values)]
            for at, (each, values) in enumerate(samples.items())
        }
        for turn in range(min(len(found), 2))
        for case in range(max(map(len, samples.values())))
    ]


def _samples(low: int, high: int) -> list[int]:
    return sorted({high, max(high - 1, low), min(low + (high - low) // 3 | 1, high), low})


def _solver() -> Solver:
    try:
        from loomgrad.uop.solver import Solver
    except ModuleNotFoundError as error:
        raise SettingError("LOOM_SPEC=2 needs z3: pip install z3-solver") from error
    return Solver()


def _explain(
    program: Program, access: UOp, memory: UOp, offset: int, example: dict[UOp, int]
) -> str:
    verb = "write" if access.op is Ops.STORE or memory is not access.src[0] else "read"
    values = ", ".join(f"{_name(node)} = {value}" for node, value in example.items())
    return (
        f"{program.signature.name} can {verb} element {offset} of {memory.render()},"
        f" which has {memory.arg.size}{f', when {values}' if values else ''}"
    )


def _name(unknown: UOp) -> str:
    if unknown.op is Ops.LOAD:
        return f"a value from {unknown.src[0].render()}"
    if unknown.op in (Ops.RANGE, Ops.DEFINE_VAR):
        return unknown.render()
    return "lane" if unknown.op is Ops.IOTA else unknown.op.name.lower()

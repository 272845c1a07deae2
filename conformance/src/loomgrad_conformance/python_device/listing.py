"""A program as text: on each line an instruction's number, op, dtype, sources and argument."""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from loomgrad.backend import DType, Ops, Program, Renderer, UOp, dtypes

_DTYPES = {**dtypes.fields(), "void": dtypes.void}


class Instruction(NamedTuple):
    op: Ops
    dtype: DType
    sources: list[int]
    arg: Any


class ListingRenderer(Renderer):
    def render(self, program: Program) -> str:
        lines, numbers = [], dict[UOp, int]()
        for number, node in enumerate(program.instructions):
            dtype = program.index_dtype if node.dtype is dtypes.index else node.dtype
            operands = json.dumps([[numbers[each] for each in node.src], _argument(node, program)])
            lines.append(f"{number:<4} {node.op.name:12} {dtype.name:9} {operands}\n")
            numbers[node] = number
        return "".join(lines)


def _argument(node: UOp, program: Program) -> object:
    if node.op is Ops.GLOBAL:
        return program.signature.buffers.index(node), node.arg.size
    if node.op is Ops.DEFINE_VAR:
        return program.signature.variables.index(node)
    return node.arg.name if node.op is Ops.MMA else node.arg


def parse(text: str) -> list[Instruction]:
    fields = (line.split(maxsplit=3) for line in text.splitlines())
    return [
        Instruction(Ops[op], _DTYPES[dtype], *json.loads(rest)) for _, op, dtype, rest in fields
    ]

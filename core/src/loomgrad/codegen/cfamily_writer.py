"""Walks a program's instructions, and has a `CFamilyRenderer` render each one."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomgrad.codegen.lowering import aligned_bytes
from loomgrad.dtype import DType, dtypes, unsigned_of
from loomgrad.plugin.programs import Program
from loomgrad.uop.graph import TRUE, UOp
from loomgrad.uop.opcodes import ELEMENTWISE, MEMORY, Ops
from loomgrad.uop.shapes import upper

if TYPE_CHECKING:
    from loomgrad.codegen.cfamily import CFamilyRenderer


def variable_names(program: Program) -> dict[UOp, str]:
    """Names variables by position, since their own names are arbitrary user text."""
    return {each: f"scalar{number}" for number, each in enumerate(program.signature.variables)}


def _is_array(node: UOp) -> bool:
    return bool(node.shape) and node.op is not Ops.IOTA


class Writer:
    """The lines of one program."""

    def __init__(self, language: CFamilyRenderer, program: Program) -> None:
        self.language, self.index_dtype = language, program.index_dtype
        self.names: dict[UOp, str] = {}
        self.lines: list[str] = []
        self.depth = 1
        self.variables = variable_names(program)
        self._declare_locals(program)
        for number, node in enumerate(program.instructions):
            if (name := self._leaf(node)) is not None:
                self.names[node] = name
            else:
                self.names[node] = f"{'i' if node.op is Ops.RANGE else 't'}{number}"
                self._instruction(node, self.names[node])

    def _declare_locals(self, program: Program) -> None:
        """First, since some languages allow them only in a function's outermost scope."""
        start = 0
        for memory in dict.fromkeys(x for x in program.instructions if x.op is Ops.LOCAL):
            self._line(self.language.local(memory, start))
            start += aligned_bytes(memory)

    def _line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    def _dtype(self, node: UOp) -> DType:
        return self.index_dtype if node.dtype is dtypes.index else node.dtype

    def _lane(self, node: UOp) -> str:
        return self.names[node] + "[l]" * _is_array(node)

    def _each_lane(self, count: object, statement: str) -> str:
        loop = self.language.loop(self.index_dtype, "l", str(count))
        return f"{self.language.unroll}{loop} {{ {statement} }}"

    def _leaf(self, node: UOp) -> str | None:
        language, op = self.language, node.op
        if op is Ops.CONST:
            return language.literal(node.arg, self._dtype(node))
        if op is Ops.DEFINE_VAR and node.dtype is dtypes.index:
            return language.cast(self.variables[node], dtypes.int64, self.index_dtype)
        if op is Ops.DEFINE_VAR:
            return self.variables[node]
        if op in (Ops.GROUP_ID, Ops.THREAD_ID):
            name = language.group_id if op is Ops.GROUP_ID else language.thread_id
            return language.cast(name, dtypes.uint32, self.index_dtype)
        if op is Ops.PRIVATE:
            self._line(language.array(self._dtype(node), language.name_of(node), node.arg.size))
        if op in MEMORY:
            return language.name_of(node)
        return "l" if op is Ops.IOTA else None

    def _instruction(self, node: UOp, name: str) -> None:
        language, op = self.language, node.op
        if op in ELEMENTWISE:
            self._elementwise(node, name)
        elif op in (Ops.LOAD, Ops.STORE):
            self._access(node, name)
        elif op is Ops.RANGE:
            loop = language.loop(self.index_dtype, name, self.names[node.src[0]])
            self._line(f"{language.unroll * node.arg.unroll}{loop} {{")
            self.depth += 1
        elif op is Ops.IF:
            self._line(f"if ({self.names[node.src[0]]}) {{")
            self.depth += 1
        elif op is Ops.END:
            self.depth -= 1
            self._line("}")
        elif op is Ops.BARRIER:
            self._line(language.barrier)
        elif op is Ops.SHUFFLE:
            self._shuffle(node, name)
        else:
            self._special(node, name)

    def _declaration(self, vector: UOp, name: str) -> str:
        return self.language.array(self._dtype(vector), name, upper(vector.shape[0]))

    def _assign(self, node: UOp, name: str, value: str) -> None:
        if node.shape:
            fill = self._each_lane(node.shape[0], f"{name}[l] = {value};")
            self._line(f"{self._declaration(node, name)} {fill}")
        else:
            self._line(self.language.define(self._dtype(node), name, value))

    def _as_array(self, node: UOp, count: int, spare_name: str) -> str:
        """An array of the lanes of `node`. A scalar or an IOTA has to be given one."""
        if _is_array(node):
            return self.names[node]
        fill = self._each_lane(count, f"{spare_name}[l] = {self._lane(node)};")
        self._line(f"{self.language.array(self._dtype(node), spare_name, count)} {fill}")
        return spare_name

    def _special(self, node: UOp, name: str) -> None:
        counts = [upper(source.shape[0]) if source.shape else 0 for source in node.src]
        if node.op is Ops.MMA:
            unit = node.arg
            counts = [len(layout[0]) for layout in (unit.a_layout, unit.b_layout, unit.c_layout)]
        operands = [
            self._as_array(source, count, f"{name}_{number}") if count else self.names[source]
            for number, (source, count) in enumerate(zip(node.src, counts, strict=True))
        ]
        if node.shape:
            self._line(self._declaration(node, name))
        elif node.dtype is not dtypes.void:
            self._assign(node, name, self.language.literal(0, self._dtype(node)))
        if statement := self.language.special(node, name, operands):
            self._line(statement)

    def _elementwise(self, node: UOp, name: str) -> None:
        operands = [self.names[source] for source in node.src]
        if all(map(_is_array, node.src)) and (
            statement := self.language.whole_vector(node, name, operands)
        ):
            self._line(f"{self._declaration(node, name)} {statement}")
        else:
            self._assign(node, name, self._expression(node))

    def _expression(self, node: UOp) -> str:
        language, operands = self.language, [self._lane(source) for source in node.src]
        source = self._dtype(node.src[0])
        if (text := language.expression(node, operands)) is not None:
            return text
        if node.op is Ops.CAST:
            return language.cast(operands[0], source, self._dtype(node))
        if node.op is Ops.BITCAST:
            return language.bitcast(operands[0], source, self._dtype(node))
        if node.op is Ops.WHERE:
            return language.select(*operands)
        if node.op in (Ops.QUOTIENT, Ops.REMAINDER) and all(each.vmin >= 0 for each in node.src):
            cheaper = unsigned_of(source)
            operands = [language.cast(operand, source, cheaper) for operand in operands]
            quotient = language.arithmetic(node.op, cheaper, operands, False)
            return language.cast(quotient, cheaper, source)
        wraps = node.dtype is not dtypes.index or node.vmax > source.max or node.vmin < source.min
        return language.arithmetic(node.op, source, operands, wraps)

    def _shuffle(self, node: UOp, name: str) -> None:
        a, b = node.src
        count = node.arg.width
        picks = [(a, pick) if pick < count else (b, pick - count) for pick in node.arg.picks]
        values = [
            str(lane)
            if vector.op is Ops.IOTA
            else self.names[vector] + f"[{lane}]" * bool(vector.shape)
            for vector, lane in picks
        ]
        if node.shape:
            copies = " ".join(f"{name}[{lane}] = {value};" for lane, value in enumerate(values))
            self._line(f"{self.language.array(self._dtype(node), name, len(values))} {copies}")
        else:
            self._assign(node, name, values[0])

    def _access(self, node: UOp, name: str) -> None:
        language, span = self.language, node.arg
        memory, start, gate = node.src[:3]
        if span and span.aligned and not gate.shape and memory.op is not Ops.PRIVATE:
            value = node.src[-1]
            array = self.names[value] if node.op is Ops.STORE and _is_array(value) else name
            if move := language.move_vector(node, self.names[start], array, self.names[gate]):
                if node.op is Ops.LOAD:
                    move = f"{self._declaration(node, name)} {move}"
                else:
                    self._as_array(value, span.lanes, name)
                self._line(move)
                return
        offset = self._lane(start)
        if span and span.stride:
            offset += " + l" if span.stride == 1 else f" + l * {span.stride}"
        if node.op is Ops.LOAD:
            read, zero = language.read(memory, offset), language.literal(0, self._dtype(node))
            gated = read if gate is TRUE else language.select(self._lane(gate), read, zero)
            self._assign(node, name, gated)
            return
        write = language.write(memory, offset, self._lane(node.src[3]))
        if gate is not TRUE:
            write = f"if ({self._lane(gate)}) {{ {write} }}"
        count = span.lanes if span else start.shape[0] if start.shape else None
        self._line(write if count is None else self._each_lane(count, write))

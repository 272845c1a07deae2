"""The base of renderers for languages like C. As it stands it writes C++ for the host.

A vector is an array, and an operation on it is a loop over `l` for the compiler to unroll.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence

from loomgrad.codegen.decompose.narrow import bits_of
from loomgrad.codegen.lowering import aligned_bytes
from loomgrad.dtype import DType, Scalar, dtypes, unsigned_of
from loomgrad.plugin.protocols import Renderer
from loomgrad.records.programs import Program, Signature
from loomgrad.uop.node import TRUE, UOp
from loomgrad.uop.op import ELEMENTWISE, MEMORY, Ops
from loomgrad.uop.shapes import upper

_INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.FDIV: "/", Ops.QUOTIENT: "/", Ops.REMAINDER: "%",
    Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>",
    Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==", Ops.CMPNE: "!=",
}  # fmt: skip
_MAY_OVERFLOW = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.SHL)
_FUNCTION_NAMES = {Ops.ABS: "fabs", Ops.ROUND: "rint", Ops.MULACC: "fma"}
_WORD_FORMATS = {dtypes.float32: "f4x", dtypes.float64: "d", dtypes.uint64: "Q"}  # or else "q"


def entry_name(name: str) -> str:
    """A function's symbol. Its name may be a user's text, or that of something built in."""
    return "loom_" + re.sub(r"\W", "_", name, flags=re.ASCII)


def scalar_packer(signature: Signature) -> Callable[[Sequence[Scalar]], bytes]:
    """What lays out a launch's scalars, each at the start of a little-endian 64-bit word."""
    types = [variable.dtype for variable in signature.variables]
    pack = struct.Struct("<" + "".join(_WORD_FORMATS.get(dtype, "q") for dtype in types)).pack
    if not any(dtype.is_narrow_float for dtype in types):
        return lambda scalars: pack(*scalars)
    return lambda scalars: pack(
        *(bits_of(x, t) if t.is_narrow_float else x for x, t in zip(scalars, types, strict=True))
    )


class CFamilyRenderer(Renderer):
    """Subclasses change the attributes, and the methods in which their language differs."""

    type_names: Mapping[DType, str] = {
        dtypes.bool: "bool", dtypes.float32: "float", dtypes.float64: "double",
        dtypes.int8: "signed char", dtypes.uint8: "unsigned char",
        dtypes.int16: "short", dtypes.uint16: "unsigned short",
        dtypes.int32: "int", dtypes.uint32: "unsigned",
        dtypes.int64: "long long", dtypes.uint64: "unsigned long long",
    }  # fmt: skip
    group_id = "group"
    thread_id = "thread"
    barrier = "barrier();"
    local_qualifier = "alignas(64) static thread_local"
    unroll = '_Pragma("unroll") '

    def render(self, program: Program) -> str:
        lines = [f"{self.header(program)} {{", *self.body(program), "}", ""]
        return self.prelude(program) + "\n".join(lines)

    def body(self, program: Program) -> list[str]:
        """The function's statements, as indented lines."""
        return _Writer(self, program).lines

    def prelude(self, program: Program) -> str:
        return ""

    def header(self, program: Program) -> str:
        parameters = ", ".join([*self.parameters(program), f"int {self.group_id}"])
        return f'extern "C" void {program.signature.name}({parameters})'

    def parameters(self, program: Program) -> list[str]:
        signature = program.signature
        buffers = [self.buffer(each, each in signature.written) for each in signature.buffers]
        return buffers + [self.variable(*pair) for pair in _variable_names(program).items()]

    def buffer(self, memory: UOp, written: bool) -> str:
        constness = "" if written else "const "
        return f"{constness}{self.type_names[memory.dtype]}* __restrict__ {self.name_of(memory)}"

    def variable(self, variable: UOp, name: str) -> str:
        dtype = dtypes.int64 if variable.dtype is dtypes.index else variable.dtype
        return f"{self.type_names[dtype]} {name}"

    def name_of(self, memory: UOp) -> str:
        return f"{memory.op.name.lower()}{memory.arg.slot}"

    def local(self, memory: UOp, start: int) -> str:
        """Declares a LOCAL, which is `start` bytes in if all of them share one block."""
        array = self.array(memory.dtype, self.name_of(memory), memory.arg.size)
        return f"{self.local_qualifier} {array}"

    def array(self, dtype: DType, name: str, size: int) -> str:
        return f"{self.type_names[dtype]} {name}[{size}];"

    def define(self, dtype: DType, name: str, value: str) -> str:
        return f"{self.type_names[dtype]} {name} = {value};"

    def loop(self, dtype: DType, name: str, count: str) -> str:
        return f"for ({self.type_names[dtype]} {name} = 0; {name} < {count}; {name}++)"

    def literal(self, value: Scalar, dtype: DType) -> str:
        if dtype is dtypes.bool:
            return "true" if value else "false"
        if dtype.is_narrow_float:
            return self.cast(self.literal(value, dtypes.float32), dtypes.float32, dtype)
        if dtype.is_float and not math.isfinite(value):
            bits = 0x7FC00000 if value != value else 0x7F800000 | (value < 0) << 31
            single = self.bitcast(self.literal(bits, dtypes.uint32), dtypes.uint32, dtypes.float32)
            return single if dtype is dtypes.float32 else self.cast(single, dtypes.float32, dtype)
        if value == dtype.min and value < 0:  # its magnitude alone would be of a wider type
            return f"({self.literal(value + 1, dtype)} - {self.literal(1, dtype)})"
        suffixes = {
            dtypes.float32: "f",
            dtypes.uint32: "u",
            dtypes.int64: "ll",
            dtypes.uint64: "ull",
        }
        text = f"{float(value) if dtype.is_float else value!r}{suffixes.get(dtype, '')}"
        return f"({text})" if text.startswith("-") else text

    def cast(self, x: str, source: DType, target: DType) -> str:
        if source.is_float and target.is_int and target.itemsize < 8 and target is not dtypes.int32:
            # By way of a signed integer that holds the range, negative values wrap as in NumPy.
            through = dtypes.int64 if target is dtypes.uint32 else dtypes.int32
            return self.cast(self.cast(x, source, through), through, target)
        return f"({self.type_names[target]})({x})"

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        return f"__builtin_bit_cast({self.type_names[target]}, {self.cast(x, source, source)})"

    def select(self, condition: str, if_true: str, if_false: str) -> str:
        """Must not evaluate a load that it does not choose."""
        return f"({condition} ? {if_true} : {if_false})"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """A float function: ABS, SQRT, the roundings, MULACC and the native transcendentals."""
        name = _FUNCTION_NAMES.get(op, op.name.lower()) + "f" * (dtype is dtypes.float32)
        return f"__builtin_{name}({', '.join(operands)})"

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        """`dtype` is that of the operands. `wraps` is false for indices, which cannot overflow."""
        a, b = operands[0], operands[-1]
        if op in (Ops.MAX, Ops.MIN):
            wins = f"{a} {'>' if op is Ops.MAX else '<'} {b}"
            return self.select(f"({wins} || {a} != {a})" if dtype.is_float else wins, a, b)
        if op is Ops.NEG:
            zero = self.literal(0, dtype)
            return f"-{a}" if dtype.is_float else self.arithmetic(Ops.SUB, dtype, (zero, a), wraps)
        if op is Ops.MULACC and not dtype.is_float:
            product = self.arithmetic(Ops.MUL, dtype, operands[:2], wraps)
            return self.arithmetic(Ops.ADD, dtype, (f"({product})", b), wraps)
        if op not in _INFIX:
            return self.function(op, dtype, operands)
        if wraps and dtype.is_int and op in _MAY_OVERFLOW:  # signed overflow is undefined
            wide = max(unsigned_of(dtype), dtypes.uint32)
            a, b = (x if wide is dtype else self.cast(x, dtype, wide) for x in operands)
            text = f"{a} {_INFIX[op]} {b}"
            return text if wide is dtype else self.cast(text, wide, dtype)
        return f"{a} {_INFIX[op]} {b}"

    def read(self, memory: UOp, offset: str) -> str:
        return f"{self.name_of(memory)}[{offset}]"

    def write(self, memory: UOp, offset: str, value: str) -> str:
        return f"{self.name_of(memory)}[{offset}] = {value};"

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str | None:
        """An aligned, contiguous LOAD into `array` or STORE from it; None to go lane by lane.

        Where the scalar `gate` is false it must touch no memory, and a LOAD must give zeros.
        """
        return None

    def whole_vector(self, node: UOp, name: str, operands: Sequence[str]) -> str | None:
        """An elementwise op from arrays into the array `name`; None to go lane by lane."""
        return None

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        """A statement for SUBGROUP_XOR, MMA, PREFETCH or INTRINSIC. `name` is declared already."""
        if node.op is Ops.PREFETCH:
            return ""
        raise NotImplementedError(f"{type(self).__name__} cannot render {node.op.name}")


def _variable_names(program: Program) -> dict[UOp, str]:
    """By position, since a variable's own name is a user's text."""
    return {each: f"scalar{number}" for number, each in enumerate(program.signature.variables)}


def _is_array(node: UOp) -> bool:
    return bool(node.shape) and node.op is not Ops.IOTA


class _Writer:
    """The lines of one program."""

    def __init__(self, language: CFamilyRenderer, program: Program) -> None:
        self.language, self.index_dtype = language, program.index_dtype
        self.names: dict[UOp, str] = {}
        self.lines: list[str] = []
        self.depth, self.local_bytes = 1, 0
        self.variables = _variable_names(program)
        for number, node in enumerate(program.instructions):
            if (name := self._leaf(node)) is not None:
                self.names[node] = name
            else:
                self.names[node] = f"{'i' if node.op is Ops.RANGE else 't'}{number}"
                self._instruction(node, self.names[node])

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
        if op is Ops.LOCAL:
            self._line(language.local(node, self.local_bytes))
            self.local_bytes += aligned_bytes(node)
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

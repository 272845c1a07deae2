"""A program's instructions as WGSL statements.

WGSL cannot ask for a loop to be unrolled. So a vector is written out as one scalar for each lane,
and a loop that should be unrolled as one block for each turn.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from loomgrad.backend import (
    ELEMENTWISE,
    TRUE,
    DType,
    Ops,
    Program,
    Scalar,
    UOp,
    apply_op,
    as_index,
    bits_of,
    dtypes,
    unsigned_of,
    upper,
)
from loomgrad_webgpu import word_pairs
from loomgrad_webgpu.arithmetic import (
    bitcast,
    cast,
    float_operation,
    integer_operation,
    literal,
    type_name,
)
from loomgrad_webgpu.memory import Array, Offset, array_for
from loomgrad_webgpu.target import WebGPUTarget

Value: TypeAlias = str | int | Offset  # an index that is known is a number

_MEMORY = (Ops.GLOBAL, Ops.LOCAL, Ops.PRIVATE)
_REMAINDER_ITERATIONS = 36  # the most that float_remainder loops


class Statements:
    """`lines` are the function's body. `loops` has the factors of each loop's iterations."""

    def __init__(self, program: Program, target: WebGPUTarget) -> None:
        self._program, self._target = program, target
        accesses: dict[UOp, list[UOp]] = defaultdict(list)
        for node in program.instructions:
            if node.op in (Ops.LOAD, Ops.STORE):
                accesses[node.src[0]].append(node)
        self.arrays: dict[UOp, Array] = {
            node: array_for(node, self._dtype(node), accesses[node], target)
            for node in program.instructions
            if node.op in _MEMORY
        }
        self.lines: list[str] = []
        self.loops: list[tuple[UOp, ...]] = []
        self._values: dict[UOp, list[Value]] = {}
        self._numbers = itertools.count()
        self._depth = 1
        self._counts: tuple[UOp, ...] = ()
        self._block(0)

    def _dtype(self, node: UOp) -> DType:
        """The dtype that holds its value."""
        if node.dtype is dtypes.float16:
            return dtypes.uint16
        return self._program.index_dtype if node.dtype is dtypes.index else node.dtype

    def is_paired(self, node: UOp) -> bool:
        """Whether its value is a 64-bit integer that is held as two words."""
        return not self._target.has_int64 and node.dtype in (dtypes.int64, dtypes.uint64)

    def _line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def _let(self, expression: str) -> str:
        name = f"t{next(self._numbers)}"
        self._line(f"let {name} = {expression};")
        return name

    def _value(self, node: UOp, lane: int = 0) -> Value:
        lanes = self._values[node]
        return lanes[lane if len(lanes) > 1 else 0]

    def _text(self, node: UOp, lane: int = 0) -> str:
        value = self._value(node, lane)
        return self._constant(value, self._dtype(node)) if isinstance(value, int) else str(value)

    def _constant(self, value: Scalar, dtype: DType) -> str:
        """wgpu cannot fold a cast of a 64-bit literal, and does not try with a name."""
        text = literal(value, dtype)
        return self._let(text) if dtype.itemsize == 8 else text

    def _block(self, position: int) -> int:
        """Writes instructions until their block ends, and returns the position after that."""
        instructions = self._program.instructions
        while position < len(instructions):
            node, position = instructions[position], position + 1
            if node.op is Ops.END:
                break
            if node.op is Ops.RANGE:
                position = self._loop(node, position)
            elif node.op is Ops.IF:
                position = self._nested(f"if {self._text(node.src[0])}", position)
            elif node.op is Ops.BARRIER:
                self._line("workgroupBarrier();")
            elif node.op is Ops.STORE:
                self._store(node)
            elif node.op is Ops.PRIVATE:
                array = self.arrays[node]
                self._line(f"var {array.name}: array<{array.cell}, {node.arg.size}>;")
            elif node.op not in (*_MEMORY, Ops.PREFETCH):
                self._values[node] = list(self._lanes(node))
        return position

    def _nested(self, head: str, position: int) -> int:
        self._line(head + " {")
        self._depth += 1
        position = self._block(position)
        self._depth -= 1
        self._line("}")
        return position

    def _loop(self, axis: UOp, start: int) -> int:
        count = self._value(axis.src[0])
        if axis.arg.unroll and isinstance(count, int) and count:
            for turn in range(count):
                self._values[axis] = [turn]
                end = self._block(start)
            return end
        name, outer = f"turn{next(self._numbers)}", self._counts
        self._values[axis] = [name]
        self.loops.append((*outer, axis.src[0] + 1))  # the test that ends it counts too
        self._counts = (*outer, axis.src[0])
        zero, limit = literal(0, self._dtype(axis)), self._text(axis.src[0])
        end = self._nested(f"for (var {name} = {zero}; {name} < {limit}; {name}++)", start)
        self._counts = outer
        return end

    def _lanes(self, node: UOp) -> Sequence[Value]:
        op, dtype = node.op, self._dtype(node)
        lanes = range(upper(node.shape[0]) if node.shape else 1)
        if op in ELEMENTWISE:
            return [self._elementwise(node, lane) for lane in lanes]
        if op is Ops.CONST and node.dtype is dtypes.index:
            return [int(dtype.convert(node.arg))]
        if op is Ops.CONST and node.dtype is dtypes.float16:
            return [literal(bits_of(node.arg, node.dtype), dtype)]
        if op is Ops.CONST:
            is_paired = self.is_paired(node)
            return [word_pairs.literal(node.arg) if is_paired else self._constant(node.arg, dtype)]
        if op is Ops.IOTA:
            return lanes
        if op in (Ops.GROUP_ID, Ops.THREAD_ID):
            return [cast("group" if op is Ops.GROUP_ID else "thread", dtypes.uint32, dtype)]
        if op is Ops.DEFINE_VAR:
            words = f"arguments.scalar{self._program.signature.variables.index(node)}"
            return [self._let(words if self.is_paired(node) else _scalar(words, dtype))]
        if op is Ops.LOAD:
            return self._load(node, lanes)
        if op is Ops.SHUFFLE:
            picks = (divmod(pick, node.arg.width) for pick in node.arg.picks)
            return [self._value(node.src[side], lane) for side, lane in picks]
        if op is Ops.SUBGROUP_XOR:
            dtype = dtypes.uint32 if self.is_paired(node) else dtype  # a vector is passed whole
            return [
                self._let(_shuffle_xor(self._text(node.src[0], lane), dtype, node.arg))
                for lane in lanes
            ]
        raise NotImplementedError(f"WGSL has no {op.name}")

    def _elementwise(self, node: UOp, lane: int) -> Value:
        values = [self._value(source, lane) for source in node.src]
        known = [value for value in values if isinstance(value, int)]
        if node.dtype is dtypes.index and len(known) == len(values):
            return int(apply_op(node.op, self._dtype(node), *known))
        if node.op is Ops.ADD and node.dtype is dtypes.index and self._dtype(node) is dtypes.int32:
            return self._sum(values)
        return self._let(self._expression(node, [self._text(source, lane) for source in node.src]))

    def _sum(self, values: Sequence[Value]) -> Offset:
        terms = [_as_offset(value) for value in values if not isinstance(value, int)]
        constant = sum(x.constant for x in terms) + sum(x for x in values if isinstance(x, int))
        base = self._let(f"{terms[0].base} + {terms[1].base}") if terms[1:] else terms[0].base
        return Offset(base, int(dtypes.int32.convert(constant)))

    def _expression(self, node: UOp, operands: list[str]) -> str:
        op, source = node.op, self._dtype(node.src[0])
        if op is Ops.CAST and dtypes.float16 in (node.dtype, node.src[0].dtype):
            return f"{'from_half' if source is dtypes.uint16 else 'to_half'}({operands[0]})"
        if op in (Ops.CAST, Ops.BITCAST):
            if self.is_paired(node) or self.is_paired(node.src[0]):
                return word_pairs.cast(operands[0], source, self._dtype(node))
            return (cast if op is Ops.CAST else bitcast)(operands[0], source, self._dtype(node))
        if op is Ops.WHERE:
            return f"select({', '.join(reversed(operands))})"
        if self.is_paired(node.src[0]):
            if op in (Ops.QUOTIENT, Ops.REMAINDER):
                self.loops.append((*self._counts, as_index(word_pairs.DIVISION_ITERATIONS)))
            return word_pairs.operation(op, source, operands)
        if op is Ops.FMOD:
            self.loops.append((*self._counts, as_index(_REMAINDER_ITERATIONS)))
        if op is Ops.MULACC and source.is_float:
            pairs = zip(node.src, operands, strict=True)
            operands = [x if _may_be_seen(each, node) else f"left({x})" for each, x in pairs]
        if source.is_float:
            return float_operation(op, operands, self._target.exact_division)
        if op in (Ops.QUOTIENT, Ops.REMAINDER) and all(each.vmin >= 0 for each in node.src):
            cheaper = unsigned_of(source)
            operands = [cast(operand, source, cheaper) for operand in operands]
            return cast(integer_operation(op, cheaper, operands), cheaper, source)
        return integer_operation(op, source, operands)

    def _offset(self, access: UOp, lane: int) -> Offset:
        """As an i32, which is enough for any buffer."""
        (memory, offset, *_), span = access.src, access.arg
        start, step = self._value(offset, lane), lane * span.stride if span else 0
        if isinstance(start, int):  # WGSL refuses a constant that is outside, even behind a gate
            return Offset(f"{min(max(start + step, 0), memory.arg.size - 1)}i")
        base, constant = _as_offset(start)
        constant = int(dtypes.int32.convert(constant + step))
        return Offset(cast(base, self._dtype(offset), dtypes.int32), constant)

    def _load(self, load: UOp, lanes: range) -> list[str]:
        """Behind a closed gate it reads the array's start, which needs no branch."""
        array, gate = self.arrays[load.src[0]], load.src[2]
        step, reads = array.step(load), []
        for lane in lanes[::step]:
            offset = self._offset(load, lane)
            if gate is not TRUE:
                gates = dict.fromkeys(self._text(gate, lane + at) for at in range(step))
                offset = Offset(self._let(f"select(0i, {offset}, {' | '.join(gates)})"))
            reads += array.read(offset, step, self._let)
        if gate is not TRUE:
            zero = word_pairs.literal(0) if self.is_paired(load) else literal(0, array.dtype)
            reads = [f"select({zero}, {x}, {self._text(gate, at)})" for at, x in enumerate(reads)]
        return [self._let(read) for read in reads]

    def _store(self, store: UOp) -> None:
        memory, _, gate, value = store.src
        array = self.arrays[memory]
        count = store.arg.lanes if store.arg else len(self._values[store.src[1]])
        step = array.step(store)
        for lane in range(0, count, step):
            offset = self._offset(store, lane)
            values = [self._text(value, lane + at) for at in range(step)]
            if step > 1 and gate.shape:  # the lanes past the array's end keep what they hold
                start = Offset(self._let(f"select(0i, {offset}, {self._text(gate, lane)})"))
                for at, old in enumerate(array.read(start, step, self._let)):
                    values[at] = f"select({old}, {values[at]}, {self._text(gate, lane + at)})"
            write = array.write(offset, values)
            self._line(write if gate is TRUE else f"if {self._text(gate, lane)} {{ {write} }}")


def _as_offset(value: str | Offset) -> Offset:
    return Offset(value) if isinstance(value, str) else value


def _may_be_seen(operand: UOp, user: UOp) -> bool:
    """Whether a compiler can make nothing of it in this MULACC: see `left` in library.wgsl.

    That holds for a load, for an ordinary number, and for the earlier steps of Horner's rule.
    """
    if operand.op is Ops.CONST:
        return bool(0 < abs(operand.arg) < math.inf)
    is_step = operand.op is Ops.MULACC and operand.src[2].op is Ops.CONST
    constants = [each.op is Ops.CONST for each in user.src]
    return operand.op is Ops.LOAD or (is_step and constants == [False, False, True])


def _scalar(words: str, dtype: DType) -> str:
    """A launch argument, from its two words."""
    low, high = (f"{words}.{half}" for half in "xy")
    if dtype is dtypes.bool:
        return f"{low} != 0u"
    bits = f"(u64({high}) << 32u) | u64({low})" if dtype.itemsize == 8 else low
    return f"bitcast<{type_name(dtype)}>({bits})"


def _shuffle_xor(x: str, dtype: DType, mask: int) -> str:
    """Only 32-bit numbers can be passed between threads."""
    if dtype is dtypes.bool:
        return f"subgroupShuffleXor(u32({x}), {mask}u) != 0u"
    if dtype.itemsize == 8:
        high, low = (_shuffle_xor(f"u32(u64({x}) >> {by}u)", dtypes.uint32, mask) for by in (32, 0))
        return f"{type_name(dtype)}((u64({high}) << 32u) | u64({low}))"
    return f"subgroupShuffleXor({x}, {mask}u)"

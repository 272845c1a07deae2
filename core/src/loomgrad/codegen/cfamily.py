"""The base of renderers for languages like C. As it stands it writes C++ for the host.

A vector is an array, and an operation on it is a loop over `l` for the compiler to unroll.
Methods take and give text, for one lane. docs/c-renderer.md shows what they add up to.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from loomgrad.codegen.calling import entry_name
from loomgrad.codegen.cfamily_writer import Writer, variable_names
from loomgrad.dtype import DType, Scalar, dtypes, unsigned_of
from loomgrad.plugin.programs import Program
from loomgrad.plugin.protocols import Renderer
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

_INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.FDIV: "/", Ops.QUOTIENT: "/", Ops.REMAINDER: "%",
    Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>",
    Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==", Ops.CMPNE: "!=",
}  # fmt: skip
_MAY_OVERFLOW = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.SHL)
_FUNCTION_NAMES = {Ops.ABS: "fabs", Ops.ROUND: "rint", Ops.MULACC: "fma"}


class CFamilyRenderer(Renderer):
    """Subclasses change the attributes, and the methods in which their language differs."""

    type_names: Mapping[DType, str] = {
        dtypes.bool: "bool", dtypes.float32: "float", dtypes.float64: "double",
        dtypes.int8: "signed char", dtypes.uint8: "unsigned char",
        dtypes.int16: "short", dtypes.uint16: "unsigned short",
        dtypes.int32: "int", dtypes.uint32: "unsigned",
        dtypes.int64: "long long", dtypes.uint64: "unsigned long long",
    }  # fmt: skip
    int64_suffix = "ll"
    group_id = "group"
    thread_id = "thread"
    barrier = "barrier();"
    local_qualifier = "alignas(64) static thread_local"
    unroll = '_Pragma("unroll") '

    def render(self, program: Program) -> str:
        """The prelude, the header, and the body in braces."""
        lines = [f"{self.header(program)} {{", *self.body(program), "}", ""]
        return self.prelude(program) + "\n".join(lines)

    def body(self, program: Program) -> list[str]:
        """The function's statements, as indented lines."""
        return Writer(self, program).lines

    def prelude(self, program: Program) -> str:
        """The text before the function, such as includes and helpers."""
        return ""

    def header(self, program: Program) -> str:
        """The function's declaration, up to its opening brace."""
        parameters = ", ".join([*self.parameters(program), f"int {self.group_id}"])
        return f'extern "C" void {program.signature.name}({parameters})'

    def parameters(self, program: Program) -> list[str]:
        """The declarations of its buffers and then its variables, in the order of a launch."""
        signature = program.signature
        buffers = [self.buffer(each, each in signature.written) for each in signature.buffers]
        return buffers + [self.variable(*pair) for pair in variable_names(program).items()]

    def buffer(self, memory: UOp, written: bool) -> str:
        """Declares the parameter for a GLOBAL."""
        constness = "" if written else "const "
        return f"{constness}{self.type_names[memory.dtype]}* __restrict__ {self.name_of(memory)}"

    def variable(self, variable: UOp, name: str) -> str:
        """Declares the parameter for a DEFINE_VAR. An index is passed in 64 bits."""
        dtype = dtypes.int64 if variable.dtype is dtypes.index else variable.dtype
        return f"{self.type_names[dtype]} {name}"

    def name_of(self, memory: UOp) -> str:
        """The identifier of a GLOBAL, LOCAL or PRIVATE."""
        return f"{memory.op.name.lower()}{memory.arg.slot}"

    def local(self, memory: UOp, start: int) -> str:
        """Declares a LOCAL, which is `start` bytes in if all of them share one block.

        Each is declared once, in the function's outermost scope, before any other statement.
        """
        array = self.array(memory.dtype, self.name_of(memory), memory.arg.size)
        return f"{self.local_qualifier} {array}"

    def array(self, dtype: DType, name: str, size: int) -> str:
        """A statement that declares one thread's array: a PRIVATE, or the lanes of a vector."""
        return f"{self.type_names[dtype]} {name}[{size}];"

    def define(self, dtype: DType, name: str, value: str) -> str:
        """A statement that declares a scalar and gives it its value."""
        return f"{self.type_names[dtype]} {name} = {value};"

    def loop(self, dtype: DType, name: str, count: str) -> str:
        """The head of a loop from 0, up to its opening brace."""
        return f"for ({self.type_names[dtype]} {name} = 0; {name} < {count}; {name}++)"

    def literal(self, value: Scalar, dtype: DType) -> str:
        """A constant, which may be NaN or infinite, in a form that can be an operand."""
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
            dtypes.int64: self.int64_suffix,
            dtypes.uint64: f"u{self.int64_suffix}",
        }
        text = f"{float(value) if dtype.is_float else value!r}{suffixes.get(dtype, '')}"
        return f"({text})" if text.startswith("-") else text

    def cast(self, x: str, source: DType, target: DType) -> str:
        """Converts a value. A narrow float is cast only to and from float32, or to itself."""
        if source.is_float and target.is_int and target.itemsize < 8 and target is not dtypes.int32:
            # By way of a signed integer that holds the range, negative values wrap as in NumPy.
            through = dtypes.int64 if target is dtypes.uint32 else dtypes.int32
            return self.cast(self.cast(x, source, through), through, target)
        return f"({self.type_names[target]})({x})"

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        """The bits of `x` as another dtype of the same width."""
        return f"__builtin_bit_cast({self.type_names[target]}, {self.cast(x, source, source)})"

    def select(self, condition: str, if_true: str, if_false: str) -> str:
        """WHERE, and a load's gate. It must not evaluate a load that it does not choose."""
        return f"({condition} ? {if_true} : {if_false})"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """A float function: ABS, SQRT, the roundings, MULACC and the native transcendentals."""
        name = _FUNCTION_NAMES.get(op, op.name.lower()) + "f" * (dtype is dtypes.float32)
        return f"__builtin_{name}({', '.join(operands)})"

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        """Any elementwise op but CAST, BITCAST and WHERE. `dtype` is that of the operands.

        `wraps` is false for indices, which cannot overflow.
        """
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
        """An expression for one element. The caller applies the gate."""
        return f"{self.name_of(memory)}[{offset}]"

    def write(self, memory: UOp, offset: str, value: str) -> str:
        """A statement that stores one element. The caller applies the gate."""
        return f"{self.name_of(memory)}[{offset}] = {value};"

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str | None:
        """An aligned, contiguous LOAD into `array` or STORE from it; None to go lane by lane.

        Where the scalar `gate` is false it must touch no memory, and a LOAD must give zeros.
        """
        return None

    def expression(self, node: UOp, operands: Sequence[str]) -> str | None:
        """An elementwise op for which its `arg` allows something better; None for the usual."""
        return None

    def whole_vector(self, node: UOp, name: str, operands: Sequence[str]) -> str | None:
        """An elementwise op from arrays into the array `name`; None to go lane by lane."""
        return None

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        """A statement for an op that only some targets have. `name` is declared already."""
        if node.op is Ops.PREFETCH:
            return ""
        raise NotImplementedError(f"{type(self).__name__} cannot render {node.op.name}")


class CUDAFamilyRenderer(CFamilyRenderer):
    """For CUDA C++ and the languages that follow it, such as HIP.

    Its prelude must define `shared_memory`, `load_vector`, `store_vector` and `shuffle_xor`, and a
    function for each matrix unit and intrinsic, whose first argument takes any result; with
    `groups_can_wait`, also `publish` and `await_word`; with `async_copies`, `copy_async`,
    `commit_copies` and `wait_for_copies`; with `loads_matrices`, `load_matrices`.
    """

    group_id = "blockIdx.x"
    thread_id = "threadIdx.x"
    barrier = "__syncthreads();"

    def parameters(self, program: Program) -> list[str]:
        """A compiler may move the accesses of a restricted pointer across a barrier."""
        found, nodes = super().parameters(program), program.instructions
        if any(node.op is Ops.BARRIER for node in nodes):
            read = {node.src[0] for node in nodes if node.op is Ops.LOAD}
            for at in map(program.signature.buffers.index, read & program.signature.written):
                found[at] = found[at].replace(" __restrict__", "")
        return found

    def header(self, program: Program) -> str:
        return (
            f'extern "C" __global__ void __launch_bounds__({self.launch_bounds(program)})\n'
            f"{entry_name(program.signature.name)}({', '.join(self.parameters(program))})"
        )

    def launch_bounds(self, program: Program) -> str:
        """CUDA and HIP agree only on the first argument."""
        return str(program.signature.threads)

    def local(self, memory: UOp, start: int) -> str:
        pointer = f"{self.type_names[memory.dtype]}*"
        return f"{pointer} {self.name_of(memory)} = ({pointer})(shared_memory + {start});"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """By the library's name: the built-in sine and logarithm may be the chip's rough ones."""
        return super().function(op, dtype, operands).removeprefix("__builtin_")

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str:
        verb = "load" if access.op is Ops.LOAD else "store"
        return f"{verb}_vector({array}, {self.name_of(access.src[0])} + {offset}, {gate});"

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.SUBGROUP_XOR:
            return f"shuffle_xor({name}, {operands[0]}, {node.arg});"
        if node.op is Ops.PUBLISH:
            return f"publish({operands[0]} + {operands[1]}, {operands[2]});"
        if node.op is Ops.AWAIT:
            return f"await_word({name}, {operands[0]} + {operands[1]});"
        if node.op is Ops.COPY_ASYNC:
            source, offset, gate, local, place = operands
            return f"copy_async<{node.arg}>({local} + {place}, {source} + {offset}, {gate});"
        if node.op in (Ops.COPY_COMMIT, Ops.COPY_WAIT):
            return "commit_copies();" if node.arg is None else f"wait_for_copies<{node.arg}>();"
        if node.op is Ops.LOAD_MATRICES:
            address = f"{operands[0]} + {operands[1]}"
            return f"load_matrices<{int(node.arg.is_transposed)}>({name}, {address});"
        if node.op in (Ops.MMA, Ops.INTRINSIC):
            result = [] if node.dtype is dtypes.void else [name]
            return f"{node.arg.name}({', '.join([*result, *operands])});"
        return super().special(node, name, operands)

"""Programs in the Metal Shading Language. All that they call is in include/kernel.h or built in."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    TRANSCENDENTAL,
    CFamilyRenderer,
    CompileError,
    DType,
    Ops,
    Program,
    UOp,
    dtypes,
    entry_name,
    upper,
)
from loomgrad_metal.target import BUFFER_SLOTS

INCLUDE = '#include "kernel.h"\n'


class MetalRenderer(CFamilyRenderer):
    # bfloat16 is kept as its bits, since the language's own type needs macOS 14.
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        dtypes.bool: "bool", dtypes.float32: "float", dtypes.float16: "half",
        dtypes.bfloat16: "ushort", dtypes.int8: "char", dtypes.uint8: "uchar",
        dtypes.int16: "short", dtypes.uint16: "ushort", dtypes.int32: "int", dtypes.uint32: "uint",
        dtypes.int64: "long", dtypes.uint64: "ulong",
    }  # fmt: skip
    int64_suffix = "l"  # there is no long long
    group_id = "group_id"
    thread_id = "thread_id"
    barrier = "threadgroup_barrier(mem_flags::mem_threadgroup);"
    unroll = '_Pragma("clang loop unroll(full)") '

    def prelude(self, program: Program) -> str:
        return f"{INCLUDE}\n"

    def header(self, program: Program) -> str:
        signature = program.signature
        bound = self.parameters(program)[: len(signature.buffers)]
        bound += ["constant ulong* scalars"] * bool(signature.variables)
        if len(bound) > BUFFER_SLOTS:
            raise CompileError(
                f"{signature.name} needs {len(bound)} buffer arguments,"
                f" but Metal has {BUFFER_SLOTS}"
            )
        parameters = [f"{each} [[buffer({slot})]]" for slot, each in enumerate(bound)]
        if signature.local_bytes:
            parameters.append("threadgroup uint4* shared_memory [[threadgroup(0)]]")
        parameters.append(f"uint {self.group_id} [[threadgroup_position_in_grid]]")
        parameters.append(f"uint {self.thread_id} [[thread_position_in_threadgroup]]")
        most_threads = -(-signature.threads // 64) * 64  # whole SIMD groups on any GPU
        return (
            f"[[kernel, max_total_threads_per_threadgroup({most_threads})]]\n"
            f"void {entry_name(signature.name)}(\n    " + ",\n    ".join(parameters) + ")"
        )

    def body(self, program: Program) -> list[str]:
        declarations = self.parameters(program)[len(program.signature.buffers) :]
        scalars = [
            f"  {each} = *(constant {each.split()[0]}*)(scalars + {number});"
            for number, each in enumerate(declarations)
        ]
        return scalars + super().body(program)

    def buffer(self, memory: UOp, written: bool) -> str:
        constness = "" if written else "const "
        return f"{constness}device {self.type_names[memory.dtype]}* {self.name_of(memory)}"

    def local(self, memory: UOp, start: int) -> str:
        pointer = f"threadgroup {self.type_names[memory.dtype]}*"
        return f"{pointer} {self.name_of(memory)} = ({pointer})(shared_memory + {start // 16});"

    def cast(self, x: str, source: DType, target: DType) -> str:
        if source is not target and dtypes.bfloat16 in (source, target):
            return f"{'from' if source is dtypes.bfloat16 else 'to'}_bfloat16({x})"
        return super().cast(x, source, target)

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        if dtypes.bool in (source, target):  # which as_type refuses
            return self.cast(x, source, target)
        return f"as_type<{self.type_names[target]}>({self.cast(x, source, source)})"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """Functions are overloaded, so the name of C's double one serves."""
        call = super().function(op, dtypes.float64, operands).removeprefix("__builtin_")
        return f"precise::{call}" if op in TRANSCENDENTAL or op is Ops.SQRT else call

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        if op is Ops.REMAINDER:
            return f"remainder_of<{self.type_names[dtype]}>({', '.join(operands)})"
        return super().arithmetic(op, dtype, operands, wraps)

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str | None:
        memory, count = access.src[0], access.arg.lanes
        width = min(count & -count, 4, 16 // memory.dtype.itemsize)
        if width == 1 or memory.dtype is dtypes.bool:
            return None
        space = "device" if memory.op is Ops.GLOBAL else "threadgroup"
        verb, constness = ("load", "const ") if access.op is Ops.LOAD else ("store", "")
        pointer = f"{constness}{space} {self.type_names[memory.dtype]}{width}*"
        vectors = f"({pointer})({self.name_of(memory)} + {offset})"
        return f"{verb}_vectors<{count}, {width}>({array}, {vectors}, {gate});"

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.SUBGROUP_XOR:
            if node.shape:
                return (
                    f"shuffle_xor_lanes<{upper(node.shape[0])}>({name}, {operands[0]}, {node.arg});"
                )
            return f"{name} = shuffle_xor(decltype({name})({operands[0]}), {node.arg});"
        if node.op is Ops.MMA:
            return f"{node.arg.name}({name}, {', '.join(operands)});"
        return super().special(node, name, operands)

"""Programs as CUDA C++. All that they call is in include/kernel.cuh or built into NVRTC."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    CFamilyRenderer,
    DType,
    Ops,
    Program,
    Scalar,
    UOp,
    bits_of,
    dtypes,
    entry_name,
)

_OWN_FUNCTIONS = {
    Ops.SIGMOID: "sigmoid",
    Ops.TANH: "hyperbolic_tangent",
    Ops.MAX: "max_or_nan",
    Ops.MIN: "min_or_nan",
}


class CUDARenderer(CFamilyRenderer):
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        **CFamilyRenderer.type_names,
        dtypes.float16: "float16",
        dtypes.bfloat16: "bfloat16",
    }
    group_id = "blockIdx.x"
    thread_id = "threadIdx.x"
    barrier = "__syncthreads();"

    def prelude(self, program: Program) -> str:
        return '#include "kernel.cuh"\n\n'

    def header(self, program: Program) -> str:
        signature, parameters = program.signature, ", ".join(self.parameters(program))
        return (
            f'extern "C" __global__ void __launch_bounds__({signature.threads})\n'
            f"{entry_name(signature.name)}({parameters})"
        )

    def local(self, memory: UOp, start: int) -> str:
        pointer = f"{self.type_names[memory.dtype]}*"
        return f"{pointer} {self.name_of(memory)} = ({pointer})(shared_memory + {start});"

    def literal(self, value: Scalar, dtype: DType) -> str:
        if dtype.is_narrow_float:
            return f"{self.type_names[dtype]}{{{bits_of(value, dtype):#x}}}"
        return super().literal(value, dtype)

    def cast(self, x: str, source: DType, target: DType) -> str:
        if source.is_narrow_float:
            return f"widen({x})"
        if target.is_narrow_float:
            return f"narrow<{self.type_names[target]}>({x})"
        return super().cast(x, source, target)

    def bitcast(self, x: str, source: DType, target: DType) -> str:
        return f"bit_cast<{self.type_names[target]}, {self.type_names[source]}>({x})"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        return super().function(op, dtype, operands).removeprefix("__builtin_")

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        if dtype is dtypes.float32 and op in _OWN_FUNCTIONS:
            return f"{_OWN_FUNCTIONS[op]}({', '.join(operands)})"
        return super().arithmetic(op, dtype, operands, wraps)

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str:
        verb = "load" if access.op is Ops.LOAD else "store"
        return f"{verb}_vector({array}, {self.name_of(access.src[0])} + {offset}, {gate});"

    def whole_vector(self, node: UOp, name: str, operands: Sequence[str]) -> str | None:
        if node.op is Ops.CAST and node.dtype.is_narrow_float:
            return f"narrow_vector({name}, {operands[0]});"
        return None

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.SUBGROUP_XOR:
            return f"shuffle_xor({name}, {operands[0]}, {node.arg});"
        if node.op in (Ops.MMA, Ops.INTRINSIC):
            result = [] if node.dtype is dtypes.void else [name]
            return f"{node.arg.name}({', '.join([*result, *operands])});"
        return super().special(node, name, operands)

"""Programs as CUDA C++. All that they call is in include/kernel.cuh or built into NVRTC."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    APPROXIMATE,
    CUDAFamilyRenderer,
    DType,
    Ops,
    Program,
    Scalar,
    UOp,
    bits_of,
    dtypes,
)

_OWN_FUNCTIONS = {
    Ops.SIGMOID: "sigmoid",
    Ops.TANH: "hyperbolic_tangent",
    Ops.MAX: "max_or_nan",
    Ops.MIN: "min_or_nan",
}
_APPROXIMATIONS = {
    Ops.EXP2: "approx_exp2",
    Ops.LOG2: "approx_log2",
    Ops.SQRT: "approx_sqrt",
    Ops.FDIV: "approx_divide",
}


class CUDARenderer(CUDAFamilyRenderer):
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        **CUDAFamilyRenderer.type_names,
        dtypes.float16: "float16",
        dtypes.bfloat16: "bfloat16",
    }

    def prelude(self, program: Program) -> str:
        return '#include "kernel.cuh"\n\n'

    def launch_bounds(self, program: Program) -> str:
        threads = super().launch_bounds(program)
        return f"{threads}, {program.resident}" if program.resident > 1 else threads

    def body(self, program: Program) -> list[str]:
        return ["  await_earlier_kernels();", *self.statements(program)]

    def statements(self, program: Program) -> list[str]:
        return super().body(program)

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

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        if dtype is dtypes.float32 and op in _OWN_FUNCTIONS:
            return f"{_OWN_FUNCTIONS[op]}({', '.join(operands)})"
        return super().arithmetic(op, dtype, operands, wraps)

    def expression(self, node: UOp, operands: Sequence[str]) -> str | None:
        if node.op in _APPROXIMATIONS and node.arg == APPROXIMATE and node.dtype is dtypes.float32:
            return f"{_APPROXIMATIONS[node.op]}({', '.join(operands)})"
        return None

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.PREFETCH:
            return f"prefetch({operands[0]} + {operands[1]});"
        return super().special(node, name, operands)

    def whole_vector(self, node: UOp, name: str, operands: Sequence[str]) -> str | None:
        if node.op is Ops.CAST and node.dtype.is_narrow_float:
            return f"narrow_vector({name}, {operands[0]});"
        return None

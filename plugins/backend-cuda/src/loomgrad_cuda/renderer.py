"""Programs as CUDA C++. All that they call is in include/kernel.cuh or built into NVRTC."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import (
    FLUSHED,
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


class CUDARenderer(CUDAFamilyRenderer):
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        **CUDAFamilyRenderer.type_names,
        dtypes.float16: "float16",
        dtypes.bfloat16: "bfloat16",
    }

    def prelude(self, program: Program) -> str:
        return '#include "kernel.cuh"\n\n'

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
        is_flushed = node.op is Ops.EXP2 and node.arg == FLUSHED
        return f"approx_exp2({operands[0]})" if is_flushed else None

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.PREFETCH:
            return f"prefetch({operands[0]} + {operands[1]});"
        return super().special(node, name, operands)

    def whole_vector(self, node: UOp, name: str, operands: Sequence[str]) -> str | None:
        if node.op is Ops.CAST and node.dtype.is_narrow_float:
            return f"narrow_vector({name}, {operands[0]});"
        return None

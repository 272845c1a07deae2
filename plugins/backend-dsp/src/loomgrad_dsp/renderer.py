"""Programs as freestanding C++ for Hexagon."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import CFamilyRenderer, DType, Ops, Program, UOp, dtypes, entry_name
from loomgrad_dsp.hvx import with_vector_statements


class HexagonRenderer(CFamilyRenderer):
    """The text has the function for one group, and `entry`, which calls it for each in turn."""

    unroll = ""  # what is left to loops over lanes is scalar code, up to 128 times as long unrolled

    def render(self, program: Program) -> str:
        return super().render(with_vector_statements(program)) + self._entry(program)

    def prelude(self, program: Program) -> str:
        return '#include "kernel.h"\n'

    def header(self, program: Program) -> str:
        parameters = [*self.parameters(program), "char* __restrict__ scratchpad", "int group"]
        return f"static void {entry_name(program.signature.name)}({', '.join(parameters)})"

    def _entry(self, program: Program) -> str:
        """Each argument is at the start of a 64-bit word."""
        signature, arguments = program.signature, []
        for at, node in enumerate(signature.buffers + signature.variables):
            kind = self.type_names[dtypes.int64 if node.dtype is dtypes.index else node.dtype]
            is_buffer = node.op is Ops.GLOBAL
            word = f"*({'void*' if is_buffer else kind}*)(words + {at})"
            arguments.append(f"({kind}*)ALIGNED({word})" if is_buffer else word)
        call = ",\n      ".join([*arguments, "(char*)ALIGNED(scratchpad)", "group"])
        return (
            'extern "C" void entry(long long* words, char* scratchpad, int groups) {\n'
            "  for (int group = 0; group < groups; group++)\n"
            f"    {entry_name(signature.name)}(\n      {call});\n}}\n"
        )

    def local(self, memory: UOp, start: int) -> str:
        pointer = f"{self.type_names[memory.dtype]}*"
        return f"{pointer} {self.name_of(memory)} = ({pointer})(scratchpad + {start});"

    def array(self, dtype: DType, name: str, size: int) -> str:
        return "alignas(128) " * (size >= 32) + super().array(dtype, name, size)

    def arithmetic(self, op: Ops, dtype: DType, operands: Sequence[str], wraps: bool) -> str:
        """LLVM would make Hexagon's own maximum of `a < b ? b : a`, and that drops a NaN."""
        if dtype.is_float and op in (Ops.MAX, Ops.MIN):
            a, b = operands
            wins = self.arithmetic(Ops.CMPLT, dtype, (b, a) if op is Ops.MAX else (a, b), wraps)
            return self.select(f"({wins} || {a} != {a})", a, b)
        if dtype.is_float and op in (Ops.CMPLT, Ops.CMPLE):
            operands = [f"opaque({each})" for each in operands]
        return super().arithmetic(op, dtype, operands, wraps)

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        if op is Ops.ROUND:
            return f"round_to_even({operands[0]})"
        return super().function(op, dtype, operands)

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.INTRINSIC:
            return str(node.arg.name).format(*operands, result=name)
        return super().special(node, name, operands)

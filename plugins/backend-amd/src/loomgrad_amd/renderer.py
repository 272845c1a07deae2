"""Programs as HIP C++. All that they call is in include/kernel.h or built into hipRTC."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import CFamilyRenderer, DType, Ops, Program, UOp, dtypes, entry_name


class HIPRenderer(CFamilyRenderer):
    type_names = {  # noqa: RUF012 (the base declares it as a Mapping)
        **CFamilyRenderer.type_names,
        dtypes.float16: "_Float16",
        dtypes.bfloat16: "bfloat16",
    }
    group_id = "blockIdx.x"
    thread_id = "threadIdx.x"
    barrier = "__syncthreads();"

    def prelude(self, program: Program) -> str:
        return '#include "kernel.h"\n\n'

    def header(self, program: Program) -> str:
        signature, parameters = program.signature, ", ".join(self.parameters(program))
        return (
            f'extern "C" __global__ void __launch_bounds__({signature.threads})\n'
            f"{entry_name(signature.name)}({parameters})"
        )

    def local(self, memory: UOp, start: int) -> str:
        pointer = f"{self.type_names[memory.dtype]}*"
        return f"{pointer} {self.name_of(memory)} = ({pointer})(shared_memory + {start});"

    def function(self, op: Ops, dtype: DType, operands: Sequence[str]) -> str:
        """By the library's name: clang's own sine and logarithm are the chip's rough ones."""
        return super().function(op, dtype, operands).removeprefix("__builtin_")

    def move_vector(self, access: UOp, offset: str, array: str, gate: str) -> str:
        verb = "load" if access.op is Ops.LOAD else "store"
        return f"{verb}_vector({array}, {self.name_of(access.src[0])} + {offset}, {gate});"

    def special(self, node: UOp, name: str, operands: Sequence[str]) -> str:
        if node.op is Ops.SUBGROUP_XOR:
            return f"shuffle_xor({name}, {operands[0]}, {node.arg});"
        if node.op is Ops.MMA:
            return f"{node.arg.name}(&{name}, {', '.join(operands)});"
        return super().special(node, name, operands)

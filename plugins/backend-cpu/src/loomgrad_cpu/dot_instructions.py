"""Dot-product instructions (AMX, VNNI, `vdpbf16ps`, `pmaddwd`, `sdot`), and the choice of one.

Each multiplies the narrow elements of two 32-bit words, and adds the products to a 32-bit
accumulator.
"""

from __future__ import annotations

from typing import NamedTuple

from loomgrad.backend import TC, Contraction, DType, Target, UOp, dtypes, volume_hint
from loomgrad_cpu.target import Processor

_MAX_PADDING = 8  # AMX pays while padding multiplies its work by no more than this


class DotInstruction(NamedTuple):
    """An instruction for operands of dtypes `a` and `b`. Names are LLVM's."""

    feature: str
    intrinsic: str
    vector_bytes: int
    a: DType
    b: DType
    amx_size: int = 1
    """The rows, and the words in a row, of an AMX tile register; 1 for a vector instruction."""
    accumulates: bool = True
    shifts_a: bool = False
    """Whether signed bytes are passed as the unsigned `a + 128`, which needs compensation."""
    family: str = ""
    """The prefix of the processors' names on which it is fast, if it is not fast on all."""
    widened_by: str = ""
    """For one whose sums have 16 bits, the instruction that adds pairs of those. `b` has 7 bits."""

    @property
    def vnni_factor(self) -> int:
        """The number of elements in a 32-bit word."""
        return 4 // self.a.itemsize


_BF16, _I8, _U8, _I16 = dtypes.bfloat16, dtypes.int8, dtypes.uint8, dtypes.int16
BYTE_PAIRS, WORD_PAIRS = "x86.avx2.pmadd.ub.sw", "x86.avx2.pmadd.wd"  # each sums two products
_PAIRS_512 = "x86.avx512.pmaddw.d.512"
_SEVEN_BITS = 64  # the largest magnitude of which two products with a byte fit 16 bits

# The fastest first. None saturates.
INSTRUCTIONS = (
    DotInstruction("amx-bf16", "x86.tdpbf16ps", 64, _BF16, _BF16, amx_size=16),
    DotInstruction("amx-int8", "x86.tdpbssd", 64, _I8, _I8, amx_size=16),
    DotInstruction("amx-int8", "x86.tdpbsud", 64, _I8, _U8, amx_size=16),
    DotInstruction("amx-int8", "x86.tdpbusd", 64, _U8, _I8, amx_size=16),
    DotInstruction("amx-int8", "x86.tdpbuud", 64, _U8, _U8, amx_size=16),
    DotInstruction("avx512bf16", "x86.avx512bf16.dpbf16ps.512", 64, _BF16, _BF16, family="znver"),
    DotInstruction("avx512vnni", "x86.avx512.vpdpbusd.512", 64, _U8, _I8),
    DotInstruction("avx512vnni", "x86.avx512.vpdpbusd.512", 64, _I8, _I8, shifts_a=True),
    DotInstruction("avx512vnni", "x86.avx512.vpdpwssd.512", 64, _I16, _I16),
    DotInstruction("avx512bw", "x86.avx512.pmaddubs.w.512", 64, _U8, _I8, widened_by=_PAIRS_512),
    DotInstruction("avx512bw", _PAIRS_512, 64, _I16, _I16, accumulates=False),
    DotInstruction("avxvnni", "x86.avx512.vpdpbusd.256", 32, _U8, _I8),
    DotInstruction("avxvnni", "x86.avx512.vpdpbusd.256", 32, _I8, _I8, shifts_a=True),
    DotInstruction("avxvnni", "x86.avx512.vpdpwssd.256", 32, _I16, _I16),
    DotInstruction("avx2", BYTE_PAIRS, 32, _U8, _I8, widened_by=WORD_PAIRS),
    DotInstruction("avx2", WORD_PAIRS, 32, _I16, _I16, accumulates=False),
    DotInstruction("sse2", "x86.sse2.pmadd.wd", 16, _I16, _I16, accumulates=False),
    DotInstruction("dotprod", "aarch64.neon.sdot.v4i32.v16i8", 16, _I8, _I8),
    DotInstruction("dotprod", "aarch64.neon.udot.v4i32.v16i8", 16, _U8, _U8),
)


def instructions_of(target: Target) -> list[DotInstruction]:
    processor = Processor.of(target)
    return [
        instruction
        for instruction in INSTRUCTIONS
        if instruction.vector_bytes == target.vector_bytes
        and processor.has(instruction.feature)
        and processor.cpu.startswith(instruction.family)
    ]


def instruction_for(kernel: Contraction, target: Target) -> DotInstruction | None:
    total = kernel.product.dtype
    if not TC.value or total.itemsize != 4:
        return None
    for instruction in instructions_of(target):
        holds = _holds(instruction.a, kernel.a) and _holds(instruction.b, kernel.b)
        if holds and instruction.widened_by:
            holds = max(-kernel.b.vmin, kernel.b.vmax) <= _SEVEN_BITS
        if holds and instruction.a.is_float == total.is_float and _is_utilised(instruction, kernel):
            return instruction
    return None


def _holds(dtype: DType, operand: UOp) -> bool:
    """Whether `operand` fits `dtype`. Integers go by their bounds, not by their dtypes."""
    if dtype.is_float or operand.dtype.is_float:
        return operand.dtype is dtype
    return bool(dtype.min <= operand.vmin and operand.vmax <= dtype.max)


def _is_utilised(instruction: DotInstruction, kernel: Contraction) -> bool:
    filled = 1.0
    for ranges, step in (kernel.m, 1), (kernel.n, 1), (kernel.k, instruction.vnni_factor):
        filled *= min(1, volume_hint(ranges) / (step * instruction.amx_size))
    return filled * _MAX_PADDING >= 1

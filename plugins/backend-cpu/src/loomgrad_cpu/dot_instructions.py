"""The processors' dot instructions, and which of them suits a contraction.

Each multiplies two 32-bit words element by element, and adds all the products to a 32-bit sum.
"""

from __future__ import annotations

from typing import NamedTuple

from loomgrad.backend import TC, Contraction, DType, Target, UOp, dtypes, max_volume
from loomgrad_cpu.target import Processor

_EMPTIEST = 8  # a matrix instruction pays while one part in this many of its work is not padding


class DotUnit(NamedTuple):
    """`a` is in the rows' words, and `b` in the columns'. The names are LLVM's."""

    feature: str
    intrinsic: str
    vector_bytes: int
    a: DType
    b: DType
    side: int = 1
    """Above 1, it multiplies square matrices of words, in registers of their own."""
    accumulates: bool = True
    offsets_a: bool = False
    """Whether it wants unsigned bytes, and so is given `a + 128`."""
    family: str = ""
    """What the processor's name starts with, if the instruction is not fast on all that have it."""

    @property
    def group(self) -> int:
        """The elements in a word."""
        return 4 // self.a.itemsize


_BF16, _I8, _U8, _I16 = dtypes.bfloat16, dtypes.int8, dtypes.uint8, dtypes.int16

# The fastest first. None saturates.
UNITS = (
    DotUnit("amx-bf16", "x86.tdpbf16ps", 64, _BF16, _BF16, side=16),
    DotUnit("amx-int8", "x86.tdpbssd", 64, _I8, _I8, side=16),
    DotUnit("amx-int8", "x86.tdpbsud", 64, _I8, _U8, side=16),
    DotUnit("amx-int8", "x86.tdpbusd", 64, _U8, _I8, side=16),
    DotUnit("amx-int8", "x86.tdpbuud", 64, _U8, _U8, side=16),
    DotUnit("avx512bf16", "x86.avx512bf16.dpbf16ps.512", 64, _BF16, _BF16, family="znver"),
    DotUnit("avx512vnni", "x86.avx512.vpdpbusd.512", 64, _U8, _I8),
    DotUnit("avx512vnni", "x86.avx512.vpdpbusd.512", 64, _I8, _I8, offsets_a=True),
    DotUnit("avx512vnni", "x86.avx512.vpdpwssd.512", 64, _I16, _I16),
    DotUnit("avx512bw", "x86.avx512.pmaddw.d.512", 64, _I16, _I16, accumulates=False),
    DotUnit("avxvnni", "x86.avx512.vpdpbusd.256", 32, _U8, _I8),
    DotUnit("avxvnni", "x86.avx512.vpdpbusd.256", 32, _I8, _I8, offsets_a=True),
    DotUnit("avxvnni", "x86.avx512.vpdpwssd.256", 32, _I16, _I16),
    DotUnit("avx2", "x86.avx2.pmadd.wd", 32, _I16, _I16, accumulates=False),
    DotUnit("sse2", "x86.sse2.pmadd.wd", 16, _I16, _I16, accumulates=False),
    DotUnit("dotprod", "aarch64.neon.sdot.v4i32.v16i8", 16, _I8, _I8),
    DotUnit("dotprod", "aarch64.neon.udot.v4i32.v16i8", 16, _U8, _U8),
)


def units_of(target: Target) -> list[DotUnit]:
    processor = Processor.of(target)
    return [
        unit
        for unit in UNITS
        if unit.vector_bytes == target.vector_bytes
        and processor.has(unit.feature)
        and processor.cpu.startswith(unit.family)
    ]


def unit_for(kernel: Contraction, target: Target) -> DotUnit | None:
    total = kernel.product.dtype
    if not TC.value or total.itemsize != 4:
        return None
    for unit in units_of(target):
        holds = _holds(unit.a, kernel.a) and _holds(unit.b, kernel.b)
        if holds and unit.a.is_float == total.is_float and _fills(unit, kernel):
            return unit
    return None


def _holds(dtype: DType, operand: UOp) -> bool:
    """Integers go by their bounds, so bytes less a zero point count as 16 bits."""
    if dtype.is_float or operand.dtype.is_float:
        return operand.dtype is dtype
    return bool(dtype.min <= operand.vmin and operand.vmax <= dtype.max)


def _fills(unit: DotUnit, kernel: Contraction) -> bool:
    filled = 1.0
    for ranges, step in (kernel.m, 1), (kernel.n, 1), (kernel.k, unit.group):
        filled *= min(1, max_volume(ranges) / (step * unit.side))
    return filled * _EMPTIEST >= 1

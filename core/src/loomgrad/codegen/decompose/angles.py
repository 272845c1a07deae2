"""Payne and Hanek's range reduction, for the sine of a float32 of any size.

Both forms give x/π less its nearest integer n, or the same of x/π + 1/2 for a cosine, and an int32
whose sign bit says whether the sine of that rest must be negated.
"""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

_TURNS_PER_RADIAN, _BITS = 0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE, 202
_F32, _I32, _U32 = dtypes.float32, dtypes.int32, dtypes.uint32


def half_turns_in_doubles(x: UOp, is_cosine: bool) -> tuple[UOp, UOp]:
    """Each 28-bit piece of 1/2π times x is exact in float64, so whole turns drop out exactly."""
    wide = x.cast(dtypes.float64)
    pieces = [
        (_TURNS_PER_RADIAN >> low & (1 << 28) - 1) * 2.0 ** (low - _BITS)
        for low in range(172, 0, -28)
    ]
    fractions = [wide * piece - (wide * piece).alu(Ops.ROUND) for piece in pieces]
    half_turns = sum(fractions[1:], fractions[0]) * 2 + 0.5 * is_cosine
    whole = half_turns.alu(Ops.ROUND)
    return half_turns - whole, whole.cast(_I32) << 31


def half_turns_in_words(x: UOp, is_cosine: bool) -> tuple[UOp, UOp]:
    """The mantissa times the 96 bits of 1/2π that its exponent leaves after the point."""
    bits = x.bitcast(_U32)
    mantissa = bits & 0x7FFFFF | 0x800000
    start = (bits >> 23 & 255).maximum(86) - 86  # of those bits, after two words of zeros
    table = [_TURNS_PER_RADIAN << 256 >> _BITS + 288 - 32 * at & 0xFFFFFFFF for at in range(9)]
    words = [_looked_up(table[at : at + 6], start >> 5) for at in range(4)]
    left, right = start & 31, 31 - (start & 31)
    first, second, third = (words[at] << left | words[at + 1] >> 1 >> right for at in range(3))
    low = mantissa * second + (carried := _high_word(mantissa, third))
    high = mantissa * first + _high_word(mantissa, second) + (low < carried).cast(_U32)
    high += is_cosine << 30
    upper, lower = (high << 1 | low >> 31).bitcast(_I32).cast(_F32), (low << 1).cast(_F32)
    sign = (high + (1 << 30) ^ (0 if is_cosine else bits)) & 1 << 31
    return (upper + lower * 2.0**-32) * 2.0**-32 + (x - x), sign.bitcast(_I32)


def _looked_up(table: list[int], index: UOp) -> UOp:
    found = index.const_like(table[0])
    for at, word in enumerate(table[1:], 1):
        found = index.eq(at).where(index.const_like(word), found)
    return found


def _high_word(mantissa: UOp, word: UOp) -> UOp:
    """That of their product, from products of halves."""
    (a, b), (c, d) = ((each >> 16, each & 0xFFFF) for each in (mantissa, word))
    middle = b * c + (b * d >> 16)
    return a * c + (middle >> 16) + (a * d + (middle & 0xFFFF) >> 16)

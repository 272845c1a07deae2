"""Floats narrower than float32: arithmetic in float32, and storage as bits where not native."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from loomgrad.dtype import DType, dtypes, unsigned_of
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ALU, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat

widening_rules = PatternMatcher()
_NARROW = [dtype for dtype in dtypes.floats if dtype.is_narrow_float]
_F32, _U32 = dtypes.float32, dtypes.uint32


@widening_rules.rule(
    UPat(ALU - {Ops.WHERE}, src=(UPat(dtype=_NARROW),), allow_any_len=True, name="node")
)
def compute_in_float32(node: UOp) -> UOp:
    """float32 has enough bits that rounding its result again gives the correctly rounded one."""
    first, *others = (source.cast(_F32) for source in node.src)
    return first.alu(node.op, *others).cast(node.dtype)


@widening_rules.rule(
    UPat(Ops.CAST, _NARROW, (UPat.var("x"),), name="node"),
    UPat(Ops.CAST, src=(UPat.var("x", _NARROW),), name="node"),
)
def cast_through_float32(node: UOp, x: UOp) -> UOp | None:
    """Narrow floats convert by way of float32, which rounds to odd so as not to round twice."""
    if _F32 in (node.dtype, x.dtype):
        return None
    middle = x.cast(_F32)
    if x.dtype is dtypes.float64:
        back, bits = middle.cast(x.dtype), middle.bitcast(_U32)
        truncated = bits - (x.alu(Ops.ABS) < back.alu(Ops.ABS)).cast(_U32)
        middle = (truncated | ((back < x) | (x < back)).cast(_U32)).bitcast(_F32)
    return middle.cast(node.dtype)


def emulate(root: UOp, target: Target) -> UOp:
    """`root` with each value of an emulated dtype replaced by its bits."""
    emulated = target.emulated_dtypes
    done: dict[UOp, UOp] = {}
    for node in root.toposort():
        src = tuple(done[source] for source in node.src)
        if node.op is Ops.CAST and node.src[0].dtype in emulated:
            done[node] = _decode(src[0], node.src[0].dtype)
        elif node.dtype not in emulated:
            done[node] = (
                src[0].bitcast(node.dtype) if node.op is Ops.BITCAST else node.with_src(*src)
            )
        elif node.op is Ops.CAST:
            done[node] = _encode(src[0], node.dtype)
        elif node.op is Ops.CONST:
            done[node] = UOp.const(unsigned_of(node.dtype), bits_of(node.arg, node.dtype))
        elif node.op is Ops.BITCAST:
            done[node] = src[0].bitcast(unsigned_of(node.dtype))
        else:
            done[node] = node.replace(dtype=unsigned_of(node.dtype), src=src)
    return done[root]


def bits_of(value: float, dtype: DType) -> int:
    if dtype is dtypes.bfloat16 and not math.isnan(value):  # without loading ml_dtypes
        return int(np.float32(dtype.convert(value)).view(np.uint32)) >> 16
    return int(np.array(value, dtype.numpy).view(unsigned_of(dtype).numpy))


class _Format(NamedTuple):
    """A narrow float's encoding. Its codes leave out the sign bit."""

    bias: int
    largest: int
    overflow: int
    nan: int


_FORMATS = {
    dtypes.float16: _Format(15, 0x7BFF, 0x7C00, 0x7E00),
    dtypes.fp8e5m2: _Format(15, 0x7B, 0x7C, 0x7E),
    dtypes.fp8e4m3: _Format(7, 0x7E, 0x7F, 0x7F),
    dtypes.fp8e5m2fnuz: _Format(16, 0x7F, 0x80, 0x80),  # the code of -0 is their one NaN
    dtypes.fp8e4m3fnuz: _Format(8, 0x7F, 0x80, 0x80),
}


def _round_off(bits: UOp, count: int) -> UOp:
    """Drops the low bits, rounding to nearest with ties to even."""
    return (bits + ((1 << count - 1) - 1) + ((bits >> count) & 1)) >> count


def _encode(x: UOp, dtype: DType) -> UOp:
    bits = x.bitcast(_U32)
    if dtype is dtypes.bfloat16:
        return x.ne(x).where(0x7FC0, _round_off(bits, 16)).cast(dtypes.uint16)
    form, mantissa, sign_bit = _FORMATS[dtype], dtype.mantissa_bits, 8 * dtype.itemsize - 1
    size = x.alu(Ops.ABS)
    normal = _round_off(size.bitcast(_U32), 23 - mantissa) - ((127 - form.bias) << mantissa)
    # Adding a float whose last place is the smallest subnormal makes the adder do the rounding.
    anchor = UOp.const(_F32, 2.0 ** (24 - form.bias - mantissa))
    subnormal = (size + anchor).bitcast(_U32) - bits_of(anchor.arg, _F32)
    code = (size < 2.0 ** (1 - form.bias)).where(subnormal, normal)
    code = x.ne(x).where(form.nan, (code > form.largest).where(form.overflow, code))
    signed = code | (bits >> 31 << sign_bit)
    return (code.eq(0).where(0, signed) if form.nan >> sign_bit else signed).cast(
        unsigned_of(dtype)
    )


def _decode(stored: UOp, dtype: DType) -> UOp:
    bits = stored.cast(_U32)
    if dtype is dtypes.bfloat16:
        return (bits << 16).bitcast(_F32)
    form, mantissa, sign_bit = _FORMATS[dtype], dtype.mantissa_bits, 8 * dtype.itemsize - 1
    code = bits & ((1 << sign_bit) - 1)
    normal = ((code << 23 - mantissa) + ((127 - form.bias) << 23)).bitcast(_F32)
    subnormal = code.cast(dtypes.int32).cast(_F32) * 2.0 ** (1 - form.bias - mantissa)
    size = (code < 1 << mantissa).where(subnormal, normal)
    size = (bits.eq(form.nan) | (code > form.largest)).where(float("nan"), size)
    if form.overflow != form.nan:
        size = code.eq(form.overflow).where(float("inf"), size)
    return (size.bitcast(_U32) | (bits >> sign_bit << 31)).bitcast(_F32)

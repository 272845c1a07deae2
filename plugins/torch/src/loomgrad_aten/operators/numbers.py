"""Elementwise operators on the parts of a float and the factors of an integer."""

from __future__ import annotations

import math
from typing import Any

from loomgrad import Tensor, dtypes, scan
from loomgrad_aten.dtypes import widened, working
from loomgrad_aten.operators.pointwise import operand, pointwise
from loomgrad_aten.table import Out, aten, lowers

_BITS = {2: dtypes.int16, 4: dtypes.int32, 8: dtypes.int64}


@lowers(aten.nextafter)
def _nextafter(out: Out, x: Any, towards: Any) -> Tensor:
    x, towards = (operand(each, out.dtype, out.device) for each in (x, towards))
    bits = x.eq(0).where(x.copysign(towards), x).bitcast(_BITS[out.dtype.itemsize])
    grows = ((towards > x) == (x > 0)) | x.eq(0)
    moved = grows.where(bits + 1, bits - 1).bitcast(out.dtype)
    found: Tensor = (x.isnan() | towards.isnan()).where(
        math.nan, (x == towards).where(towards, moved)
    )
    return found


@lowers(aten.frexp)
def _frexp(out: Out, x: Tensor) -> tuple[Tensor, Tensor]:
    kind, width = (x := widened(x)).dtype, x.dtype.mantissa_bits
    field = (1 << (8 * kind.itemsize - 1 - width)) - 1
    half = field // 2 - 1  # the exponent field of 0.5
    is_subnormal = x.abs() < 2.0**-half
    bits = is_subnormal.where(x * 2.0**width, x).bitcast(_BITS[kind.itemsize])
    exponent = ((bits >> width) & field).int() - is_subnormal.where(half + width, half)
    mantissa = ((bits & ~(field << width)) | (half << width)).bitcast(kind)
    is_split = x.isfinite() & x.ne(0)
    return is_split.where(mantissa, x), is_split.where(exponent, 0)


@pointwise(aten.angle)
def _angle(x: Tensor) -> Tensor:
    return x.isnan().where(x, (x < 0).where(x.const_like(math.pi), 0))


@pointwise(aten.gcd, operands=2)
def _gcd(a: Tensor, b: Tensor) -> Tensor:
    """Euclid's algorithm, for as many steps as Fibonacci's numbers need."""

    def step(pair: tuple[Tensor, Tensor], _: None) -> Any:
        a, b = pair
        return (b.eq(0).where(a, b), b.eq(0).where(b, a.fmod(b))), None

    shape = (a + b).shape
    start = a.abs().expand(shape), b.abs().expand(shape)
    found: Tensor = scan(step, start, length=12 * a.dtype.itemsize + 2)[0][0]
    return found


@pointwise(aten.lcm, operands=2)
def _lcm(a: Tensor, b: Tensor) -> Tensor:
    common = _gcd(a, b)
    return common.eq(0).where(0, (a.idiv(common) * b).abs())


@lowers(aten.ldexp)
def _ldexp(out: Out, x: Tensor, exponent: Tensor) -> Tensor:
    """In three factors, since one may overflow where the result does not."""
    x, exponent = (operand(each, working(out.dtype), out.device) for each in (x, exponent))
    most = 126 if x.dtype is dtypes.float32 else 1022
    third = (exponent / 3).trunc().clamp(-most, most)
    found: Tensor = x * third.exp2() * third.exp2() * (exponent - third * 2).exp2()
    return found

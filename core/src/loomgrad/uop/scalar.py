"""What each elementwise op means, on Python scalars."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from loomgrad.dtype import DType, Scalar
from loomgrad.uop.opcodes import Ops


def truncating_divide(a: int, b: int) -> int:
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def truncating_remainder(a: int, b: int) -> int:
    return 0 if b == 0 else a - b * truncating_divide(a, b)


def _ieee(function: Callable[..., Any]) -> Callable[..., float]:
    """`function` giving NaN and infinity where Python's own would raise."""

    def apply(*operands: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(*map(np.float64, operands)))

    return apply


MEANINGS: dict[Ops, Callable[..., Any]] = {
    Ops.CAST: lambda x: x,
    Ops.NEG: operator.neg,
    Ops.ABS: abs,
    Ops.RECIP: _ieee(np.reciprocal),
    Ops.SQRT: _ieee(np.sqrt),
    Ops.TRUNC: _ieee(np.trunc),
    Ops.FLOOR: _ieee(np.floor),
    Ops.ROUND: _ieee(np.rint),
    Ops.EXP: _ieee(np.exp),
    Ops.EXP2: _ieee(np.exp2),
    Ops.LOG: _ieee(np.log),
    Ops.LOG2: _ieee(np.log2),
    Ops.SIN: _ieee(np.sin),
    Ops.COS: _ieee(np.cos),
    Ops.ATAN: math.atan,
    Ops.TANH: math.tanh,
    Ops.SIGMOID: _ieee(lambda x: 1 / (1 + np.exp(-x))),
    Ops.ERF: math.erf,
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.FDIV: _ieee(np.divide),
    Ops.POW: _ieee(np.power),
    Ops.FMOD: _ieee(np.fmod),
    Ops.LOGADDEXP: _ieee(np.logaddexp),
    Ops.MAX: lambda a, b: a if a > b or a != a else b,
    Ops.MIN: lambda a, b: a if a < b or a != a else b,
    Ops.IDIV: truncating_divide,
    Ops.QUOTIENT: truncating_divide,
    Ops.MOD: truncating_remainder,
    Ops.REMAINDER: truncating_remainder,
    Ops.FLOORDIV: lambda a, b: a // b if b else 0,
    Ops.FLOORMOD: lambda a, b: a % b if b else 0,
    Ops.AND: operator.and_,
    Ops.OR: operator.or_,
    Ops.XOR: operator.xor,
    Ops.SHL: lambda a, b: a << (b & 63),
    Ops.SHR: lambda a, b: a >> (b & 63),
    Ops.CMPLT: operator.lt,
    Ops.CMPLE: operator.le,
    Ops.CMPEQ: operator.eq,
    Ops.CMPNE: operator.ne,
    Ops.WHERE: lambda condition, a, b: a if condition else b,
    Ops.MULACC: lambda a, b, c: a * b + c,
}


def apply_op(op: Ops, dtype: DType, *operands: Scalar) -> Scalar:
    """The result of `op`, rounded or wrapped to `dtype`."""
    return dtype.convert(MEANINGS[op](*operands))


def reinterpret(value: Scalar, source: DType, target: DType) -> Scalar:
    """The `target` value that has the bits of `value`."""
    return target.convert(np.array(value, source.numpy).view(target.numpy).item())


def identity_of(op: Ops, dtype: DType) -> Scalar:
    """The value that a reduction by `op` starts from."""
    extremes = {Ops.MAX: dtype.min, Ops.LOGADDEXP: dtype.min, Ops.MIN: dtype.max}
    return {Ops.ADD: 0, Ops.MUL: 1, **extremes}[op]

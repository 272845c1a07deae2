"""What each elementwise op of a program does, on NumPy arrays of the operands' own dtype."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from loomgrad.backend import Ops

_erf = np.vectorize(math.erf, otypes=[np.float64])

MEANINGS: dict[Ops, Callable[..., Any]] = {
    Ops.CAST: np.asarray,
    Ops.NEG: np.negative,
    Ops.ABS: np.abs,
    Ops.RECIP: np.reciprocal,
    Ops.SQRT: np.sqrt,
    Ops.TRUNC: np.trunc,
    Ops.FLOOR: np.floor,
    Ops.ROUND: np.rint,
    Ops.EXP: np.exp,
    Ops.EXP2: np.exp2,
    Ops.LOG: np.log,
    Ops.LOG2: np.log2,
    Ops.SIN: np.sin,
    Ops.COS: np.cos,
    Ops.ATAN: np.arctan,
    Ops.TANH: np.tanh,
    Ops.SIGMOID: lambda x: 1 / (1 + np.exp(-x.astype(np.float64))),
    Ops.ERF: _erf,
    Ops.ADD: np.add,
    Ops.SUB: np.subtract,
    Ops.MUL: np.multiply,
    Ops.FDIV: np.divide,
    Ops.POW: lambda a, b: np.power(*map(np.array, np.broadcast_arrays(a, b))),  # never as a sqrt
    Ops.FMOD: np.fmod,
    Ops.MAX: np.maximum,
    Ops.MIN: np.minimum,
    Ops.QUOTIENT: lambda a, b: (a - np.fmod(a, b)) // b,
    Ops.REMAINDER: np.fmod,
    Ops.AND: np.bitwise_and,
    Ops.OR: np.bitwise_or,
    Ops.XOR: np.bitwise_xor,
    Ops.SHL: np.left_shift,
    Ops.SHR: np.right_shift,
    Ops.CMPLT: np.less,
    Ops.CMPLE: np.less_equal,
    Ops.CMPEQ: np.equal,
    Ops.CMPNE: np.not_equal,
    Ops.WHERE: np.where,
    Ops.MULACC: lambda a, b, c: a * b + c,
}

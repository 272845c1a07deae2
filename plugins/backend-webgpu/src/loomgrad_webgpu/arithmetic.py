"""Scalar expressions in WGSL. An operand is a name, a literal or a call, and needs no brackets.

An 8- or 16-bit integer is held in 32 bits, within its own range. Float operands go through
`left` and `right`, for which see library.wgsl.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from loomgrad.backend import DType, Ops, Scalar, bits_of, dtypes

_INFIX = {
    Ops.ADD: "+", Ops.SUB: "-", Ops.MUL: "*", Ops.FDIV: "/", Ops.QUOTIENT: "/", Ops.REMAINDER: "%",
    Ops.AND: "&", Ops.OR: "|", Ops.XOR: "^", Ops.SHL: "<<", Ops.SHR: ">>",
    Ops.CMPLT: "<", Ops.CMPLE: "<=", Ops.CMPEQ: "==", Ops.CMPNE: "!=",
}  # fmt: skip
_FLOAT_FUNCTIONS = {
    Ops.ABS: "abs", Ops.TRUNC: "trunc", Ops.FLOOR: "floor", Ops.ROUND: "round", Ops.MULACC: "fma",
    Ops.MAX: "max_or_nan", Ops.MIN: "min_or_nan", Ops.SQRT: "square_root", Ops.FDIV: "divide",
    Ops.SIN: "sine", Ops.COS: "cosine", Ops.POW: "power", Ops.FMOD: "float_remainder",
}  # fmt: skip
_MAY_OVERFLOW = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.SHL, Ops.QUOTIENT)
_SUFFIXES = {"i32": "i", "u32": "u", "i64": "li", "u64": "lu"}


def type_name(dtype: DType) -> str:
    if dtype is dtypes.bool:
        return "bool"
    letter = "f" if dtype.is_float else "u" if dtypes.is_unsigned(dtype) else "i"
    return f"{letter}{max(32, 8 * dtype.itemsize)}"


def literal(value: Scalar, dtype: DType) -> str:
    if dtype is dtypes.bool:
        return "true" if value else "false"
    if dtype.is_float:
        bits = bits_of(value, dtype)
        if bits and not 2.0**-126 <= abs(value) < math.inf:
            return f"from_bits({bits:#x}u)"
        text = f"{float(value)!r}f"
    elif value < 0 and value == dtype.min:  # its magnitude alone would not fit
        text = f"{literal(value + 1, dtype)} - 1"
    else:
        text = f"{int(value)}{_SUFFIXES[type_name(dtype)]}"
    return f"({text})" if "-" in text else text


def _wrap(x: str, dtype: DType) -> str:
    """A 32-bit value, brought into the range of a narrower dtype."""
    return f"extractBits({x}, 0u, {8 * dtype.itemsize}u)" if dtype.itemsize < 4 else x


def cast(x: str, source: DType, target: DType) -> str:
    name = type_name(target)
    if source is dtypes.bool:
        return f"select({literal(0, target)}, {literal(1, target)}, {x})"
    if source.is_float and target.is_int:
        # By way of a signed integer, negative values wrap as in NumPy.
        signed = f"{name}(i{name[1:]}(left({x})))"
        if name[0] == "u" and target.itemsize >= 4:
            return f"select({name}(left({x})), {signed}, {x} < 0.0)"
        return _wrap(signed, target)
    if source.is_int and target.is_int and (source.itemsize == 8) != (target.itemsize == 8):
        x = f"{type_name(source)[0]}{name[1:]}({x})"  # the width changes before the signedness
        if x.startswith("i64("):
            # Mesa 22 gets i64(x) < 2 wrong, so it must not see that the value was widened.
            x = f"({x} ^ i64(arguments.zeros.x))"
    converted = x if type_name(source) == name else f"{name}({x})"
    fits = target.min <= source.min and source.max <= target.max
    return converted if fits else _wrap(converted, target)


def bitcast(x: str, source: DType, target: DType) -> str:
    if source.is_int and target.is_int:
        return cast(x, source, target)
    return f"bitcast<{type_name(target)}>({x})"


def float_operation(op: Ops, operands: Sequence[str], exact_division: bool) -> str:
    a, b = operands[0], operands[-1]
    if op is Ops.NEG:
        return f"negative({a})"
    if op is Ops.CMPNE:  # `!=` is false for NaN
        return f"is_nan({a})" if a == b else f"!(left({a}) == right({b}))"
    if op is Ops.SQRT and exact_division:
        return f"sqrt(left({a}))"
    if op in _INFIX and (op is not Ops.FDIV or exact_division):
        return f"left({a}) {_INFIX[op]} right({b})"
    return f"{_FLOAT_FUNCTIONS[op]}({', '.join(operands)})"


def integer_operation(op: Ops, dtype: DType, operands: Sequence[str]) -> str:
    """`dtype` is that of the operands, which may also be bools."""
    a, b = operands[0], operands[-1]
    if op in (Ops.MAX, Ops.MIN):
        return f"{op.name.lower()}({a}, {b})"
    if op is Ops.NEG:
        return integer_operation(Ops.SUB, dtype, (literal(0, dtype), a))
    if op is Ops.MULACC:
        return _wrap(f"{a} * {operands[1]} + {b}", dtype)
    if op is Ops.REMAINDER:
        # Apple's compiler gets (x >> 16) % 3 wrong, so it must not see how the dividend was made.
        a = f"({a} ^ {type_name(dtype)}(arguments.zeros.x))"
        if dtype.min < 0:  # Vulkan leaves `%` undefined below zero
            return f"{a} - {a} / {b} * {b}"
    if op is Ops.XOR and dtype is dtypes.bool:
        return f"{a} != {b}"
    text = f"{a} {_INFIX[op]} {f'u32({b})' if op in (Ops.SHL, Ops.SHR) else b}"
    return _wrap(text, dtype) if op in _MAY_OVERFLOW else text

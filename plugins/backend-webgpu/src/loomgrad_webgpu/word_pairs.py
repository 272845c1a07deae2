"""64-bit integers on an adapter that has none, as calls of the functions in word_pairs.wgsl."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from loomgrad.backend import DType, Ops, Scalar, dtypes
from loomgrad_webgpu import arithmetic

TYPE = "Pair"
LIBRARY = Path(__file__).with_suffix(".wgsl").read_text()
DIVISION_ITERATIONS = 65

_OPERATIONS = {
    Ops.ADD: "pair_add({a}, {b})",
    Ops.SUB: "pair_sub({a}, {b})",
    Ops.NEG: "pair_sub(Pair(), {a})",
    Ops.MUL: "pair_mul({a}, {b})",
    Ops.MULACC: "pair_add(pair_mul({a}, {middle}), {b})",
    Ops.QUOTIENT: "pair_divide({a}, {b}, {signed}).xy",
    Ops.REMAINDER: "pair_divide({a}, {b}, {signed}).zw",
    Ops.AND: "{a} & {b}",
    Ops.OR: "{a} | {b}",
    Ops.XOR: "{a} ^ {b}",
    Ops.SHL: "pair_shift_left({a}, {b}.x)",
    Ops.SHR: "pair_shift_right({a}, {b}.x, {signed})",
    Ops.CMPEQ: "all({a} == {b})",
    Ops.CMPNE: "any({a} != {b})",
    Ops.CMPLT: "pair_less({a}, {b}, {signed})",
    Ops.CMPLE: "!pair_less({b}, {a}, {signed})",
    Ops.MAX: "select({a}, {b}, pair_less({a}, {b}, {signed}))",
    Ops.MIN: "select({b}, {a}, pair_less({a}, {b}, {signed}))",
}


def _is_signed(dtype: DType) -> str:
    return arithmetic.literal(dtype.min < 0, dtypes.bool)


def literal(value: Scalar) -> str:
    high, low = divmod(int(value) % 2**64, 2**32)
    return f"Pair({low:#x}u, {high:#x}u)"


def operation(op: Ops, dtype: DType, operands: Sequence[str]) -> str:
    a, middle, b = operands[0], operands[len(operands) // 2], operands[-1]
    return _OPERATIONS[op].format(a=a, middle=middle, b=b, signed=_is_signed(dtype))


def cast(x: str, source: DType, target: DType) -> str:
    """At least one of the dtypes has 64 bits."""
    if source.is_float:
        return f"pair_from_float(left({x}))"
    if target.is_float:
        return f"pair_to_float({x}, {_is_signed(source)})"
    if source.itemsize < 8:
        return f"pair_from_word({arithmetic.cast(x, source, dtypes.uint32)}, {_is_signed(source)})"
    return x if target.itemsize == 8 else arithmetic.cast(f"{x}.x", dtypes.uint32, target)

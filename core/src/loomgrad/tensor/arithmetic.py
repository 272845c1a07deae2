"""Arithmetic on pairs of elements."""

from __future__ import annotations

import math
import operator
from typing import Self

import numpy as np

from loomgrad.dtype import (
    Scalar,
    accumulator_of,
    dtypes,
)
from loomgrad.tensor.promotion import Operand, Promotion
from loomgrad.uop import tensors
from loomgrad.uop.node import UOp
from loomgrad.uop.op import COMPARISON, Ops

_LARGEST_MULTIPLIED_POWER = 8


class Arithmetic(Promotion):
    def _binary(self, op: Ops, x: Operand, reverse: bool = False) -> Self:
        is_rounded = op in COMPARISON and self.dtype.is_narrow_float and isinstance(x, int | float)
        if is_rounded and math.isfinite(stored := self.dtype.convert(x)):  # type: ignore[arg-type]
            x = stored  # so that an element which was set to a scalar equals it, as in PyTorch
        return self._apply(lambda a, b: a.alu(op, b), x, reverse=reverse)

    def _bitwise(self, op: Ops, x: Operand, reverse: bool) -> Self:
        a, b = self._pair(x, reverse)
        if a.dtype.is_float:
            raise RuntimeError(f"bitwise operations need integers or bools, not {a.dtype.name}")
        return self._derive(a.alu(op, b), x)

    def _pair(self, x: Operand, reverse: bool) -> list[UOp]:
        return self._promote(x, self) if reverse else self._promote(self, x)

    def add(self, x: Operand, reverse: bool = False) -> Self:
        """The sum.

        >>> Tensor([1, 2]).add(10).tolist()
        [11, 12]
        """
        return self._binary(Ops.ADD, x, reverse)

    def sub(self, x: Operand, reverse: bool = False) -> Self:
        """The difference.

        >>> Tensor([1, 2]).sub(10, reverse=True).tolist()
        [9, 8]
        """
        return self._binary(Ops.SUB, x, reverse)

    def mul(self, x: Operand, reverse: bool = False) -> Self:
        """The product.

        >>> Tensor([1, 2]).mul(0.5).tolist()
        [0.5, 1.0]
        """
        return self._binary(Ops.MUL, x, reverse)

    def div(self, x: Operand, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """The quotient: a float, or rounded by "trunc" or "floor". Integers over 0 then give 0.

        >>> Tensor([-7, 7]).div(2).tolist()
        [-3.5, 3.5]
        """
        if rounding_mode not in (None, "trunc", "floor"):
            raise RuntimeError(f"rounding_mode is 'trunc', 'floor' or None, not {rounding_mode!r}")
        if rounding_mode is None:
            return self._apply(operator.truediv, x, reverse=reverse, to_float=True)
        floor = rounding_mode == "floor"
        return self._apply(lambda a, b: _divide(a, b, floor)[0], x, reverse=reverse)

    def idiv(self, x: Operand, reverse: bool = False) -> Self:
        """The quotient, rounded toward zero.

        >>> Tensor([-7, 7]).idiv(2).tolist()
        [-3, 3]
        """
        return self.div(x, reverse, "trunc")

    def mod(self, x: Operand, reverse: bool = False) -> Self:
        """The remainder, with the divisor's sign.

        >>> Tensor([-7, 7]).mod(3).tolist()
        [2, 1]
        """
        return self._apply(lambda a, b: _divide(a, b, floor=True)[1], x, reverse=reverse)

    def fmod(self, x: Operand) -> Self:
        """The remainder, with the dividend's sign.

        >>> Tensor([-7, 7]).fmod(3).tolist()
        [-1, 1]
        """
        return self._apply(lambda a, b: _divide(a, b, floor=False)[1], x)

    def pow(self, x: Operand, reverse: bool = False) -> Self:
        """The power. It is exact for integers, and a float if either operand is one.

        >>> Tensor([2, -3]).pow(3).tolist()
        [8, -27]
        """
        given = self._as_operand(x) if isinstance(x, np.generic) else x
        known = given if isinstance(given, int | float) and not reverse else None

        def power(base: UOp, exponent: UOp) -> UOp:
            return (_float_power if base.dtype.is_float else _integer_power)(base, exponent, known)

        return self._apply(power, x, reverse=reverse)

    def abs(self) -> Self:
        """The absolute value.

        >>> Tensor([-1, 2]).abs().tolist()
        [1, 2]
        """
        signed = self.dtype.kind in ("signed", "float")
        return self._derive(self._node.alu(Ops.ABS) if signed else self._node)

    def neg(self) -> Self:
        """The negation; for bools, the logical one.

        >>> Tensor([-1, 2]).neg().tolist()
        [1, -2]
        """
        return self.logical_not() if self.dtype is dtypes.bool else self._derive(-self._node)

    def logical_not(self) -> Self:
        """Whether each element is zero.

        >>> Tensor([0, 2]).logical_not().tolist()
        [True, False]
        """
        return self._derive(self._node.eq(0))

    def bitwise_and(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise and.

        >>> Tensor([6, 5]).bitwise_and(3).tolist()
        [2, 1]
        """
        return self._bitwise(Ops.AND, x, reverse)

    def bitwise_or(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise or.

        >>> Tensor([6, 4]).bitwise_or(1).tolist()
        [7, 5]
        """
        return self._bitwise(Ops.OR, x, reverse)

    def bitwise_xor(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise exclusive or.

        >>> Tensor([6, 5]).bitwise_xor(3).tolist()
        [5, 6]
        """
        return self._bitwise(Ops.XOR, x, reverse)

    def bitwise_not(self) -> Self:
        """Every bit flipped.

        >>> Tensor([0, 5]).bitwise_not().tolist()
        [-1, -6]
        """
        return self.bitwise_xor(-1 if self.dtype.kind == "signed" else self.dtype.max)

    def _shift(self, op: Ops, x: Operand, reverse: bool) -> Self:
        if isinstance(x, int) and x < 0 and not reverse:
            raise ValueError(f"cannot shift by a negative count, {x}")
        value, count = self._pair(x, reverse)
        if not value.dtype.is_int:
            raise RuntimeError(f"shifts need integers, not {value.dtype.name}")
        last = 8 * value.dtype.itemsize - 1
        beyond = value >> last if op is Ops.SHR and value.dtype.kind == "signed" else 0
        within = (count >= 0) & (count <= last)
        return self._derive(within.where(value.alu(op, count & last), beyond), x)

    def lshift(self, x: Operand, reverse: bool = False) -> Self:
        """The bits moved up by `x`. Those that pass the dtype's width are lost.

        >>> Tensor([1, 200], dtype="uint8").lshift(1).tolist()
        [2, 144]
        """
        return self._shift(Ops.SHL, x, reverse)

    def rshift(self, x: Operand, reverse: bool = False) -> Self:
        """The bits moved down by `x`. Signed integers keep their sign.

        >>> Tensor([8, -8]).rshift(2).tolist()
        [2, -2]
        """
        return self._shift(Ops.SHR, x, reverse)

    def maximum(self, x: Operand) -> Self:
        """The larger of each pair; NaN if either is.

        >>> Tensor([1, 5]).maximum(3).tolist()
        [3, 5]
        """
        return self._binary(Ops.MAX, x)

    def minimum(self, x: Operand) -> Self:
        """The smaller of each pair; NaN if either is.

        >>> Tensor([1, 5]).minimum(3).tolist()
        [1, 3]
        """
        return self._binary(Ops.MIN, x)

    def eq(self, x: Operand) -> Self:
        """Whether each pair is equal.

        >>> Tensor([1, 5]).eq(5).tolist()
        [False, True]
        """
        return self._binary(Ops.CMPEQ, x)

    def ne(self, x: Operand) -> Self:
        """Whether each pair differs.

        >>> Tensor([1, 5]).ne(5).tolist()
        [True, False]
        """
        return self._binary(Ops.CMPNE, x)

    def where(self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere.

        >>> Tensor([True, False]).where(Tensor([1, 2]), 9).tolist()
        [1, 9]
        """
        return self._derive(self._node.cast(dtypes.bool).where(*self._promote(x, y)), x, y)


def _divide(a: UOp, b: UOp, floor: bool) -> tuple[UOp, UOp]:
    """The quotient and the remainder."""
    dtype = a.dtype
    a, b = a.cast(accumulator_of(dtype)), b.cast(accumulator_of(dtype))
    rest = a.alu(Ops.FMOD if dtype.is_float else Ops.MOD, b)
    whole = (a / b).alu(Ops.TRUNC) if dtype.is_float else a // b
    if floor and dtype.kind != "unsigned":
        if dtype.is_float:  # a / b may have been rounded up to a whole number
            whole = (b.eq(0) | a.eq(0)).where(whole, ((a - rest) / b).alu(Ops.ROUND))
        overshot = rest.ne(0) & (rest < 0).ne(b < 0)
        whole, rest = overshot.where(whole - 1, whole), overshot.where(rest + b, rest)
    return whole.cast(dtype), rest.cast(dtype)


def _multiplied(base: UOp, times: int) -> UOp:
    """`base` to a positive power, by squaring."""
    power = base
    for bit in f"{times:b}"[1:]:
        power = power * power * base if bit == "1" else power * power
    return power


def _float_power(base: UOp, exponent: UOp, known: Scalar | None) -> UOp:
    x = base.cast(accumulator_of(base.dtype))
    if known is None:
        power = x.alu(Ops.POW, exponent.cast(x.dtype))
    elif abs(known) == 0.5:
        power = x.alu(Ops.SQRT) if known > 0 else x.alu(Ops.SQRT).alu(Ops.RECIP)
    elif 0 < abs(known) <= _LARGEST_MULTIPLIED_POWER and known == int(known):
        power = _multiplied(x if known > 0 else x.alu(Ops.RECIP), int(abs(known)))
    else:
        power = x.alu(Ops.POW, known)
    return power.cast(base.dtype)


def _integer_power(base: UOp, exponent: UOp, known: Scalar | None) -> UOp:
    """Exact, and wrapping. A negative exponent in a tensor gives the power, truncated."""
    if base.dtype is dtypes.bool:
        return base | exponent.logical_not()
    if known is not None:
        if known < 0:
            raise RuntimeError(f"cannot raise integers to the negative power {known}: cast them")
        return _multiplied(base, int(known)) if known else tensors.full_like(base, 1)
    power, square = base.const_like(1), base
    for bit in range(8 * base.dtype.itemsize):
        power = ((exponent >> bit) & 1).ne(0).where(power * square, power)
        square = square * square
    if base.dtype.kind == "unsigned":
        return power
    return ((exponent < 0) & base.ne(1) & base.ne(-1)).where(0, power)

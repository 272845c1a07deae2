"""Casts, promotion, and the operators."""

from __future__ import annotations

from typing import Any, Self, TypeAlias

import numpy as np

from loomgrad.dtype import (
    DType,
    DTypeLike,
    Scalar,
    accumulator_of,
    dtypes,
    least_upper_dtype,
    least_upper_float,
    to_dtype,
)
from loomgrad.tensor.base import TensorBase, checked_device
from loomgrad.tensor.host_data import check_fits
from loomgrad.tensor.movement import Movement
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops

Operand: TypeAlias = "TensorBase | Scalar | UOp | np.generic | np.ndarray[Any, Any]"


def _result_dtype(operands: list[Any]) -> DType:
    """A Python scalar takes the dtype of a tensor of its own kind, and an int that of a float."""
    strong = [each.dtype for each in operands if isinstance(each, TensorBase)]
    dtype = strong[0] if len(strong) == 1 else least_upper_dtype(*strong) if strong else dtypes.bool
    for each in operands:
        if isinstance(each, TensorBase) or dtype.is_float:
            continue
        if isinstance(each, UOp):
            natural = dtypes.default_int if each.dtype is dtypes.index else each.dtype
        else:
            natural = dtypes.from_py(each)
        if natural.is_float or (natural.is_int and not dtype.is_int):
            dtype = least_upper_dtype(dtype, natural)
    return dtype


class Arithmetic(Movement):
    def cast(self, dtype: DTypeLike) -> Self:
        """An independent copy in `dtype`. Floats truncate to integers, and integers wrap."""
        target = to_dtype(dtype)
        checked_device(self.device, target)
        return self._derive(self._node.cast(target))

    def _as_float(self) -> Self:
        """This tensor in the dtype that float functions of it are computed in."""
        wide = accumulator_of(least_upper_float(self.dtype))
        return self if wide is self.dtype else self.cast(wide)

    def _rounded_like(self, x: TensorBase) -> Self:
        """Rounds what was computed from `x._as_float()` to the dtype of a float function of `x`."""
        dtype = least_upper_float(x.dtype)
        return self if dtype is self.dtype else self.cast(dtype)

    def _promote(self, *operands: Operand, to_float: bool = False) -> list[UOp]:
        """The operands as nodes of their common dtype."""
        given = [self._as_operand(each) for each in operands]
        dtype = _result_dtype(given)
        dtype = least_upper_float(dtype) if to_float else dtype
        nodes = []
        for each in given:
            if isinstance(each, TensorBase):
                nodes.append(each._node.cast(dtype))
            elif isinstance(each, UOp):
                nodes.append(each.cast(dtype))
            else:
                check_fits(each, dtype)
                nodes.append(UOp.const(dtype, each))
        return nodes

    def _as_operand(self, x: object) -> TensorBase | UOp | Scalar:
        if isinstance(x, np.generic):
            return x.item()  # type: ignore[no-any-return]
        return x if isinstance(x, TensorBase | int | float | UOp) else type(self)(x, self.device)

    def _pair(self, x: Operand, reverse: bool = False, to_float: bool = False) -> list[UOp]:
        return self._promote(*((x, self) if reverse else (self, x)), to_float=to_float)

    def _binary(self, op: Ops, x: Operand, reverse: bool = False) -> Self:
        a, b = self._pair(x, reverse)
        return self._derive(a.alu(op, b), x)

    def _bitwise(self, op: Ops, x: Operand, reverse: bool) -> Self:
        a, b = self._pair(x, reverse)
        if a.dtype.is_float:
            raise RuntimeError(f"bitwise operations need integers or bools, not {a.dtype.name}")
        return self._derive(a.alu(op, b), x)

    def add(self, x: Operand, reverse: bool = False) -> Self:
        """The sum."""
        return self._binary(Ops.ADD, x, reverse)

    def sub(self, x: Operand, reverse: bool = False) -> Self:
        """The difference."""
        return self._binary(Ops.SUB, x, reverse)

    def mul(self, x: Operand, reverse: bool = False) -> Self:
        """The product."""
        return self._binary(Ops.MUL, x, reverse)

    def div(self, x: Operand, reverse: bool = False, rounding_mode: str | None = None) -> Self:
        """The quotient: a float, or rounded by "trunc" or "floor". Integer division by 0 gives 0."""
        if rounding_mode not in (None, "trunc", "floor"):
            raise RuntimeError(f"rounding_mode is 'trunc', 'floor' or None, not {rounding_mode!r}")
        a, b = self._pair(x, reverse, to_float=rounding_mode is None)
        if rounding_mode is None:
            return self._derive(a / b, x)
        return self._derive(_divide(a, b, floor=rounding_mode == "floor")[0], x)

    def idiv(self, x: Operand, reverse: bool = False) -> Self:
        """The quotient, rounded toward zero."""
        return self.div(x, reverse, "trunc")

    def mod(self, x: Operand, reverse: bool = False) -> Self:
        """The remainder, with the divisor's sign."""
        return self._derive(_divide(*self._pair(x, reverse), floor=True)[1], x)

    def fmod(self, x: Operand) -> Self:
        """The remainder, with the dividend's sign."""
        return self._derive(_divide(*self._pair(x), floor=False)[1], x)

    def neg(self) -> Self:
        """The negation; for bools, the logical one."""
        return self.logical_not() if self.dtype is dtypes.bool else self._derive(-self._node)

    def logical_not(self) -> Self:
        """Whether each element is zero."""
        return self._derive(self._node.eq(0))

    def bitwise_and(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise and."""
        return self._bitwise(Ops.AND, x, reverse)

    def bitwise_or(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise or."""
        return self._bitwise(Ops.OR, x, reverse)

    def bitwise_xor(self, x: Operand, reverse: bool = False) -> Self:
        """The bitwise exclusive or."""
        return self._bitwise(Ops.XOR, x, reverse)

    def bitwise_not(self) -> Self:
        """Every bit flipped."""
        return self.bitwise_xor(-1 if self.dtype.kind == "signed" else self.dtype.max)

    def maximum(self, x: Operand) -> Self:
        """The larger of each pair; NaN if either is."""
        return self._binary(Ops.MAX, x)

    def minimum(self, x: Operand) -> Self:
        """The smaller of each pair; NaN if either is."""
        return self._binary(Ops.MIN, x)

    def eq(self, x: Operand) -> Self:
        """Whether each pair is equal."""
        return self._binary(Ops.CMPEQ, x)

    def ne(self, x: Operand) -> Self:
        """Whether each pair differs."""
        return self._binary(Ops.CMPNE, x)

    def where(self, x: Operand, y: Operand) -> Self:
        """`x` where this tensor is true, and `y` elsewhere."""
        return self._derive(self._node.cast(dtypes.bool).where(*self._promote(x, y)), x, y)

    def __neg__(self) -> Self:
        return self.neg()

    def __invert__(self) -> Self:
        return self.bitwise_not()

    def __lt__(self, x: Operand) -> Self:
        return self._binary(Ops.CMPLT, x)

    def __gt__(self, x: Operand) -> Self:
        return self._binary(Ops.CMPLT, x, reverse=True)

    def __le__(self, x: Operand) -> Self:
        return self._binary(Ops.CMPLE, x)

    def __ge__(self, x: Operand) -> Self:
        return self._binary(Ops.CMPLE, x, reverse=True)

    def __eq__(self, x: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.eq(x)

    def __ne__(self, x: Operand) -> Self:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.ne(x)

    __hash__ = TensorBase.__hash__

    def _floor_divide(self, x: Operand, reverse: bool = False) -> Self:
        return self.div(x, reverse, "floor")

    def __add__(self, x: Operand) -> Self:
        return self.add(x)

    def __radd__(self, x: Operand) -> Self:
        return self.add(x, reverse=True)

    def __iadd__(self, x: Operand) -> Self:
        return self.assign(self.add(x))

    def __sub__(self, x: Operand) -> Self:
        return self.sub(x)

    def __rsub__(self, x: Operand) -> Self:
        return self.sub(x, reverse=True)

    def __isub__(self, x: Operand) -> Self:
        return self.assign(self.sub(x))

    def __mul__(self, x: Operand) -> Self:
        return self.mul(x)

    def __rmul__(self, x: Operand) -> Self:
        return self.mul(x, reverse=True)

    def __imul__(self, x: Operand) -> Self:
        return self.assign(self.mul(x))

    def __truediv__(self, x: Operand) -> Self:
        return self.div(x)

    def __rtruediv__(self, x: Operand) -> Self:
        return self.div(x, reverse=True)

    def __itruediv__(self, x: Operand) -> Self:
        return self.assign(self.div(x))

    def __floordiv__(self, x: Operand) -> Self:
        return self._floor_divide(x)

    def __rfloordiv__(self, x: Operand) -> Self:
        return self._floor_divide(x, reverse=True)

    def __ifloordiv__(self, x: Operand) -> Self:
        return self.assign(self._floor_divide(x))

    def __mod__(self, x: Operand) -> Self:
        return self.mod(x)

    def __rmod__(self, x: Operand) -> Self:
        return self.mod(x, reverse=True)

    def __and__(self, x: Operand) -> Self:
        return self.bitwise_and(x)

    def __rand__(self, x: Operand) -> Self:
        return self.bitwise_and(x, reverse=True)

    def __iand__(self, x: Operand) -> Self:
        return self.assign(self.bitwise_and(x))

    def __or__(self, x: Operand) -> Self:
        return self.bitwise_or(x)

    def __ror__(self, x: Operand) -> Self:
        return self.bitwise_or(x, reverse=True)

    def __ior__(self, x: Operand) -> Self:
        return self.assign(self.bitwise_or(x))

    def __xor__(self, x: Operand) -> Self:
        return self.bitwise_xor(x)

    def __rxor__(self, x: Operand) -> Self:
        return self.bitwise_xor(x, reverse=True)

    def __ixor__(self, x: Operand) -> Self:
        return self.assign(self.bitwise_xor(x))


def _divide(a: UOp, b: UOp, floor: bool) -> tuple[UOp, UOp]:
    """The quotient and the remainder."""
    dtype = a.dtype
    a, b = a.cast(accumulator_of(dtype)), b.cast(accumulator_of(dtype))
    rest = a.alu(Ops.FMOD if dtype.is_float else Ops.MOD, b)
    whole = (a / b).alu(Ops.TRUNC) if dtype.is_float else a // b
    if floor and dtype.kind != "unsigned":
        if dtype.is_float:  # a / b may have been rounded up to a whole number
            whole = rest.eq(rest).where(((a - rest) / b).alu(Ops.ROUND), whole)
        overshot = rest.ne(0) & (rest < 0).ne(b < 0)
        whole, rest = overshot.where(whole - 1, whole), overshot.where(rest + b, rest)
    return whole.cast(dtype), rest.cast(dtype)

"""Arithmetic, and the dtype in which its operands meet."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from loomgrad.dtype import (
    DType,
    DTypeLike,
    Scalar,
    accumulator_of,
    check_fits,
    complex_of,
    dtypes,
    least_upper_dtype,
    least_upper_float,
    to_dtype,
)
from loomgrad.tensor.arguments import checked_device
from loomgrad.tensor.base import TensorBase
from loomgrad.uop import tensors
from loomgrad.uop.args import SymbolicNumber
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import COMPARISON, Ops

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


Operand: TypeAlias = "TensorBase | Scalar | complex | UOp | np.generic | np.ndarray[Any, Any]"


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


def _working_dtype(operands: list[Any], result: DType) -> DType:
    """float32 where a narrow `result` would round a scalar, or the integers beside one.

    Otherwise the narrow operation gives the same value, with fewer nodes to fuse.
    """
    if not result.is_narrow_float or all(isinstance(each, TensorBase) for each in operands):
        return result
    exact = all(
        each.dtype is result
        if isinstance(each, TensorBase | UOp)
        else not isinstance(each, SymbolicNumber) and result.convert(each) == each
        for each in operands
    )
    return result if exact else dtypes.float32


def _as_node(operand: TensorBase | UOp | Scalar, dtype: DType) -> UOp:
    if isinstance(operand, TensorBase):
        return operand._node.cast(dtype)
    if isinstance(operand, UOp):
        return operand.cast(dtype)
    check_fits(operand, dtype)
    return UOp.const(dtype, operand)


_LARGEST_MULTIPLIED_POWER = 8


class Arithmetic(TensorBase):
    def cast(self: Tensor, dtype: DTypeLike) -> Tensor:
        """An independent copy in `dtype`. Floats truncate to integers, and integers wrap.

        >>> Tensor([1.9, -1.9]).cast("int8").tolist()
        [1, -1]
        """
        target = to_dtype(dtype)
        if target.is_complex:
            return self.cast(target.part).complex(0)
        checked_device(self.device, target)
        return self._derive(self._node.cast(target))

    def _as_float(self: Tensor) -> Tensor:
        """This tensor in the dtype that float functions of it are computed in."""
        wide = accumulator_of(least_upper_float(self.dtype))
        return self if wide is self.dtype else self.cast(wide)

    def _rounded_like(self: Tensor, x: TensorBase) -> Tensor:
        """Rounds what was computed from `x._as_float()` to the dtype of a float function of `x`."""
        dtype = least_upper_float(x.dtype)
        return self if dtype is self.dtype else self.cast(dtype)

    def _promote(self: Tensor, *operands: Operand) -> list[UOp]:
        """The operands as nodes of their common dtype."""
        given = [self._as_operand(each) for each in operands]
        dtype = _result_dtype(given)
        return [_as_node(each, dtype) for each in given]

    def _apply(
        self: Tensor,
        function: Callable[..., UOp],
        *others: Operand,
        reverse: bool = False,
        to_float: bool = False,
        op: Ops | None = None,
    ) -> Tensor:
        """`function` of the nodes of this tensor and `others`. A float result is rounded once.

        `op` names it for complex operands, which have no node.
        """
        given = [self, *map(self._as_operand, others)]
        if not to_float and all(
            isinstance(each, TensorBase) and each.dtype is self.dtype for each in given
        ):
            dtype = working = self.dtype
        else:
            dtype = least_upper_float(_result_dtype(given)) if to_float else _result_dtype(given)
            working = _working_dtype(given, dtype)
        if dtype.is_complex:
            return self._complex_binary(op, dtype, *(given[::-1] if reverse else given))
        nodes = [_as_node(each, working) for each in given]
        node = function(*(nodes[::-1] if reverse else nodes))
        return self._derive(node.cast(dtype) if node.dtype is working else node, *others)

    def _as_floats(self: Tensor, *others: Operand) -> tuple[list[Tensor], DType]:
        """`_as_float` for several operands, and the dtype that their result is rounded to."""
        given = [self, *map(self._as_operand, others)]
        dtype = least_upper_float(_result_dtype(given))
        wide = accumulator_of(dtype)
        nodes = [
            each._node if isinstance(each, TensorBase) else UOp.const(wide, 0).ufix(each)
            for each in given
        ]
        return [self._derive(node.cast(wide), *given) for node in nodes], dtype

    def _as_operand(self: Tensor, x: object) -> TensorBase | UOp | Scalar:
        if isinstance(x, np.generic):
            x = x.item()
        if isinstance(x, TensorBase | int | float | UOp):
            return x
        return type(self)(x, self.device, complex_of(self.dtype) if type(x) is complex else None)

    def _binary(self: Tensor, op: Ops, x: Operand, reverse: bool = False) -> Tensor:
        is_rounded = op in COMPARISON and self.dtype.is_narrow_float and isinstance(x, int | float)
        if is_rounded and math.isfinite(stored := self.dtype.convert(x)):  # type: ignore[arg-type]
            x = stored  # so that an element which was set to a scalar equals it, as in PyTorch
        return self._apply(lambda a, b: a.alu(op, b), x, reverse=reverse, op=op)

    def _bitwise(self: Tensor, op: Ops, x: Operand, reverse: bool) -> Tensor:
        a, b = self._pair(x, reverse)
        if a.dtype.is_float:
            raise RuntimeError(f"bitwise operations need integers or bools, not {a.dtype.name}")
        return self._derive(a.alu(op, b), x)

    def _pair(self: Tensor, x: Operand, reverse: bool) -> list[UOp]:
        return self._promote(x, self) if reverse else self._promote(self, x)

    def add(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The sum.

        >>> Tensor([1, 2]).add(10).tolist()
        [11, 12]
        """
        return self._binary(Ops.ADD, x, reverse)

    def sub(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The difference.

        >>> Tensor([1, 2]).sub(10, reverse=True).tolist()
        [9, 8]
        """
        return self._binary(Ops.SUB, x, reverse)

    def mul(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The product.

        >>> Tensor([1, 2]).mul(0.5).tolist()
        [0.5, 1.0]
        """
        return self._binary(Ops.MUL, x, reverse)

    def div(
        self: Tensor, x: Operand, reverse: bool = False, rounding_mode: str | None = None
    ) -> Tensor:
        """The quotient: a float, or rounded by "trunc" or "floor". Integers over 0 then give 0.

        >>> Tensor([-7, 7]).div(2).tolist()
        [-3.5, 3.5]
        """
        if rounding_mode not in (None, "trunc", "floor"):
            raise RuntimeError(f"rounding_mode is 'trunc', 'floor' or None, not {rounding_mode!r}")
        if rounding_mode is None:
            return self._apply(operator.truediv, x, reverse=reverse, to_float=True, op=Ops.FDIV)
        floor = rounding_mode == "floor"
        return self._apply(lambda a, b: _divide(a, b, floor)[0], x, reverse=reverse)

    def idiv(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The quotient, rounded toward zero.

        >>> Tensor([-7, 7]).idiv(2).tolist()
        [-3, 3]
        """
        return self.div(x, reverse, "trunc")

    def mod(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The remainder, with the divisor's sign.

        >>> Tensor([-7, 7]).mod(3).tolist()
        [2, 1]
        """
        return self._apply(lambda a, b: _divide(a, b, floor=True)[1], x, reverse=reverse)

    def fmod(self: Tensor, x: Operand) -> Tensor:
        """The remainder, with the dividend's sign.

        >>> Tensor([-7, 7]).fmod(3).tolist()
        [-1, 1]
        """
        return self._apply(lambda a, b: _divide(a, b, floor=False)[1], x)

    def pow(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The power. It is exact for integers, and a float if either operand is one.

        >>> Tensor([2, -3]).pow(3).tolist()
        [8, -27]
        """
        given = self._as_operand(x) if isinstance(x, np.generic) else x
        known = given if isinstance(given, int | float) and not reverse else None

        def power(base: UOp, exponent: UOp) -> UOp:
            return (_float_power if base.dtype.is_float else _integer_power)(base, exponent, known)

        return self._apply(power, x, reverse=reverse, op=Ops.POW)

    def abs(self: Tensor) -> Tensor:
        """The absolute value.

        >>> Tensor([-1, 2]).abs().tolist()
        [1, 2]
        """
        signed = self.dtype.kind in ("signed", "float")
        return self._derive(self._node.alu(Ops.ABS) if signed else self._node)

    def neg(self: Tensor) -> Tensor:
        """The negation; for bools, the logical one.

        >>> Tensor([-1, 2]).neg().tolist()
        [1, -2]
        """
        return self.logical_not() if self.dtype is dtypes.bool else self._derive(-self._node)

    def logical_not(self: Tensor) -> Tensor:
        """Whether each element is zero.

        >>> Tensor([0, 2]).logical_not().tolist()
        [True, False]
        """
        return self._derive(self._node.eq(0))

    def bitwise_and(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The bitwise and.

        >>> Tensor([6, 5]).bitwise_and(3).tolist()
        [2, 1]
        """
        return self._bitwise(Ops.AND, x, reverse)

    def bitwise_or(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The bitwise or.

        >>> Tensor([6, 4]).bitwise_or(1).tolist()
        [7, 5]
        """
        return self._bitwise(Ops.OR, x, reverse)

    def bitwise_xor(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The bitwise exclusive or.

        >>> Tensor([6, 5]).bitwise_xor(3).tolist()
        [5, 6]
        """
        return self._bitwise(Ops.XOR, x, reverse)

    def bitwise_not(self: Tensor) -> Tensor:
        """Every bit flipped.

        >>> Tensor([0, 5]).bitwise_not().tolist()
        [-1, -6]
        """
        return self.bitwise_xor(-1 if self.dtype.kind == "signed" else self.dtype.max)

    def _shift(self: Tensor, op: Ops, x: Operand, reverse: bool) -> Tensor:
        if isinstance(x, int) and x < 0 and not reverse:
            raise ValueError(f"cannot shift by a negative count, {x}")
        value, count = self._pair(x, reverse)
        if not value.dtype.is_int:
            raise RuntimeError(f"shifts need integers, not {value.dtype.name}")
        last = 8 * value.dtype.itemsize - 1
        beyond = value >> last if op is Ops.SHR and value.dtype.kind == "signed" else 0
        within = (count >= 0) & (count <= last)
        return self._derive(within.where(value.alu(op, count & last), beyond), x)

    def lshift(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The bits moved up by `x`. Those that pass the dtype's width are lost.

        >>> Tensor([1, 200], dtype="uint8").lshift(1).tolist()
        [2, 144]
        """
        return self._shift(Ops.SHL, x, reverse)

    def rshift(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        """The bits moved down by `x`. Signed integers keep their sign.

        >>> Tensor([8, -8]).rshift(2).tolist()
        [2, -2]
        """
        return self._shift(Ops.SHR, x, reverse)

    def maximum(self: Tensor, x: Operand) -> Tensor:
        """The larger of each pair; NaN if either is.

        >>> Tensor([1, 5]).maximum(3).tolist()
        [3, 5]
        """
        return self._binary(Ops.MAX, x)

    def minimum(self: Tensor, x: Operand) -> Tensor:
        """The smaller of each pair; NaN if either is.

        >>> Tensor([1, 5]).minimum(3).tolist()
        [1, 3]
        """
        return self._binary(Ops.MIN, x)

    def eq(self: Tensor, x: Operand) -> Tensor:
        """Whether each pair is equal.

        >>> Tensor([1, 5]).eq(5).tolist()
        [False, True]
        """
        return self._binary(Ops.CMPEQ, x)

    def ne(self: Tensor, x: Operand) -> Tensor:
        """Whether each pair differs.

        >>> Tensor([1, 5]).ne(5).tolist()
        [True, False]
        """
        return self._binary(Ops.CMPNE, x)

    def where(self: Tensor, x: Operand, y: Operand) -> Tensor:
        """`x` where this tensor is true, and `y` elsewhere.

        >>> Tensor([True, False]).where(Tensor([1, 2]), 9).tolist()
        [1, 9]
        """
        given = [self._as_operand(x), self._as_operand(y)]
        if (dtype := _result_dtype(given)).is_complex:
            a, b = (self._complex_operand(each, dtype)._as_stored() for each in (x, y))
            return self.unsqueeze(-1).where(a, b)._into_complex()
        nodes = [_as_node(each, dtype) for each in given]
        return self._derive(self._node.cast(dtypes.bool).where(*nodes), x, y)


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

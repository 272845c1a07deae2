"""Python's operators. The in-place ones write to the tensor's storage, as `assign` does."""

from __future__ import annotations

from typing import Self

from loomgrad.tensor.arithmetic import Arithmetic
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.promotion import Operand
from loomgrad.uop.op import Ops


class Operators(Arithmetic):
    def __abs__(self) -> Self:
        return self.abs()

    def __pos__(self) -> Self:
        return self.clone()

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

    def __imod__(self, x: Operand) -> Self:
        return self.assign(self.mod(x))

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

    def __pow__(self, x: Operand) -> Self:
        return self.pow(x)

    def __rpow__(self, x: Operand) -> Self:
        return self.pow(x, reverse=True)

    def __ipow__(self, x: Operand) -> Self:
        return self.assign(self.pow(x))

    def __lshift__(self, x: Operand) -> Self:
        return self.lshift(x)

    def __rlshift__(self, x: Operand) -> Self:
        return self.lshift(x, reverse=True)

    def __ilshift__(self, x: Operand) -> Self:
        return self.assign(self.lshift(x))

    def __rshift__(self, x: Operand) -> Self:
        return self.rshift(x)

    def __rrshift__(self, x: Operand) -> Self:
        return self.rshift(x, reverse=True)

    def __irshift__(self, x: Operand) -> Self:
        return self.assign(self.rshift(x))

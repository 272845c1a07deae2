"""Python's operators as graph builders, for both nodes and patterns."""

from __future__ import annotations

from typing import Self

import numpy as np

from loomgrad.dtype import Scalar
from loomgrad.uop.opcodes import Ops


class Operators:
    """`==` and `!=` keep their identity meaning: `eq` and `ne` build comparisons."""

    __slots__ = ()

    def alu(self, op: Ops, *others: Self | Scalar) -> Self:
        """Applies `op` to this and `others`."""
        raise NotImplementedError

    def const_like(self, b: Scalar) -> Self:
        """The constant `b` in this one's dtype."""
        raise NotImplementedError

    def _operator(self, op: Ops, other: Self | Scalar, swapped: bool = False) -> Self:
        if not isinstance(other, _OPERANDS):
            return NotImplemented  # leaves it to a Tensor
        return self.ufix(other).alu(op, self) if swapped else self.alu(op, other)

    def __neg__(self) -> Self:
        return self.alu(Ops.NEG)

    def __add__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.ADD, other)

    def __radd__(self, other: Scalar) -> Self:
        return self.const_like(other) + self

    def __sub__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.SUB, other)

    def __rsub__(self, other: Scalar) -> Self:
        return self.const_like(other) - self

    def __mul__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.MUL, other)

    def __rmul__(self, other: Scalar) -> Self:
        return self.const_like(other) * self

    def __truediv__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.FDIV, other)

    def __rtruediv__(self, other: Scalar) -> Self:
        return self.const_like(other) / self

    def __floordiv__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.IDIV, other)

    def __rfloordiv__(self, other: Scalar) -> Self:
        return self.const_like(other) // self

    def __mod__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.MOD, other)

    def __rmod__(self, other: Scalar) -> Self:
        return self.const_like(other) % self

    def __and__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.AND, other)

    def __or__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.OR, other)

    def __xor__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.XOR, other)

    def __lshift__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.SHL, other)

    def __rshift__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.SHR, other)

    def __lt__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.CMPLT, other)

    def __le__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.CMPLE, other)

    def __gt__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.CMPLT, other, swapped=True)

    def __ge__(self, other: Self | Scalar) -> Self:
        return self._operator(Ops.CMPLE, other, swapped=True)

    def ufix(self, x: Self | Scalar) -> Self:
        """`x` itself, or a constant like this one if it is a Python scalar."""
        return x if isinstance(x, Operators) else self.const_like(x)

    def eq(self, other: Self | Scalar) -> Self:
        return self.alu(Ops.CMPEQ, other)

    def ne(self, other: Self | Scalar) -> Self:
        return self.alu(Ops.CMPNE, other)

    def logical_not(self) -> Self:
        return self.ne(True)

    def maximum(self, other: Self | Scalar) -> Self:
        return self.alu(Ops.MAX, other)

    def minimum(self, other: Self | Scalar) -> Self:
        return self.alu(Ops.MIN, other)

    def sin(self) -> Self:
        return self.alu(Ops.SIN)

    def exp2(self) -> Self:
        return self.alu(Ops.EXP2)

    def log2(self) -> Self:
        return self.alu(Ops.LOG2)

    def sqrt(self) -> Self:
        return self.alu(Ops.SQRT)

    def floordiv(self, other: Self | int) -> Self:
        return self.alu(Ops.FLOORDIV, other)

    def floormod(self, other: Self | int) -> Self:
        return self.alu(Ops.FLOORMOD, other)

    def where(self, x: Self | Scalar, y: Self | Scalar) -> Self:
        if isinstance(x, int | float):
            x = (self if isinstance(y, int | float) else y).const_like(x)
        return self.alu(Ops.WHERE, x, x.ufix(y))


_OPERANDS = (Operators, int, float, np.generic)

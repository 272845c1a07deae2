"""Python's operators, and elementwise tests, rounding, bounds and blends."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from loomgrad.dtype import signed_of
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.spec import verify

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class Elementwise(TensorBase):
    def __abs__(self: Tensor) -> Tensor:
        return self.abs()

    def __pos__(self: Tensor) -> Tensor:
        return self.clone()

    def __neg__(self: Tensor) -> Tensor:
        return self.neg()

    def __invert__(self: Tensor) -> Tensor:
        return self.bitwise_not()

    def __lt__(self: Tensor, x: Operand) -> Tensor:
        return self._binary(Ops.CMPLT, x)

    def __gt__(self: Tensor, x: Operand) -> Tensor:
        return self._binary(Ops.CMPLT, x, reverse=True)

    def __le__(self: Tensor, x: Operand) -> Tensor:
        return self._binary(Ops.CMPLE, x)

    def __ge__(self: Tensor, x: Operand) -> Tensor:
        return self._binary(Ops.CMPLE, x, reverse=True)

    def __eq__(self: Tensor, x: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.eq(x)

    def __ne__(self: Tensor, x: Operand) -> Tensor:  # type: ignore[override]
        return NotImplemented if x is None or isinstance(x, str) else self.ne(x)

    __hash__ = TensorBase.__hash__

    def _floor_divide(self: Tensor, x: Operand, reverse: bool = False) -> Tensor:
        return self.div(x, reverse, "floor")

    def __add__(self: Tensor, x: Operand) -> Tensor:
        return self.add(x)

    def __radd__(self: Tensor, x: Operand) -> Tensor:
        return self.add(x, reverse=True)

    def __iadd__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.add(x))

    def __sub__(self: Tensor, x: Operand) -> Tensor:
        return self.sub(x)

    def __rsub__(self: Tensor, x: Operand) -> Tensor:
        return self.sub(x, reverse=True)

    def __isub__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.sub(x))

    def __mul__(self: Tensor, x: Operand) -> Tensor:
        return self.mul(x)

    def __rmul__(self: Tensor, x: Operand) -> Tensor:
        return self.mul(x, reverse=True)

    def __imul__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.mul(x))

    def __truediv__(self: Tensor, x: Operand) -> Tensor:
        return self.div(x)

    def __rtruediv__(self: Tensor, x: Operand) -> Tensor:
        return self.div(x, reverse=True)

    def __itruediv__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.div(x))

    def __floordiv__(self: Tensor, x: Operand) -> Tensor:
        return self._floor_divide(x)

    def __rfloordiv__(self: Tensor, x: Operand) -> Tensor:
        return self._floor_divide(x, reverse=True)

    def __ifloordiv__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self._floor_divide(x))

    def __mod__(self: Tensor, x: Operand) -> Tensor:
        return self.mod(x)

    def __rmod__(self: Tensor, x: Operand) -> Tensor:
        return self.mod(x, reverse=True)

    def __imod__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.mod(x))

    def __and__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_and(x)

    def __rand__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_and(x, reverse=True)

    def __iand__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.bitwise_and(x))

    def __or__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_or(x)

    def __ror__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_or(x, reverse=True)

    def __ior__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.bitwise_or(x))

    def __xor__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_xor(x)

    def __rxor__(self: Tensor, x: Operand) -> Tensor:
        return self.bitwise_xor(x, reverse=True)

    def __ixor__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.bitwise_xor(x))

    def __pow__(self: Tensor, x: Operand) -> Tensor:
        return self.pow(x)

    def __rpow__(self: Tensor, x: Operand) -> Tensor:
        return self.pow(x, reverse=True)

    def __ipow__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.pow(x))

    def __lshift__(self: Tensor, x: Operand) -> Tensor:
        return self.lshift(x)

    def __rlshift__(self: Tensor, x: Operand) -> Tensor:
        return self.lshift(x, reverse=True)

    def __ilshift__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.lshift(x))

    def __rshift__(self: Tensor, x: Operand) -> Tensor:
        return self.rshift(x)

    def __rrshift__(self: Tensor, x: Operand) -> Tensor:
        return self.rshift(x, reverse=True)

    def __irshift__(self: Tensor, x: Operand) -> Tensor:
        return self.assign(self.rshift(x))

    def sign(self: Tensor) -> Tensor:
        """-1, 0 or 1. NaN stays NaN.

        >>> Tensor([-3, 0, 2]).sign().tolist()
        [-1, 0, 1]
        """
        x = self._node
        unit = (x > 0).where(x.const_like(1), (x < 0).where(x.const_like(-1), x.const_like(0)))
        return self._derive(x.ne(x).where(x, unit))

    def square(self: Tensor) -> Tensor:
        """Each element times itself.

        >>> Tensor([-3, 2]).square().tolist()
        [9, 4]
        """
        return self * self

    def _to_whole(self: Tensor, op: Ops) -> Tensor:
        return self._derive(self._node.alu(op) if self.dtype.is_float else self._node)

    def trunc(self: Tensor) -> Tensor:
        """Rounded toward zero.

        >>> Tensor([-1.5, 1.5]).trunc().tolist()
        [-1.0, 1.0]
        """
        return self._to_whole(Ops.TRUNC)

    def floor(self: Tensor) -> Tensor:
        """Rounded down.

        >>> Tensor([-1.5, 1.5]).floor().tolist()
        [-2.0, 1.0]
        """
        return self._to_whole(Ops.FLOOR)

    def ceil(self: Tensor) -> Tensor:
        """Rounded up.

        >>> Tensor([-1.5, 1.5]).ceil().tolist()
        [-1.0, 2.0]
        """
        return -(-self).floor()

    def round(self: Tensor) -> Tensor:
        """Rounded to the nearest whole number, and a tie to the even one.

        >>> Tensor([1.5, 2.5, 2.6]).round().tolist()
        [2.0, 2.0, 3.0]
        """
        return self._to_whole(Ops.ROUND)

    def isnan(self: Tensor) -> Tensor:
        """Whether each element is NaN.

        >>> Tensor([1.0, float("nan")]).isnan().tolist()
        [False, True]
        """
        return self.ne(self)

    def isinf(self: Tensor, detect_positive: bool = True, detect_negative: bool = True) -> Tensor:
        """Whether each element is an infinity of a sign that is asked for.

        >>> Tensor([1.0, float("inf"), float("-inf")]).isinf(detect_negative=False).tolist()
        [False, True, False]
        """
        x = self._as_float()
        return (x.eq(math.inf) & bool(detect_positive)) | (x.eq(-math.inf) & bool(detect_negative))

    def isfinite(self: Tensor) -> Tensor:
        """Whether each element is neither infinite nor NaN.

        >>> Tensor([1.0, float("inf"), float("nan")]).isfinite().tolist()
        [True, False, False]
        """
        return self._as_float().abs() < math.inf

    def isclose(
        self: Tensor,
        other: Operand,
        rtol: float = 1e-5,
        atol: float = 1e-8,
        equal_nan: bool = False,
    ) -> Tensor:
        """Whether each element equals `other`, or is within `atol + rtol * abs(other)` of it.

        >>> Tensor([1.0, 2.0]).isclose(Tensor([1.000001, 2.1])).tolist()
        [True, False]
        """
        (a, b), _ = self._as_floats(other)
        gap = (a - b).abs()
        close = (a == b) | (gap.isfinite() & (gap <= b.abs() * rtol + atol))
        return close | (a.isnan() & b.isnan()) if equal_nan else close

    def clamp(self: Tensor, min_: Operand | None = None, max_: Operand | None = None) -> Tensor:
        """Each element moved into the bounds. On a bound, the gradient passes.

        >>> Tensor([-5, 1, 5]).clamp(0, 2).tolist()
        [0, 1, 2]
        """
        if min_ is None and max_ is None:
            raise RuntimeError("clamp needs min_, max_ or both")
        result = self if min_ is None else self._or_nan(self < min_, min_).where(min_, self)
        return result if max_ is None else self._or_nan(result > max_, max_).where(max_, result)

    clip = clamp

    def _or_nan(self: Tensor, passed: Tensor, bound: Operand) -> Tensor:
        if isinstance(bound, int) or (isinstance(bound, float) and not math.isnan(bound)):
            return passed
        return passed | self._as_floats(bound)[0][1].isnan()

    def copysign(self: Tensor, other: Operand) -> Tensor:
        """This magnitude with the sign of `other`, even that of -0.0.

        >>> Tensor([1.0, -2.0]).copysign(Tensor([-0.0, 5.0])).tolist()
        [-1.0, 2.0]
        """
        (x, source), dtype = self._as_floats(other)
        return (source.bitcast(signed_of(source.dtype)) < 0).where(-x.abs(), x.abs()).cast(dtype)

    def lerp(self: Tensor, end: Operand, weight: Operand) -> Tensor:
        """The point that is `weight` of the way to `end`, exact at 0 and at 1.

        >>> Tensor([0.0, 10.0]).lerp(20, 0.25).tolist()
        [5.0, 12.5]
        """
        (a, b, w), dtype = self._as_floats(end, weight)
        return (w < 0.5).where(a + (b - a) * w, b - (b - a) * (1 - w)).cast(dtype)

    def alu(self: Tensor, op: Ops, *src: Operand) -> Tensor:
        """One elementwise op of the compiler, on this tensor and `src` in their common dtype.

        >>> from loomgrad.uop.ops import Ops
        >>> Tensor([1, 5]).alu(Ops.MAX, 3).tolist()
        [3, 5]
        """
        if op is Ops.WHERE:
            return self.where(*src)

        def checked(first: UOp, *others: UOp) -> UOp:
            verify([node := first.alu(op, *others)], "tensor")
            return node

        return self._apply(checked, *src)

    def ufix(self: Tensor, x: Operand) -> Tensor:
        """`x` as a tensor on this device. A scalar gets the dtype it would have as an operand.

        >>> Tensor([1.0], dtype="half").ufix(2).dtype
        dtypes.half
        """
        return x if isinstance(x, type(self)) else self._derive(self._promote(self, x)[1])

"""Elementwise tests, rounding, bounds and blends."""

from __future__ import annotations

import math
from typing import Self

from loomgrad.dtype import signed_of
from loomgrad.tensor.casts import Casts
from loomgrad.tensor.promotion import Operand
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.spec import verify


class Elementwise(Casts):
    def sign(self) -> Self:
        """-1, 0 or 1. NaN stays NaN.

        >>> Tensor([-3, 0, 2]).sign().tolist()
        [-1, 0, 1]
        """
        x = self._node
        unit = (x > 0).where(x.const_like(1), (x < 0).where(x.const_like(-1), x.const_like(0)))
        return self._derive(x.ne(x).where(x, unit))

    def square(self) -> Self:
        """Each element times itself.

        >>> Tensor([-3, 2]).square().tolist()
        [9, 4]
        """
        return self * self

    def _to_whole(self, op: Ops) -> Self:
        return self._derive(self._node.alu(op) if self.dtype.is_float else self._node)

    def trunc(self) -> Self:
        """Rounded toward zero.

        >>> Tensor([-1.5, 1.5]).trunc().tolist()
        [-1.0, 1.0]
        """
        return self._to_whole(Ops.TRUNC)

    def floor(self) -> Self:
        """Rounded down.

        >>> Tensor([-1.5, 1.5]).floor().tolist()
        [-2.0, 1.0]
        """
        return self._to_whole(Ops.FLOOR)

    def ceil(self) -> Self:
        """Rounded up.

        >>> Tensor([-1.5, 1.5]).ceil().tolist()
        [-1.0, 2.0]
        """
        return -(-self).floor()

    def round(self) -> Self:
        """Rounded to the nearest whole number, and a tie to the even one.

        >>> Tensor([1.5, 2.5, 2.6]).round().tolist()
        [2.0, 2.0, 3.0]
        """
        return self._to_whole(Ops.ROUND)

    def isnan(self) -> Self:
        """Whether each element is NaN.

        >>> Tensor([1.0, float("nan")]).isnan().tolist()
        [False, True]
        """
        return self.ne(self)

    def isinf(self, detect_positive: bool = True, detect_negative: bool = True) -> Self:
        """Whether each element is an infinity of a sign that is asked for.

        >>> Tensor([1.0, float("inf"), float("-inf")]).isinf(detect_negative=False).tolist()
        [False, True, False]
        """
        x = self._as_float()
        return (x.eq(math.inf) & bool(detect_positive)) | (x.eq(-math.inf) & bool(detect_negative))

    def isfinite(self) -> Self:
        """Whether each element is neither infinite nor NaN.

        >>> Tensor([1.0, float("inf"), float("nan")]).isfinite().tolist()
        [True, False, False]
        """
        return self._as_float().abs() < math.inf

    def isclose(
        self, other: Operand, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Self:
        """Whether each element equals `other`, or is within `atol + rtol * abs(other)` of it.

        >>> Tensor([1.0, 2.0]).isclose(Tensor([1.000001, 2.1])).tolist()
        [True, False]
        """
        (a, b), _ = self._as_floats(other)
        gap = (a - b).abs()
        close = (a == b) | (gap.isfinite() & (gap <= b.abs() * rtol + atol))
        return close | (a.isnan() & b.isnan()) if equal_nan else close

    def clamp(self, min_: Operand | None = None, max_: Operand | None = None) -> Self:
        """Each element moved into the bounds. On a bound, the gradient passes.

        >>> Tensor([-5, 1, 5]).clamp(0, 2).tolist()
        [0, 1, 2]
        """
        if min_ is None and max_ is None:
            raise RuntimeError("clamp needs min_, max_ or both")
        result = self if min_ is None else self._or_nan(self < min_, min_).where(min_, self)
        return result if max_ is None else self._or_nan(result > max_, max_).where(max_, result)

    clip = clamp

    def _or_nan(self, passed: Self, bound: Operand) -> Self:
        if isinstance(bound, int | float) and not math.isnan(bound):
            return passed
        return passed | self._as_floats(bound)[0][1].isnan()

    def copysign(self, other: Operand) -> Self:
        """This magnitude with the sign of `other`, even that of -0.0.

        >>> Tensor([1.0, -2.0]).copysign(Tensor([-0.0, 5.0])).tolist()
        [-1.0, 2.0]
        """
        (x, source), dtype = self._as_floats(other)
        return (source.bitcast(signed_of(source.dtype)) < 0).where(-x.abs(), x.abs()).cast(dtype)

    def lerp(self, end: Operand, weight: Operand) -> Self:
        """The point that is `weight` of the way to `end`, exact at 0 and at 1.

        >>> Tensor([0.0, 10.0]).lerp(20, 0.25).tolist()
        [5.0, 12.5]
        """
        (a, b, w), dtype = self._as_floats(end, weight)
        return (w < 0.5).where(a + (b - a) * w, b - (b - a) * (1 - w)).cast(dtype)

    def alu(self, op: Ops, *src: Operand) -> Self:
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

    def ufix(self, x: Operand) -> Self:
        """`x` as a tensor on this device. A scalar gets the dtype it would have as an operand.

        >>> Tensor([1.0], dtype="half").ufix(2).dtype
        dtypes.half
        """
        return x if isinstance(x, type(self)) else self._derive(self._promote(self, x)[1])

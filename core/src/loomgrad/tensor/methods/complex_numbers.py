"""The ways between real tensors and complex ones, and the arithmetic that takes both."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from loomgrad.dtype import DType, dtypes
from loomgrad.errors import MismatchError
from loomgrad.ops.fourier import Complex, conjugate, joined, multiply
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.arithmetic import Operand
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor


class ComplexNumbers(TensorBase):
    def is_complex(self: Tensor) -> bool:
        """Whether the dtype is complex.

        >>> Tensor([1j]).is_complex()
        True
        """
        return self.dtype.is_complex

    def complex(self: Tensor, imag: Operand) -> Tensor:
        """This real part with an imaginary one.

        >>> Tensor.complex(Tensor([1.0, 2.0]), 3).tolist()
        [(1+3j), (2+3j)]
        """
        (a, b), _ = self._as_floats(imag)
        return a._derive(joined(Complex(a._node, b._node)), b)._into_complex()

    def polar(self: Tensor, angle: Operand) -> Tensor:
        """The complex numbers of this magnitude, at an angle.

        >>> Tensor.polar(Tensor([2.0]), 0).tolist()
        [(2+0j)]
        """
        (length, turn), _ = self._as_floats(angle)
        return (length * turn.cos()).complex(length * turn.sin())

    def view_as_complex(self: Tensor) -> Tensor:
        """A view of a last axis of real and imaginary parts as complex numbers.

        >>> Tensor([[1.0, 2.0]]).view_as_complex().tolist()
        [(1+2j)]
        """
        if self.dtype not in (dtypes.float32, dtypes.float64) or self.shape[-1:] != (2,):
            raise MismatchError(f"complex numbers are pairs of float32 or float64, not {self!r}")
        return self._view(lambda region: region)._into_complex()

    def view_as_real(self: Tensor) -> Tensor:
        """A view of complex numbers with a new last axis, of their real and imaginary parts.

        >>> Tensor([1 + 2j]).view_as_real().tolist()
        [[1.0, 2.0]]
        """
        if not self.dtype.is_complex:
            raise TypeError(f"only a complex tensor has two parts, and this is {self.dtype.name}")
        return self._as_stored()

    @property
    def real(self: Tensor) -> Tensor:
        """A view of the real parts.

        >>> Tensor([1 + 2j]).real.tolist()
        [1.0]
        """
        return self._as_stored()[..., 0] if self.dtype.is_complex else self

    @property
    def imag(self: Tensor) -> Tensor:
        """A view of the imaginary parts of a complex tensor.

        >>> Tensor([1 + 2j]).imag.tolist()
        [2.0]
        """
        if not self.dtype.is_complex:
            raise AttributeError(f"a tensor of {self.dtype.name} has no imaginary part")
        return self._as_stored()[..., 1]

    def conj(self: Tensor) -> Tensor:
        """A copy with the imaginary parts negated.

        >>> Tensor([1 + 2j]).conj().tolist()
        [(1-2j)]
        """
        if not self.dtype.is_complex:
            return self.clone()
        pairs = self._as_stored()
        return pairs._derive(conjugate(pairs._node))._into_complex()

    def angle(self: Tensor) -> Tensor:
        """The angle from the positive real axis, from -π to π.

        >>> [round(each, 4) for each in Tensor([1j, -1]).angle().tolist()]
        [1.5708, 3.1416]
        """
        if self.dtype.is_complex:
            return self.imag.atan2(self.real)
        return self.const_like(0).atan2(self.eq(0).where(1, self))

    def _into_complex(self: Tensor) -> Tensor:
        """A complex tensor that takes the place of this new one, whose last axis has the parts."""
        from loomgrad.tensor import ComplexTensor

        return ComplexTensor._at(self._impl)

    def _complex_operand(self: Tensor, x: Any, dtype: DType) -> Tensor:
        """An operand as a tensor of a complex `dtype`."""
        if isinstance(x, int | float | builtins.complex):
            return type(self)(x, self.device, dtype, requires_grad=False)
        z = self._as_tensor(x)
        return z if z.dtype is dtype else z.cast(dtype)

    def _complex_binary(self: Tensor, op: Ops | None, dtype: DType, *given: Any) -> Tensor:
        """A real operand scales the pairs. In all other cases it becomes complex."""
        if op not in _ARITHMETIC:
            raise TypeError("complex numbers have no order, remainders or bits: take abs() or real")
        a, b = given[::-1] if op is Ops.MUL and not _is_complex(given[0]) else given
        x = self._complex_operand(a, dtype)
        if op in (Ops.MUL, Ops.FDIV) and not _is_complex(b):
            factor = self._as_tensor(b).unsqueeze(-1) if isinstance(b, TensorBase) else b
            return x._as_stored()._binary(op, factor)._into_complex()
        if op is Ops.POW and isinstance(b, int | float) and b % 1 == 0:
            return _whole_power(x, int(b))
        return _ARITHMETIC[op](x, self._complex_operand(b, dtype))

    def _complex_product(self: Tensor, other: Tensor, axes: Sequence[int], dtype: DType) -> Tensor:
        """`_sum_of_products`, as four real ones, or as two if a factor is real."""
        (a, *b), (c, *d) = ([x.real, x.imag] if x.dtype.is_complex else [x] for x in (self, other))

        def product(x: Tensor, y: Tensor) -> Tensor:
            return x._sum_of_products(y, axes, dtype.part)

        real = product(a, c) - product(b[0], d[0]) if b and d else product(a, c)
        imag = [product(a, each) for each in d] + [product(each, c) for each in b]
        return real.complex(sum(imag[1:], imag[0]) if imag else 0)


def _is_complex(x: Any) -> bool:
    return isinstance(x, TensorBase) and x.dtype.is_complex


def _multiply(x: Tensor, y: Tensor) -> Tensor:
    a, b = x._as_stored(), y._as_stored()
    return a._derive(multiply(a._node, b._node), b)._into_complex()


def _divide(x: Tensor, y: Tensor) -> Tensor:
    """The divisor is first scaled to a magnitude near 1, so that its square stays in range."""
    scale = y.real.abs().maximum(y.imag.abs()).detach()
    unit = y / scale
    return x * unit.conj() / (unit.real.square() + unit.imag.square()) / scale


def _whole_power(x: Tensor, count: int) -> Tensor:
    base = 1 / x if count < 0 else x
    power = base.clone() if count else x.ones_like()
    for bit in f"{abs(count):b}"[1:]:
        power = power * power * base if bit == "1" else power * power
    return power


def _power(x: Tensor, y: Tensor) -> Tensor:
    is_zero = x.eq(0) & ((y.real > 0) | y.eq(0))
    return (is_zero & y.ne(0)).where(0, (is_zero.where(1, x).log() * y).exp())


_ARITHMETIC: dict[Ops | None, Callable[[Tensor, Tensor], Tensor]] = {
    Ops.ADD: lambda x, y: (x._as_stored() + y._as_stored())._into_complex(),
    Ops.SUB: lambda x, y: (x._as_stored() - y._as_stored())._into_complex(),
    Ops.MUL: _multiply,
    Ops.FDIV: _divide,
    Ops.POW: _power,
    Ops.CMPEQ: lambda x, y: x.real.eq(y.real) & x.imag.eq(y.imag),
    Ops.CMPNE: lambda x, y: x.real.ne(y.real) | x.imag.ne(y.imag),
}

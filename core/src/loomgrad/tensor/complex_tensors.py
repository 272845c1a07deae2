"""What a complex tensor does otherwise than a real one. Its storage has a last axis of two parts.

So the compiler, the JIT and autodiff see only floats. The gradient of those pairs is
∂L/∂real + i ∂L/∂imag, which is PyTorch's convention.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import numpy.typing as npt

from loomgrad.dtype import DType, DTypeLike, complex_of, least_upper_dtype, to_dtype
from loomgrad.errors import MismatchError
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.methods.arranging import padding_pairs
from loomgrad.tensor.methods.indexing import fill_ellipsis
from loomgrad.tensor.methods.reductions import Axes
from loomgrad.tensor.storage.host_data import from_pairs
from loomgrad.tensor.storage.versions import View
from loomgrad.tensor.symbolic import as_numbers
from loomgrad.uop import tensors
from loomgrad.uop.args import Slice
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.tensor import Tensor

    _Base = Tensor
else:  # `ComplexTensor` puts it before `Tensor`, which does not exist yet
    _Base = TensorBase

# The methods of `Tensor` that are right as they are, given those below. All others are refused.
_INHERITED = """
    add allclose angle cat chunk conj const_like data diag diagonal div dot element_size empty_like
    eq expand flatten flip full_like fuse image_dot is_complex is_floating_point is_param_ isnan
    item kernelize masked_fill matmul meshgrid mul nbytes ne numel numpy ones_like permute pow
    rand_like randn_like realize rearrange repeat repeat_interleave replace requires_grad_ reshape
    roll schedule schedule_with_vars sequential shard_ shard_like shrink shrink_to size split square
    squeeze stack sub to to_ tolist transpose unflatten unfold unsqueeze view view_as_real
    zeros_like
""".split()


def _of_pairs(name: str) -> Callable[..., Tensor]:
    """A method that acts on the real and the imaginary parts alike, and names no axis."""

    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        pairs: Tensor = getattr(self._as_stored(), name)(*args, **options)
        return pairs._into_complex()

    return method


def _of_each_part(name: str) -> Callable[..., Tensor]:
    """A method that is linear."""

    def method(self: Tensor, *args: Any, **options: Any) -> Tensor:
        a, b = (getattr(each, name)(*args, **options) for each in (self.real, self.imag))
        found: Tensor = a.complex(b)
        return found

    return method


class OnPairs(_Base):
    def __new__(cls, *args: Any, **options: Any) -> Any:
        """The data decides whether a new tensor is complex."""
        return _real_class()(*args, **options)

    def __init__(self, *args: Any, **options: Any) -> None:
        pass

    @property
    def shape(self) -> tuple[Any, ...]:
        shape = self._impl.shape[:-1]
        return as_numbers(shape) if UOp in map(type, shape) else shape

    @property
    def ndim(self) -> int:
        return len(self._impl.shape) - 1

    @property
    def dtype(self) -> DType:
        return complex_of(self._impl.storage.version.dtype)

    @property
    def _node(self) -> NoReturn:
        raise TypeError(
            f"this operation takes real tensors, not one of {self.dtype.name}:"
            " give it real, imag, abs() or view_as_real()"
        )

    def _as_stored(self) -> Tensor:  # type: ignore[override]
        impl = self._use()
        return _real_class()._at(View(impl, impl.region))

    def _view(self, move: Callable[..., UOp], *args: Any) -> Any:
        """The axis of the parts stays last."""
        if move is tensors.unfold:
            return super()._view(lambda x: tensors.transpose(move(x, *args)))
        last = {tensors.permute: self.ndim, tensors.shrink: Slice(0, 2)}.get(move, 2)
        is_per_axis = move in (tensors.reshape, tensors.expand, tensors.permute, tensors.shrink)
        return super()._view(move, *([(*args[0], last)] if is_per_axis else args))

    def _read(self) -> npt.NDArray[Any]:
        return from_pairs(self._as_stored()._read())

    def _stored_operand(self, x: object, convert: bool) -> Tensor:
        """The pairs of a value that is to be written."""
        device = None if self._on_disk else self.device
        z = x if isinstance(x, _real_class()) else _real_class()(x, device, self.dtype)
        z = z.to(device) if z._on_disk else z
        if not convert and least_upper_dtype(z.dtype, self.dtype) is not self.dtype:
            raise MismatchError(f"cannot write {z.dtype.name} to {self.dtype.name}: cast it first")
        return (z if z.dtype is self.dtype else z.cast(self.dtype))._as_stored()

    def assign(self, x: object) -> Tensor:
        self._as_stored().assign(self._stored_operand(x, convert=False))
        return self

    def _stored_index(self, indices: Any) -> tuple[Any, ...]:
        fill_ellipsis(entries := self._entries(indices), self.shape)  # which counts them
        return *entries, slice(None)

    def __getitem__(self, indices: Any) -> Any:
        return self._as_stored()[self._stored_index(indices)]._into_complex()

    def __setitem__(self, indices: Any, value: object) -> None:
        self._as_stored()[self._stored_index(indices)] = self._stored_operand(value, convert=True)

    def __dlpack__(self, **_: Any) -> NoReturn:
        raise BufferError("a complex tensor cannot share its memory, but its view_as_real() can")

    def backward(self, gradient: Any = None) -> Any:
        self._as_stored().backward(self._stored_seed(gradient))
        return self

    def gradient(self, *targets: Tensor, gradient: Any = None, **options: Any) -> Any:
        return self._as_stored().gradient(*targets, gradient=self._stored_seed(gradient), **options)

    def _stored_seed(self, gradient: Any) -> Any:
        if gradient is None:
            raise RuntimeError("a loss must be real: the gradient of a complex one must be given")
        return self._stored_operand(gradient, convert=True)

    def cast(self, dtype: DTypeLike) -> Tensor:
        if not (target := to_dtype(dtype)).is_complex:
            raise TypeError(f"a cast to {target.name} would lose the imaginary part: take real")
        return self._as_stored().cast(target.part)._into_complex()

    clone, contiguous, detach, neg = map(_of_pairs, ("clone", "contiguous", "detach", "neg"))
    contiguous_backward = _of_pairs("contiguous_backward")
    cumsum, gather, triu, tril = map(_of_each_part, ("cumsum", "gather", "triu", "tril"))
    masked_select, _take = map(_of_each_part, ("masked_select", "_take"))

    def shard(self, devices: Sequence[str], axis: int | None = None) -> Tensor:
        if axis is not None and not self.ndim:
            raise IndexError(f"a 0-d tensor has no axis {axis} to split")
        axis = None if axis is None else self._axis(axis)
        return self._as_stored().shard(devices, axis)._into_complex()

    def pad(self, padding: Sequence[Any], mode: str = "constant", value: Any = 0) -> Tensor:
        pairs = padding_pairs(padding, self.shape)
        if value == 0:
            return self._as_stored().pad([*pairs, None], mode)._into_complex()
        real, imag = self.real.pad(pairs, mode, value.real), self.imag.pad(pairs, mode, value.imag)
        return real.complex(imag)

    def sum(
        self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        z = self if dtype is None else self.cast(dtype)
        return z._as_stored().sum(self._axes(axis), keepdim)._into_complex()

    def mean(self, axis: Axes = None, keepdim: bool = False) -> Tensor:
        return self._as_stored().mean(self._axes(axis), keepdim)._into_complex()

    def prod(
        self, axis: Axes = None, keepdim: bool = False, dtype: DTypeLike | None = None
    ) -> Tensor:
        """Halves each axis until one element is left."""
        z, axes = self.cast(dtype or self.dtype), self._axes(axis)
        for each in axes:
            while (size := int(z._static_size(each, "multiply along"))) != 1:
                half = max(-(-size // 2), 1)
                padding = [(0, 2 * half - size) if at == each else None for at in range(z.ndim)]
                low, high = (z.pad(padding, value=1) if 2 * half > size else z).chunk(2, each)
                z = low * high
        return z if keepdim else z.reshape([n for at, n in enumerate(z.shape) if at not in axes])

    def norm(self, p: Any = "fro", *args: Any, **options: Any) -> Tensor:
        if p == "nuc":
            raise TypeError("the nuclear norm is not implemented for complex tensors")
        return self.abs().norm(p, *args, **options)

    def abs(self) -> Tensor:
        return self.real.hypot(self.imag)

    def reciprocal(self) -> Tensor:
        return 1 / self

    def exp(self) -> Tensor:
        return self.real.exp().polar(self.imag)

    def log(self) -> Tensor:
        return self.abs().log().complex(self.angle())

    def sqrt(self) -> Tensor:
        """The larger part is found without cancellation, and the other from it."""
        a, b = self.real, self.imag
        large = ((a < 0).where(-a, a) * 0.5 + self.abs() * 0.5).sqrt()
        small, sign = b / large.eq(0).where(1, large * 2), b.const_like(1).copysign(b.detach())
        return (a < 0).where(small * sign, large).complex((a < 0).where(large * sign, small))

    def isinf(self, *args: bool, **options: bool) -> Tensor:
        return self.real.isinf(*args, **options) | self.imag.isinf(*args, **options)

    def isfinite(self) -> Tensor:
        return self.real.isfinite() & self.imag.isfinite()

    def isclose(
        self, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
    ) -> Tensor:
        other = self._complex_operand(other, self.dtype)
        gap = (self - other).abs()
        close: Tensor = self.eq(other) | (gap.isfinite() & (gap <= other.abs() * rtol + atol))
        return close | (self.isnan() & other.isnan()) if equal_nan else close


def _real_class() -> type[Tensor]:
    from loomgrad.tensor import Tensor

    return Tensor


def refuse_the_rest(kind: type[Tensor], real: type[Tensor]) -> None:
    """Has each method that is not known to be right for complex numbers say so."""

    def refusal(method: Callable[..., Any], name: str) -> Callable[..., NoReturn]:
        @functools.wraps(method, assigned=("__name__",))
        def refuse(self: Tensor, *args: Any, **options: Any) -> NoReturn:
            raise TypeError(f"{name} takes real tensors, not one of {self.dtype.name}")

        return refuse

    for name in set(dir(real)).difference(_INHERITED, vars(OnPairs), dir(object)):
        member = inspect.getattr_static(real, name)
        if isinstance(member, classmethod) and name not in ("_at", "_of"):
            setattr(kind, name, staticmethod(getattr(real, name)))
        elif inspect.isfunction(member) and not name.startswith("_"):
            setattr(kind, name, refusal(member, name))

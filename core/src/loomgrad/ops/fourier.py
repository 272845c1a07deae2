"""The discrete Fourier transform along an axis. Complex numbers are a last axis of two floats.

It decomposes by Cooley and Tukey's rule into shorter ones, and at a large prime by Bluestein's.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from loomgrad.dtype import DType
from loomgrad.ops.batching import Batch
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape, Size, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.placement import Placement
from loomgrad.uop.shapes import product, size_hint, tidy, with_size

Kind: TypeAlias = Literal["forward", "inverse", "real forward", "real inverse"]
"""A real transform goes between n floats and the first n // 2 + 1 frequencies."""

_OPPOSITES = {"forward": "inverse", "real forward": "real inverse"}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
_DIRECT = 32  # up to this length, the sums are written out


@dataclass(frozen=True)
class Complex:
    """Two nodes, of a graph or of a kernel."""

    real: UOp
    imag: UOp

    def __add__(self, other: Complex) -> Complex:
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: Complex) -> Complex:
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: Complex) -> Complex:
        a, b, c, d = self.real, self.imag, other.real, other.imag
        return Complex(a.alu(Ops.MULACC, c, -(b * d)), a.alu(Ops.MULACC, d, b * c))

    def scaled(self, factor: float) -> Complex:
        return self if factor == 1 else Complex(self.real * factor, self.imag * factor)

    def conj(self) -> Complex:
        return Complex(self.real, -self.imag)

    def turned(self, sign: int) -> Complex:
        """Times i, or with a negative sign times -i."""
        return Complex(-self.imag, self.real) if sign > 0 else Complex(self.imag, -self.real)

    def only(self, condition: UOp) -> Complex:
        return Complex(condition.where(self.real, 0), condition.where(self.imag, 0))


def conjugate(x: UOp) -> UOp:
    return tensors.iota(2).eq(0).where(x, -x)


def multiply(x: UOp, y: UOp) -> UOp:
    """The product of two arrays of pairs, in a form that is one kernel."""
    return x * _last(y, 0, 1) - conjugate(_last(x, 1, 2, -1)) * _last(y, 1, 1)


def joined(z: Complex) -> UOp:
    real, imag = (tensors.unsqueeze(each, -1) for each in (z.real, z.imag))
    return tensors.iota(2).eq(0).where(real, imag)


def sign_of(kind: Kind) -> int:
    """That of the exponent."""
    return 1 if kind.endswith("inverse") else -1


def root(power: UOp, n: int, sign: int, dtype: DType) -> Complex:
    """exp(sign 2πi power / n). Whole quarter turns are taken off in integers, and so exactly."""
    quarters = (power * 8 + n).floordiv(2 * n)
    angle = (power * 4 - quarters * n).cast(dtype) * (math.pi / 2 / n)
    cos, sin, quarter = angle.alu(Ops.COS), angle.alu(Ops.SIN), quarters.floormod(4)
    cos, sin = (quarter.floormod(2).eq(0).where(*each) for each in ((cos, -sin), (sin, cos)))
    found = Complex(*[(quarter < 2).where(each, -each) for each in (cos, sin)])
    return found if sign > 0 else found.conj()


def chirp(at: UOp, n: int, sign: int, dtype: DType) -> Complex:
    """exp(sign πi at² / n). Between two products with it, a transform is a convolution."""
    return root((at * at).floormod(2 * n), 2 * n, sign, dtype)


def chirp_filter(at: UOp, n: int, size: int, sign: int, dtype: DType) -> Complex:
    """What that convolution is with, when it is a circular one of `size`."""
    lag = at.minimum(size - at)
    return chirp(lag, n, -sign, dtype).only(lag < n)


def convolution_size(n: int) -> int:
    """The least that Bluestein's algorithm needs, among those with few and small odd factors."""
    return min(odd << ((2 * n - 2) // odd).bit_length() for odd in (1, 3, 5, 9, 15, 25))


def factors(n: int) -> list[int]:
    """Its two factors that are nearest to each other, the smaller first."""
    first = next(each for each in range(math.isqrt(n), 0, -1) if n % each == 0)
    return [first, n // first]


@operation("fft", symbolic=True)
def fft(x: UOp, *, axis: int, n: int, kind: Kind, scale: float = 1.0) -> UOp:
    """`scale` times the transform of length `n` along `axis`, which is counted from the front."""
    last = len(x.shape) - (1 if kind == "real forward" else 2)
    if axis != last:
        y = fft(_swapped(x, axis, last), axis=last, n=n, kind=kind, scale=scale)
        return _swapped(y, axis, last)
    if kind.startswith("real"):
        return (_of_real if kind == "real forward" else _to_real)(x, n, scale)
    if n <= _DIRECT:
        return _direct(x, n, kind, scale)
    first, second = factors(n)
    if first == 1:
        return _bluestein(x, n, kind, scale)
    stage = fft_stage(tensors.reshape(x, (*x.shape[:-2], first, second, 2)), kind=kind)
    return tensors.reshape(fft(stage, axis=axis, n=second, kind=kind, scale=scale), x.shape)


@fft.register_types
def _types(x: UOp, *, axis: int, n: int, kind: Kind, scale: float = 1.0) -> list[ValueType]:
    if kind == "real forward":
        return [((*with_size(x.shape, axis, n // 2 + 1), 2), x.dtype)]
    return [(with_size(x.shape[:-1], axis, n) if kind == "real inverse" else x.shape, x.dtype)]


@fft.register_vjp
def _vjp(g: UOp, y: UOp, x: UOp, *, axis: int, n: int, kind: Kind, scale: float = 1.0) -> list[UOp]:
    """The opposite transform. In a real one, most frequencies stand for two."""
    opposite = _OPPOSITES[kind]
    options: dict[str, Any] = {"axis": axis, "n": n, "kind": opposite, "scale": scale}
    if not kind.startswith("real"):
        return [fft(g, **options)]
    at = tensors.positions((g if kind == "real forward" else x).shape, axis)
    is_doubled = (at > 0) & (at * 2 < n)
    if kind == "real forward":
        return [fft(g * is_doubled.where(g.const_like(0.5), 1), **options)]
    return [fft(g, **options) * is_doubled.where(g.const_like(2), 1)]


@fft.register_batching
def _batched(batch: Batch, node: UOp) -> Any:
    options = node.arg.keywords
    return fft(batch.of(node.src[0]), **options | {"axis": options["axis"] + 1})


@fft.register_sharding
def _placement(x: UOp, *, axis: int, kind: Kind, **_: Any) -> Placement:
    """Each device needs whole lines, with both their parts."""
    is_kept = x.axis not in (axis, len(x.shape) - (kind != "real forward"))
    return Placement(x.axis, (x.axis,)) if is_kept else Placement(None, (None,))


@operation("fft_stage", symbolic=True)
def fft_stage(x: UOp, *, kind: Kind) -> UOp:
    """Half of the four-step algorithm: transforms of columns, twiddles and a transposition."""
    axis, (rows, columns) = len(x.shape) - 3, _lengths(x.shape[-3:-1])
    powers = tensors.unsqueeze(tensors.iota(rows), 1) * tensors.iota(columns)
    twiddles = _table(root(powers, rows * columns, sign_of(kind), x.dtype), x)
    return _swapped(multiply(fft(x, axis=axis, n=rows, kind=kind), twiddles), axis, axis + 1)


@fft_stage.register_types
def _stage_types(x: UOp, *, kind: Kind) -> list[ValueType]:
    return [((*x.shape[:-3], x.shape[-2], x.shape[-3], 2), x.dtype)]


def _lengths(shape: Shape) -> list[int]:
    return [size for size in shape if isinstance(size, int)]


def _swapped(x: UOp, a: int, b: int) -> UOp:
    return tensors.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(len(x.shape))])


def _last(x: UOp, start: int, size: int, step: int = 1, before: int = 0) -> UOp:
    """A slice of the last axis, or of one that is `before` it."""
    slices = [Slice(0, each) for each in x.shape]
    slices[-1 - before] = Slice(start, size, step)
    return tensors.shrink(x, slices)


def _table(z: Complex, like: UOp) -> UOp:
    """It is stored, since sines cost more than loads."""
    return tensors.contiguous(tensors.to_device(joined(z), like.device))


def _padded(x: UOp, count: int) -> UOp:
    return tensors.pad_or_crop(x, [*[(0, 0)] * (len(x.shape) - 2), (0, count), (0, 0)])


def _along_rows(x: UOp, kind: Kind, scale: float = 1.0) -> UOp:
    return fft(x, axis=len(x.shape) - 2, n=x.shape[-2], kind=kind, scale=scale)  # type: ignore[no-any-return]


def _direct(x: UOp, n: int, kind: Kind, scale: float) -> UOp:
    powers = (tensors.unsqueeze(tensors.iota(n), 1) * tensors.iota(n)).floormod(n)
    roots = _table(root(powers, n, sign_of(kind), x.dtype).scaled(scale), x)
    terms = multiply(tensors.unsqueeze(x, -3), roots)
    return tensors.reshape(tensors.reduce(terms, Ops.ADD, [len(x.shape) - 1]), x.shape)


def _bluestein(x: UOp, n: int, kind: Kind, scale: float) -> UOp:
    size, sign = convolution_size(n), sign_of(kind)
    weights = _table(chirp(tensors.iota(n), n, sign, x.dtype), x)
    signal = tensors.contiguous(_padded(multiply(x, weights), size - n))
    kernel = _table(chirp_filter(tensors.iota(size), n, size, sign, x.dtype), x)
    spectrum = multiply(_along_rows(signal, "forward"), _along_rows(kernel, "forward"))
    convolved = _along_rows(tensors.contiguous(spectrum), "inverse", scale / size)
    return multiply(_last(convolved, 0, n, before=1), weights)


def _of_real(x: UOp, n: int, scale: float) -> UOp:
    half = n // 2
    if n % 2:
        whole = _along_rows(joined(Complex(x, x.const_like(0))), "forward", scale)
        return _last(whole, 0, half + 1, before=1)
    packed = _along_rows(tensors.reshape(x, (*x.shape[:-1], half, 2)), "forward", scale / 2)
    wrapped = tensors.concatenate([packed, _last(packed, 0, 1, before=1)], len(x.shape) - 1)
    return _mixed(wrapped, half + 1, n, -1)


def _to_real(x: UOp, n: int, scale: float) -> UOp:
    half, shape = n // 2, (*x.shape[:-2], n)
    at = tensors.unsqueeze(tensors.iota(half + 1), 1)
    x = (((at > 0) & (at * 2 < n)) | tensors.iota(2).eq(0)).where(x, 0)
    if n % 2:
        whole = _along_rows(_padded((at > 0).where(x * 2, x), half), "inverse", scale)
        return tensors.reshape(_last(whole, 0, 1), shape)
    packed = tensors.contiguous(_mixed(x, half, n, 1))
    return tensors.reshape(_along_rows(packed, "inverse", scale), shape)


def _mixed(x: UOp, count: int, n: int, sign: int) -> UOp:
    """Converts between the spectrum of n floats and that of the same as n / 2 complex numbers.

    `x` has the frequencies up to n / 2, and the result the first `count`.
    """
    own, mirrored = _last(x, 0, count, before=1), _last(x, n // 2, count, -1, before=1)
    turns = _table(root(tensors.iota(count), n, sign, x.dtype).turned(sign), x)
    return own + conjugate(mirrored) + multiply(own - conjugate(mirrored), turns)


def _flops(shape: Shape, *, n: int = 0) -> Size:
    """The usual count, of 5 n log₂ n for n complex numbers."""
    return tidy(product(shape) * math.ceil(2.5 * math.log2(n or size_hint(shape[-3]))))


fft.flops = fft_stage.flops = _flops
fft.register_fixed_sizes(
    lambda x, *, axis, kind: (x.shape[axis], *x.shape[-1:] * (kind != "real forward"))
)
fft_stage.register_fixed_sizes(lambda x: x.shape[-3:])

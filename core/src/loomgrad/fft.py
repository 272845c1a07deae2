"""Discrete Fourier transforms, with the names and defaults of `torch.fft`. See docs/fft.md."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

from loomgrad import ops
from loomgrad.dtype import accumulator_of, complex_of, least_upper_float
from loomgrad.errors import MismatchError
from loomgrad.ops.fourier import Kind
from loomgrad.tensor import Tensor
from loomgrad.uop import tensors
from loomgrad.uop.shapes import with_size

Sizes: TypeAlias = Sequence[int] | None
Dims: TypeAlias = int | Sequence[int] | None

# For each `norm`, the power of n by which a forward transform is divided. An inverse has the rest.
_POWERS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}


def _along(x: Tensor, axis: int, n: int, kind: Kind, norm: str | None) -> Tensor:
    """One transform, of `x` cut or padded with zeros to the length that it takes."""
    if norm not in _POWERS:
        raise ValueError(f"norm is 'backward', 'ortho' or 'forward', not {norm!r}")
    if n < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    dtype = accumulator_of(least_upper_float(x.dtype.part))
    if kind == "real forward" and x.dtype.is_complex:
        raise TypeError(f"a real transform cannot take {x.dtype.name}: use fft")
    x = x.cast(dtype if kind == "real forward" else complex_of(dtype))
    stored, length = x._as_stored(), n // 2 + 1 if kind == "real inverse" else n
    if (size := x.shape[axis]) != length:
        stored = stored.pad(
            [(0, length - size) if at == axis else None for at in range(stored.ndim)]
        )
    node = tensors.reshape(stored._node, with_size(stored.shape, axis, length))
    power = _POWERS[norm] if kind.endswith("forward") else 1 - _POWERS[norm]
    y = stored._derive(ops.fft(node, axis=axis, n=n, kind=kind, scale=n**-power))
    return y if kind == "real inverse" else y._into_complex()


def _transform(x: Tensor, s: Sizes, dim: Dims, norm: str | None, kind: Kind) -> Tensor:
    """Of a real transform's axes, only the last is halved."""
    axes = x._axes([*range(-len(s), 0)] if dim is None and s else dim)
    sizes = [-1] * len(axes) if s is None else list(s)
    if not axes or len(sizes) != len(axes):
        raise MismatchError(f"cannot transform axes {dim} of shape {x.shape} to sizes {s}")
    steps: list[tuple[int, int, Kind]] = []
    for axis, size in zip(axes, sizes, strict=True):
        own: Kind = kind if axis == axes[-1] else "forward" if "forward" in kind else "inverse"
        if size == -1:
            size = x._static_size(axis, "transform")
            size = 2 * (size - 1) if own == "real inverse" else size
        steps.append((axis, operator.index(size), own))
    for step in steps if kind == "real inverse" else reversed(steps):
        x = _along(x, *step, norm)
    return x


def _one(n: int | None) -> Sizes:
    """Only in a list of sizes does -1 keep a length."""
    if n is not None and n < 1:
        raise ValueError(f"a transform needs at least one point, not {n}")
    return None if n is None else [n]


def fft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The transform along `dim`, which is first cut or padded with zeros to `n` points.

    `norm` says which direction divides by n: "backward", "forward", or with "ortho" each by √n.

    >>> fft(Tensor([1, 2, 3, 4])).tolist()
    [(10+0j), (-2+2j), (-2+0j), (-2-2j)]
    """
    return _transform(input, _one(n), dim, norm, "forward")


def ifft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `fft`."""
    return _transform(input, _one(n), dim, norm, "inverse")


def rfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The first n // 2 + 1 frequencies of a real signal. The others are their conjugates."""
    return _transform(input, _one(n), dim, norm, "real forward")


def irfft(input: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
    """The inverse of `rfft`. An odd `n` must be given.

    >>> irfft(rfft(Tensor([1, 2, 3, 4]))).tolist()
    [1.0, 2.0, 3.0, 4.0]
    """
    return _transform(input, _one(n), dim, norm, "real inverse")


def fftn(input: Tensor, s: Sizes = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """`fft` along each of `dim`: by default the last `len(s)` axes, or all."""
    return _transform(input, s, dim, norm, "forward")


def ifftn(input: Tensor, s: Sizes = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The inverse of `fftn`."""
    return _transform(input, s, dim, norm, "inverse")


def rfftn(input: Tensor, s: Sizes = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """`rfft` along the last of `dim`, and `fft` along the others."""
    return _transform(input, s, dim, norm, "real forward")


def irfftn(input: Tensor, s: Sizes = None, dim: Dims = None, norm: str | None = None) -> Tensor:
    """The inverse of `rfftn`."""
    return _transform(input, s, dim, norm, "real inverse")


def fft2(input: Tensor, s: Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """`fftn`, by default of the last two axes."""
    return fftn(input, s, dim, norm)


def ifft2(input: Tensor, s: Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `fft2`."""
    return ifftn(input, s, dim, norm)


def rfft2(input: Tensor, s: Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """`rfftn`, by default of the last two axes."""
    return rfftn(input, s, dim, norm)


def irfft2(input: Tensor, s: Sizes = None, dim: Dims = (-2, -1), norm: str | None = None) -> Tensor:
    """The inverse of `rfft2`."""
    return irfftn(input, s, dim, norm)


def fftfreq(n: int, d: float = 1.0, **kw: Any) -> Tensor:
    """The frequencies of `fft`, for samples that are `d` apart.

    >>> fftfreq(4).tolist()
    [0.0, 0.25, -0.5, -0.25]
    """
    return ifftshift(Tensor.arange(-(n // 2), n - n // 2, 1.0, **kw)) / (n * d)


def rfftfreq(n: int, d: float = 1.0, **kw: Any) -> Tensor:
    """The frequencies of `rfft`."""
    return Tensor.arange(0, n // 2 + 1, 1.0, **kw) / (n * d)


def fftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """Moves frequency 0 to the middle of each of `dim`, or of all axes.

    >>> fftshift(fftfreq(4)).tolist()
    [-0.5, -0.25, 0.0, 0.25]
    """
    axes = input._axes(dim)
    return input.roll([input.shape[axis] // 2 for axis in axes], axes)


def ifftshift(input: Tensor, dim: Dims = None) -> Tensor:
    """The inverse of `fftshift`."""
    axes = input._axes(dim)
    return input.roll([-(input.shape[axis] // 2) for axis in axes], axes)


def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool = True,
) -> Tensor:
    """The transforms of overlapping frames of the last axis, as (..., frequencies, frames).

    Frames are `hop_length` apart, or a quarter of their length. With `center` the signal is padded
    so that the first is centred on its start. A real signal is `onesided` by default.

    >>> stft(Tensor.ones(3, 100), 16).shape
    (3, 9, 26)
    """
    hop = n_fft // 4 if hop_length is None else hop_length
    length = n_fft if win_length is None else win_length
    if hop < 1 or not 0 < length <= n_fft:
        raise ValueError(f"frames of {n_fft} cannot have a hop of {hop} and a window of {length}")
    if window is not None and window.shape != (length,):
        raise MismatchError(f"a window of shape {window.shape} is not of win_length {length}")
    # It is stored, since each sample is read for several frames.
    x = input.pad((n_fft // 2,) * 2, pad_mode).contiguous() if center else input
    frames = x.unfold(-1, n_fft, hop)
    if window is not None or length < n_fft:
        window = Tensor.ones(length, device=x.device, dtype=x.dtype) if window is None else window
        frames = frames * window.pad(((n_fft - length) // 2, (n_fft - length + 1) // 2))
    is_halved = not frames.dtype.is_complex if onesided is None else onesided
    y = (rfft if is_halved else fft)(frames, norm="ortho" if normalized else None).transpose(-1, -2)
    return y if return_complex else y.view_as_real()


__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "ifft", "ifft2", "ifftn", "ifftshift", "irfft",
    "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn", "stft",
]  # fmt: skip

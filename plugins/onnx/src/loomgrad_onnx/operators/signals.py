"""Fourier transforms, as products with the matrix of the transform."""

import numpy as np

from loomgrad import Tensor, dtypes
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import widened


def _transform(x: Tensor, length: int, bins: int, inverse: bool) -> Tensor:
    """Transforms (..., samples, 1 or 2 parts) into (..., bins, 2)."""
    x = widened(x)[..., :length, :]
    turns = np.arange(length) * (2 * np.pi / length)
    roots = np.stack([np.cos(turns), np.sin(turns) * (1 if inverse else -1)], 1).round(15)
    powers = (
        Tensor.arange(x.shape[-2], dtype=dtypes.int64).unsqueeze(1) * Tensor.arange(bins) % length
    )
    real, imaginary = Tensor(roots, dtype=x.dtype)[powers].chunk(2, 2)
    rows = [real.cat(imaginary, dim=2), (-imaginary).cat(real, dim=2)][: x.shape[-1]]
    matrix = Tensor.stack(*rows, dim=1).reshape(-1, 2 * bins)
    return (x.flatten(-2) @ matrix).unflatten(-1, (bins, 2))


@implements("DFT", since=20)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    signal = x.transpose(axis, -2)
    if inverse and onesided:
        length = length or 2 * (signal.shape[-2] - 1)
        half = signal[..., : length // 2 + 1, :]
        at = Tensor.arange(half.shape[-2]).unsqueeze(1)
        mirrored = ((at > 0) & (at * 2 < length)).where(2, 1)  # these bins stand for two
        y = _transform(widened(half) * mirrored, length, length, True)[..., :1]
    else:
        length = length or signal.shape[-2]
        y = _transform(signal, length, length // 2 + 1 if onesided else length, bool(inverse))
    return (y / length if inverse else y).transpose(axis, -2).cast(x.dtype)


@implements("DFT", since=17)
def dft_by_attribute(
    x: Tensor, length: int | None = None, *, axis: int = 1, inverse: int = 0, onesided: int = 0
) -> Tensor:
    return dft(x, length, axis, inverse=inverse, onesided=onesided)


@implements("STFT")
def stft(
    x: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    length = length or (x.shape[1] if window is None else len(window))
    signal = x if x.ndim == 3 else x.unsqueeze(2)
    frames = widened(signal).unfold(1, length, step).transpose(2, 3)
    return dft(frames if window is None else frames * window.unsqueeze(1), onesided=onesided).cast(
        x.dtype
    )

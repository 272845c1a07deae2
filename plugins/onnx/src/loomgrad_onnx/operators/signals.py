"""Fourier transforms. The last axis of a signal has its real part, or both parts."""

from loomgrad import Tensor, fft
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import from_start, widened


def _signal(x: Tensor) -> Tensor:
    return widened(x).view_as_complex() if x.shape[-1] == 2 else widened(x)[..., 0]


@implements("DFT", since=20)
def dft(
    x: Tensor, length: int | None = None, axis: int = -2, *, inverse: int = 0, onesided: int = 0
) -> Tensor:
    signal, axis = _signal(x), from_start(axis, x.ndim)
    if inverse and onesided:
        return fft.irfft(signal, length, axis).unsqueeze(-1).cast(x.dtype)
    transform = fft.ifft if inverse else fft.rfft if onesided else fft.fft
    return transform(signal, length, axis).view_as_real().cast(x.dtype)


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
    signal = _signal(x if x.ndim == 3 else x.unsqueeze(2))
    y = fft.stft(signal, length, step, window=window, center=False, onesided=bool(onesided))
    return y.transpose(1, 2).view_as_real().cast(x.dtype)

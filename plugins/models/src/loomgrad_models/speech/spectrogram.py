"""The log-mel spectrogram that Whisper listens to."""

from __future__ import annotations

import math

from loomgrad import Tensor, fft

SAMPLE_RATE = 16000
HOP = 160
_WINDOW = 400

# Slaney's mel scale is linear up to 1000 Hz, which is 15 mels, and logarithmic from there.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


def _hertz(mels: float) -> float:
    if mels < _KNEE_MELS:
        return mels * _KNEE_HERTZ / _KNEE_MELS
    return _KNEE_HERTZ * math.exp((mels - _KNEE_MELS) * _LOG_STEP)


def _mel_filters(count: int) -> Tensor:
    """Triangles of equal area over the Fourier bins, evenly spaced in mels: (count, bins)."""
    top = _KNEE_MELS + math.log(SAMPLE_RATE / 2 / _KNEE_HERTZ) / _LOG_STEP
    corners = Tensor([[_hertz(top * at / (count + 1))] for at in range(count + 2)])
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    bins = Tensor.arange(_WINDOW // 2 + 1) * (SAMPLE_RATE / _WINDOW)
    height = ((bins - left) / (peak - left)).minimum((right - bins) / (right - peak)).relu()
    return height * 2 / (right - left)


def log_mel_spectrogram(samples: Tensor, mel_bins: int = 80) -> Tensor:
    """(batch, samples) at 16 kHz, as (batch, mel_bins, samples / 160)."""
    hann = 0.5 - 0.5 * (Tensor.arange(_WINDOW) * (math.tau / _WINDOW)).cos()
    spectrum = fft.stft(samples, _WINDOW, HOP, window=hann)[..., :-1]
    power = spectrum.real.square() + spectrum.imag.square()
    level = (_mel_filters(mel_bins) @ power).maximum(1e-10).log10()
    return (level.maximum(level.max((1, 2), keepdim=True) - 8) + 4) / 4

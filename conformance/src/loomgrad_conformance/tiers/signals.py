"""Fourier transforms, in each way that the shared kernel takes, and the polar form."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from loomgrad import dtypes, fft
from loomgrad.backend import DType
from loomgrad_conformance.cases import Case, plain
from loomgrad_conformance.compare import allowance, compare
from loomgrad_conformance.inputs import Random, feed

# The function, the operand's shape, the length and the axis, and whether a quick run has it.
_TRANSFORMS = {
    "rows": ("rfft", (19, 120), 120, 1, True),
    "columns": ("ifft", (2, 14, 11), 14, 1, False),
    "inverse": ("irfft", (3, 9), 16, 1, False),
    "odd": ("irfft", (8, 9), 15, 0, False),
    "prime": ("fft", (3, 37), 37, 1, True),
}


def cases() -> Iterator[Case]:
    yield from plain("fused/fft", polar_form)
    for name, (*options, quick) in _TRANSFORMS.items():
        for dtype in (dtypes.float32, dtypes.float64)[: 1 + (name == "rows")]:
            run = functools.partial(_check, dtype, *options)  # type: ignore[arg-type]
            is_quick = bool(quick) and dtype is dtypes.float32
            yield Case(f"fused/fft/{name}/{dtype.name}", run, (dtype,), is_quick)


def polar_form(_: Random) -> None:
    """Signs of zero pick the angle, and squares of these magnitudes would leave the range."""
    parts = np.array([0.0, -0.0, 3e-30, -2.0, 4e30], np.float32)
    real, imag = np.meshgrid(parts, parts)
    z, dtype = feed(real).complex(feed(imag)), dtypes.float32
    for name, expected in (("abs", np.hypot(real, imag)), ("angle", np.arctan2(imag, real))):
        scale = 0.0 if name == "abs" else 1.0
        compare(
            name, getattr(z, name)().numpy(), expected, dtype, allowance(expected, dtype, scale)
        )


def _check(
    dtype: DType, name: str, shape: tuple[int, ...], n: int, axis: int, random: Random
) -> None:
    real, imag = random.standard_normal((2, *shape)).astype(dtype.numpy)
    x = real if name == "rfft" else real + 1j * imag
    got = getattr(fft, name)(feed(x), n, axis).numpy()
    expected = getattr(np.fft, name)(x.astype(np.result_type(x, np.float64)), n, axis)
    got, expected = (np.stack([each.real, each.imag]) for each in (got, expected))
    compare(name, got, expected, dtype, allowance(expected, dtype))

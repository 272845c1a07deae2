"""The one table of tolerances, and the comparison that uses it."""

from __future__ import annotations

from typing import Any

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.reference.tape import Values

TOLERANCES = {
    dtypes.float64: 1e-12,
    dtypes.float32: 2e-5,
    dtypes.float16: 2**-8,
    dtypes.bfloat16: 2**-5,
    dtypes.fp8e4m3: 2**-3,
    dtypes.fp8e4m3fnuz: 2**-3,
    dtypes.fp8e5m2: 2**-2,
    dtypes.fp8e5m2fnuz: 2**-2,
}
_SHOWN = 6


class WrongResultError(AssertionError):
    """A device gave something other than the reference."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise WrongResultError(message)


def allowance(expected: Values, dtype: DType, scale: float | None = None) -> Any:
    """The error allowed at each element: `tolerance * (|expected| + scale)`.

    The scale stands for the size of the terms that cancelled in an element near zero. By default
    it is the median magnitude of the finite elements that are not zero.
    """
    sizes = np.abs(expected)
    if scale is None:
        ordinary = sizes[np.isfinite(sizes) & (sizes > 0)]
        scale = float(np.median(ordinary)) if ordinary.size else 0.0
    least_step = 2.0 ** (2 - 2 ** (dtype.exponent_bits - 1) - dtype.mantissa_bits)
    return TOLERANCES[dtype] * (sizes + scale) + least_step


def compare(label: str, got: Values, expected: Values, dtype: DType, allowed: Any = 0.0) -> None:
    """Integers must be equal. Floats may be off by `allowed`, but not in NaNs or infinities."""
    require(got.shape == expected.shape, f"{label} has shape {got.shape}, not {expected.shape}")
    if dtype.is_float:
        got, rounded = got.astype(np.float64), expected.astype(dtype.numpy).astype(np.float64)
        right = (got == rounded) | (np.isnan(got) & np.isnan(rounded))
        right |= np.isfinite(rounded) & (np.abs(got - expected) <= allowed)
    else:
        right = got == expected
    wrong = np.argwhere(~right)
    lines = [f"{label} is wrong at {len(wrong)} of {got.size} elements of shape {got.shape}:"]
    for at in map(tuple, wrong[:_SHOWN].tolist()):
        lines.append(f"  {list(at)}: got {got[at].item()!r}, expected {expected[at].item()!r}")
    require(not len(wrong), "\n".join(lines))

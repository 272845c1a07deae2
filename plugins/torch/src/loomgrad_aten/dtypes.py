"""PyTorch's dtypes as loomgrad's, and its rules of promotion."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from loomgrad import Device, Tensor, dtypes
from loomgrad.backend import DType

FROM_TORCH: dict[torch.dtype, DType] = {
    **{getattr(torch, each.name): each for each in dtypes.all if each not in dtypes.fp8s},
    torch.float8_e4m3fn: dtypes.fp8e4m3,
    torch.float8_e5m2: dtypes.fp8e5m2,
    torch.float8_e4m3fnuz: dtypes.fp8e4m3fnuz,
    torch.float8_e5m2fnuz: dtypes.fp8e5m2fnuz,
}
TO_TORCH = {ours: theirs for theirs, ours in FROM_TORCH.items()}


def working(dtype: DType) -> DType:
    """The dtype that arithmetic is done in: PyTorch's `opmath_type`."""
    return dtypes.float32 if dtype.is_narrow_float else dtype


def widened(x: Tensor) -> Tensor:
    return converted(x, working(x.dtype))


def converted(x: Tensor, dtype: DType) -> Tensor:
    return x if x.dtype is dtype else x.cast(dtype)


def result_type(operands: Iterable[object]) -> DType:
    """Tensors with axes decide, unless 0-d tensors or numbers are of a higher category."""
    tiers: list[list[torch.dtype]] = [[], [], []]
    for each in operands:
        if isinstance(each, Tensor):
            tiers[each.ndim == 0].append(TO_TORCH[each.dtype])
        elif isinstance(each, float):
            tiers[2].append(torch.get_default_dtype())
        elif isinstance(each, int):
            tiers[2].append(torch.bool if isinstance(each, bool) else torch.int64)
    found = [functools.reduce(torch.promote_types, tier) for tier in tiers if tier]
    return FROM_TORCH[max(found, key=lambda each: (each.is_floating_point, each != torch.bool))]


def scalar(value: float, dtype: DType) -> float:
    """`value` as a C++ cast to `dtype` gives it, so an integer wraps."""
    if dtype.is_float:
        return value * 1.0
    if dtype is dtypes.bool:
        return bool(value)
    whole = int(value) if isinstance(value, bool | float) else value
    low, high = int(dtype.min), int(dtype.max)
    return whole if low <= whole <= high else (whole - low) % (high - low + 1) + low


def widest(x: Tensor) -> Tensor:
    """`x` in float64 where its device has that, for formulas that lose digits."""
    has_doubles = Device[x.device].target.supports(dtypes.float64)
    return converted(x, dtypes.float64 if has_doubles else dtypes.float32)

"""Constants and ranges."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Device, Tensor, dtypes
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.operators.pointwise import operand
from loomgrad_aten.table import Out, aten, lowers


@lowers(aten.empty, aten.empty_strided, aten.empty_permuted, aten.zeros, aten._efficientzerotensor)
def _zeros(out: Out, shape: Sequence[int], *_: Any) -> Tensor:
    return out.full(shape, 0)


@lowers(aten.ones)
def _ones(out: Out, shape: Sequence[int]) -> Tensor:
    return out.full(shape, 1)


@lowers(aten.full)
def _full(out: Out, shape: Sequence[int], value: float) -> Tensor:
    return out.full(shape, value)


@lowers(aten.scalar_tensor)
def _scalar_tensor(out: Out, value: float) -> Tensor:
    return out.full((), value)


@lowers(aten.empty_like, aten.zeros_like, aten.zero)
def _zeros_like(out: Out, x: Tensor) -> Tensor:
    return out.full(x.shape, 0)


@lowers(aten.ones_like)
def _ones_like(out: Out, x: Tensor) -> Tensor:
    return out.full(x.shape, 1)


@lowers(aten.full_like, aten.fill)
def _full_like(out: Out, x: Tensor, value: Any) -> Any:
    return operand(value, out.dtype, out.device).expand(x.shape)


@lowers(aten.new_empty, aten.new_empty_strided, aten.new_zeros)
def _new_zeros(out: Out, _: Tensor, shape: Sequence[int], *__: Any) -> Tensor:
    return out.full(shape, 0)


@lowers(aten.new_ones)
def _new_ones(out: Out, _: Tensor, shape: Sequence[int]) -> Tensor:
    return out.full(shape, 1)


@lowers(aten.new_full)
def _new_full(out: Out, _: Tensor, shape: Sequence[int], value: float) -> Tensor:
    return out.full(shape, value)


@lowers(aten.arange)
def _arange(out: Out, *ends: Any) -> Tensor:
    """Fractions are computed in float64 where the device has it, as on PyTorch's CPU."""
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if all(isinstance(each, int) for each in ends):
        kind = out.dtype if out.dtype is dtypes.int64 else dtypes.int32
        kind = kind if max(abs(start), abs(stop)) < 2**31 else dtypes.int64
    elif out.dtype is dtypes.int64:
        start, stop, step, kind = int(start), int(stop), int(step), out.dtype
    else:
        has_doubles = Device[out.device].target.supports(dtypes.float64)
        kind = dtypes.float64 if has_doubles else dtypes.float32
    return Tensor.arange(start, stop, step, kind, device=out.device)


@lowers(torch.ops.prims.iota)
def _iota(out: Out, length: int, start: int, step: int, _: bool) -> Tensor:
    return Tensor.arange(length, dtype=out.dtype, device=out.device) * step + start


@decomposes(aten.kaiser_window)
def _kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, **options: Any) -> Any:
    if length < 2:
        return torch.ones(length, **options)
    options["dtype"] = options.get("dtype") or torch.get_default_dtype()
    x = torch.arange(length, **options) / ((length + periodic - 1) / 2) - 1
    return (beta * (1 - x * x).sqrt()).i0() / torch.full((), beta, **options).i0()

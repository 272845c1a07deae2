"""Convolutions of any rank, plain and transposed, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad import Tensor
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.gradients import vjp
from loomgrad_aten.table import Out, aten, lowers


def per_axis(values: Sequence[int] | int, rank: int) -> tuple[int, ...]:
    """PyTorch lets one number stand for every axis."""
    listed = [values] if isinstance(values, int) else values
    return tuple(listed) * (rank if len(listed) == 1 else 1)


@lowers(aten.convolution, aten._convolution)
def _convolution(out: Out, x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    transposed, extra, groups = options[3:6]
    stride, padding, dilation = (per_axis(each, x.ndim - 2) for each in options[:3])
    if any(each is not None and each.dtype is not x.dtype for each in (weight, bias)):
        raise RuntimeError(
            f"a convolution's weight and bias must be {x.dtype.name}, as its input is"
        )
    if min(padding) < 0:
        raise RuntimeError("negative padding is not supported")
    if not transposed:
        return x.conv2d(weight, bias, groups, stride, dilation, padding)
    extra = per_axis(extra, x.ndim - 2)
    return x.conv_transpose2d(weight, bias, groups, stride, dilation, padding, extra)


@lowers(aten.convolution_backward)
def _backward(out: Out, g: Tensor, x: Tensor, weight: Tensor, _: object, *options: Any) -> Any:
    parts = vjp(lambda x, weight: _convolution(out, x, weight, None, *options), g, x, weight)
    return *parts, widened(g).sum((0, *range(2, g.ndim)))

"""Softmax and norms, which reach loomgrad's named operations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from loomgrad import Tensor
from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.dtypes import widened
from loomgrad_aten.table import Out, aten, lowers


@lowers(aten._softmax)
def _softmax(out: Out, x: Tensor, dim: int, _: bool) -> Tensor:
    return widened(x).softmax(dim) if x.numel() else x


@lowers(aten._softmax_backward_data)
def _softmax_backward(out: Out, g: Tensor, y: Tensor, dim: int, _: object) -> Tensor:
    g, y = widened(g), widened(y)
    return y * (g - (g * y).sum(dim, keepdim=True))


def _statistics(x: Tensor, axes: tuple[int, ...], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the variance and the scale, written as `layer_norm` has them so that they merge."""
    mean = x.mean(axes, keepdim=True)
    variance = (x - mean).square().mean(axes, keepdim=True)
    return mean, variance, (variance + eps).rsqrt()


def _affine(y: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Sequence[int]) -> Tensor:
    y = y if weight is None else y * widened(weight).reshape(shape)
    return y if bias is None else y + widened(bias).reshape(shape)


@lowers(aten.native_layer_norm)
def _layer_norm(
    out: Out, x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float
) -> Any:
    x, axes = widened(x), tuple(range(x.ndim - len(shape), x.ndim))
    mean, _, scale = _statistics(x, axes, eps)
    return _affine(x.layernorm(axes, eps), weight, bias, shape), mean, scale


@lowers(aten.native_layer_norm_backward)
def _layer_norm_backward(
    out: Out, g: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, *rest: Any
) -> tuple[Tensor, Tensor, Tensor]:
    outer, axes = tuple(range(x.ndim - len(shape))), tuple(range(x.ndim - len(shape), x.ndim))
    g, y = widened(g), (widened(x) - widened(mean)) * widened(scale)
    inner = _affine(g, rest[0], None, shape)
    centered = inner - inner.mean(axes, keepdim=True) - y * (inner * y).mean(axes, keepdim=True)
    return centered * widened(scale), (g * y).sum(outer), g.sum(outer)


@decomposes(aten._weight_norm_interface_backward)
def _weight_norm_backward(g: Any, direction: Any, length: Any, norms: Any, dim: int) -> Any:
    others = [axis for axis in range(g.ndim) if axis != dim]
    unit = direction / norms
    along = (g * unit).sum(others, keepdim=True) if others else g * unit
    return (length / norms * (g - unit * along)).to(g.dtype), along.to(length.dtype)

"""Softmax and norms, of float32 or float64. Each becomes one kernel, and so does each gradient."""

from __future__ import annotations

from typing import Any, TypeAlias

from loomgrad.ops.batching import along_axes
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import product

Axes: TypeAlias = tuple[int, ...]


def _like_first(x: UOp, *_operands: UOp, **_attributes: Any) -> list[ValueType]:
    return [(x.shape, x.dtype)]


def _sum(x: UOp, axes: Axes) -> UOp:
    return tensors.reduce(x, Ops.ADD, axes)


def _count(x: UOp, axes: Axes) -> UOp:
    return x.ufix(product(x.shape[axis] for axis in axes)).cast(x.dtype)


def _mean(x: UOp, axes: Axes) -> UOp:
    return _sum(x, axes) / _count(x, axes)


def _below_max(x: UOp, axes: Axes) -> UOp:
    return x - tensors.reduce(x, Ops.MAX, axes)


@operation("softmax", symbolic=True)
def softmax(x: UOp, *, axes: Axes) -> UOp:
    """exp(x), scaled to sum to 1 over `axes`."""
    powers = _below_max(x, axes).alu(Ops.EXP)
    return powers * _sum(powers, axes).alu(Ops.RECIP)


@softmax.register_vjp
def _softmax_vjp(g: UOp, y: UOp, _: UOp, *, axes: Axes) -> list[UOp]:
    return [y * (g - _sum(g * y, axes))]


@operation("log_softmax", symbolic=True)
def log_softmax(x: UOp, *, axes: Axes) -> UOp:
    """The logarithm of `softmax`, without its underflow."""
    shifted = _below_max(x, axes)
    return shifted - _sum(shifted.alu(Ops.EXP), axes).alu(Ops.LOG)


@log_softmax.register_vjp
def _log_softmax_vjp(g: UOp, y: UOp, _: UOp, *, axes: Axes) -> list[UOp]:
    return [g - y.alu(Ops.EXP) * _sum(g, axes)]


def _standardized(x: UOp, axes: Axes, eps: float) -> tuple[UOp, UOp]:
    """`x` with zero mean and unit variance, and the factor that scaled it."""
    centered = x - _mean(x, axes)
    scale = (_mean(centered * centered, axes) + eps).alu(Ops.SQRT).alu(Ops.RECIP)
    return centered * scale, scale


@operation("layer_norm", symbolic=True)
def layer_norm(x: UOp, *, axes: Axes, eps: float) -> UOp:
    """Zero mean and unit variance over `axes`."""
    return _standardized(x, axes, eps)[0]


@layer_norm.register_vjp
def _layer_norm_vjp(g: UOp, _: UOp, x: UOp, *, axes: Axes, eps: float) -> list[UOp]:
    y, scale = _standardized(x, axes, eps)
    return [(g - _mean(g, axes) - y * _mean(g * y, axes)) * scale]


@operation("batch_norm", symbolic=True)
def batch_norm(x: UOp, weight: UOp, bias: UOp, *, axes: Axes, eps: float) -> UOp:
    """`layer_norm`, scaled and shifted by what is constant over `axes`."""
    return _standardized(x, axes, eps)[0] * weight + bias


@batch_norm.register_vjp
def _batch_norm_vjp(
    g: UOp, _: UOp, x: UOp, weight: UOp, _bias: UOp, *, axes: Axes, eps: float
) -> list[UOp]:
    """The sums that are the gradients of weight and bias serve for that of `x` too."""
    (y, scale), count = _standardized(x, axes, eps), _count(x, axes)
    of_weight, of_bias = _sum(g * y, axes), _sum(g, axes)
    return [(g - of_bias / count - y * (of_weight / count)) * (scale * weight), of_weight, of_bias]


for _each in (softmax, log_softmax, layer_norm, batch_norm):
    _each.register_types(_like_first)


for _each in (softmax, log_softmax, layer_norm, batch_norm):
    _each.register_batching(along_axes)

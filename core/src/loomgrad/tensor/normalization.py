"""Softmax and norms. The scheduler makes one kernel of each, and of each gradient."""

from __future__ import annotations

import math
from typing import Self, TypeVar

from loomgrad.dtype import DType, DTypeLike, least_upper_dtype, least_upper_float
from loomgrad.tensor.reductions import Axes
from loomgrad.tensor.scans import Scans
from loomgrad.uop.shapes import product

T = TypeVar("T", bound="Normalization")


class Normalization(Scans):
    def _below_max(self, axis: Axes, dtype: DTypeLike | None) -> tuple[Self, Self, DType]:
        """The float input, its distance below its maximum, and the dtype of the result."""
        given = self if dtype is None else self.cast(dtype)
        x = given._as_float()
        return x, x - x.detach().max(axis, keepdim=True), least_upper_float(given.dtype)

    def softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """exp(x), scaled to sum to 1.

        >>> Tensor([7.0, 7.0]).softmax().tolist()
        [0.5, 0.5]
        """
        x, shifted, result = self._below_max(axis, dtype)
        powers = shifted.exp()
        value = powers * powers.sum(axis, keepdim=True).reciprocal()
        return value._with_gradient(_softmax_gradient, x, axis=axis).cast(result)

    def log_softmax(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """The logarithm of `softmax`, without its underflow.

        >>> Tensor([0.0, 500.0]).log_softmax().tolist()
        [-500.0, 0.0]
        """
        x, shifted, result = self._below_max(axis, dtype)
        value = shifted - shifted.exp().sum(axis, keepdim=True).log()
        return value._with_gradient(_log_softmax_gradient, x, axis=axis).cast(result)

    def softmin(self, axis: Axes = -1, dtype: DTypeLike | None = None) -> Self:
        """`softmax` of the negation.

        >>> Tensor([0.0, 500.0]).softmin().tolist()
        [1.0, 0.0]
        """
        return (-self.cast(least_upper_float(self.dtype))).softmax(axis, dtype)

    def normalize(self, p: float = 2.0, dim: Axes = 1, eps: float = 1e-12) -> Self:
        """Divided by the `p`-norm over `dim`, or by `eps` if that is larger.

        >>> Tensor([[1.0, 3.0]]).normalize(p=1).tolist()
        [[0.25, 0.75]]
        """
        x = self._as_float()
        if p == 2:
            norm = x.square().sum(dim, keepdim=True)._root_of_sum()
        elif p == 0:
            norm = x.ne(0).sum(dim, keepdim=True, dtype=x.dtype)
        elif math.isinf(p):
            norm = x.abs().max(dim, keepdim=True) if p > 0 else x.abs().min(dim, keepdim=True)
        else:
            norm = x.abs().pow(p).sum(dim, keepdim=True).pow(1 / p)
        return (x / norm.clamp(eps))._rounded_like(self)

    def _standardized(self, axis: Axes, eps: float) -> tuple[Self, Self]:
        """This float tensor with zero mean and unit variance, and the factor that scaled it."""
        centered = self - self.mean(axis, keepdim=True)
        scale = (centered.square().mean(axis, keepdim=True) + eps).rsqrt()
        return centered * scale, scale

    def _standardized_affine(self, weight: Self, bias: Self, axes: Axes, eps: float) -> Self:
        """`layernorm`, scaled and shifted by what is constant over `axes`, as in BatchNorm."""
        x, scale, shift = (each._as_float() for each in (self, weight, bias))
        value = x._standardized(axes, eps)[0] * scale + shift
        value = value._with_gradient(_affine_gradient, x, scale, shift, axes=axes, eps=eps)
        return value.cast(
            least_upper_float(least_upper_dtype(self.dtype, weight.dtype, bias.dtype))
        )

    def layernorm(self, axis: Axes = -1, eps: float = 1e-5) -> Self:
        """Zero mean and unit variance over `axis`, with no affine part.

        >>> Tensor([1.0, 5.0]).layernorm(eps=0).tolist()
        [-1.0, 1.0]
        """
        x = self._as_float()
        value = x._standardized(axis, eps)[0]
        return value._with_gradient(_layernorm_gradient, x, axis=axis, eps=eps)._rounded_like(self)


def _softmax_gradient(g: T, y: T, _: T, axis: Axes) -> tuple[T]:
    return (y * (g - (g * y).sum(axis, keepdim=True)),)


def _log_softmax_gradient(g: T, y: T, _: T, axis: Axes) -> tuple[T]:
    return (g - y.exp() * g.sum(axis, keepdim=True),)


def _layernorm_gradient(g: T, _: T, x: T, axis: Axes, eps: float) -> tuple[T]:
    y, scale = x._standardized(axis, eps)
    return ((g - g.mean(axis, keepdim=True) - y * (g * y).mean(axis, keepdim=True)) * scale,)


def _affine_gradient(g: T, _: T, x: T, weight: T, __: T, axes: Axes, eps: float) -> tuple[T, T, T]:
    """The sums that are the gradients of weight and bias serve for that of `x` too."""
    y, scale = x._standardized(axes, eps)
    of_weight, of_bias = (g * y).sum(axes, keepdim=True), g.sum(axes, keepdim=True)
    count = product(x.shape[axis] for axis in x._axes(axes))
    return (g - of_bias / count - y * (of_weight / count)) * (scale * weight), of_weight, of_bias

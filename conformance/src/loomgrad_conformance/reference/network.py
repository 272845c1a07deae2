"""Normalisations, convolutions, pools and losses, in terms of the simpler operations."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from loomgrad.backend import dtypes
from loomgrad_conformance.reference.reductions import Reductions


def _each(value: Any, count: int) -> tuple[int, ...]:
    return (value,) * count if isinstance(value, int) else tuple(value)


class Array(Reductions):
    def log_softmax(self: Any, axis: Any = -1) -> Any:
        x = self.floating()
        return x - x.logsumexp(axis, keepdim=True)

    def softmax(self, axis: Any = -1) -> Any:
        return self.log_softmax(axis).exp()

    def layernorm(self, axis: Any = -1, eps: float = 1e-5) -> Any:
        x: Any = self.labelled(dtypes.float64)
        scale = (x.var(axis, keepdim=True, correction=0) + eps).rsqrt()
        return ((x - x.mean(axis, keepdim=True)) * scale).labelled(self.dtype)

    def sparse_categorical_crossentropy(self, labels: Any) -> Any:
        return -self.log_softmax().gather(-1, labels.unsqueeze(-1)).mean()

    def scaled_dot_product_attention(
        self,
        key: Any,
        value: Any,
        attn_mask: Any = None,
        is_causal: bool = False,
        enable_gqa: bool = False,
    ) -> Any:
        if enable_gqa:
            heads = [head * key.shape[1] // self.shape[1] for head in range(self.shape[1])]
            key, value = key[:, heads], value[:, heads]
        scores = (self @ key.transpose(-1, -2))._divided(math.sqrt(self.shape[-1]))
        if is_causal:
            attn_mask = self.of(np.tri(*scores.shape[-2:], dtype=bool))
        if attn_mask is None:
            return scores.softmax() @ value
        is_bias = attn_mask.dtype.is_float
        scores = scores + attn_mask if is_bias else attn_mask.where(scores, -math.inf)
        attends = self.of((scores.node.value != -math.inf).any(-1, keepdims=True))
        return attends.where(attends.where(scores, 0).softmax(), 0) @ value

    def _windows(
        self, kernel: tuple[int, ...], stride: Any, dilation: Any, padding: Any, fill: float = 0
    ) -> Any:
        """Shape (batch, channels, *positions, *kernel)."""
        strides, gaps, pads = (_each(each, len(kernel)) for each in (stride, dilation, padding))
        x = self.pad([(0, 0), (0, 0), *zip(pads, pads, strict=True)], value=fill)
        for axis, size in enumerate(kernel):
            span = (size - 1) * gaps[axis] + 1
            x = x.unfold(2 + axis, span, strides[axis])[..., :: gaps[axis]]
        return x

    def conv2d(
        self,
        weight: Any,
        bias: Any = None,
        groups: int = 1,
        stride: Any = 1,
        dilation: Any = 1,
        padding: Any = 0,
    ) -> Any:
        rank = weight.ndim - 2
        x = self._windows(weight.shape[2:], stride, dilation, padding)
        x = x.reshape(x.shape[0], groups, -1, *x.shape[2:])
        p, k = "xyz"[:rank], "uvw"[:rank]
        y = self.einsum(
            f"ngc{p}{k},goc{k}->ngo{p}", x, weight.reshape(groups, -1, *weight.shape[1:])
        )
        y = y.reshape(y.shape[0], -1, *y.shape[3:])
        return y if bias is None else y + bias.reshape(-1, *[1] * rank)

    def max_pool2d(
        self, kernel_size: Any = (2, 2), stride: Any = None, dilation: Any = 1, padding: Any = 0
    ) -> Any:
        x = self._windows(kernel_size, stride or kernel_size, dilation, padding, self.dtype.min)
        return x.max(tuple(range(-len(kernel_size), 0)))

    def avg_pool2d(
        self, kernel_size: Any = (2, 2), stride: Any = None, dilation: Any = 1, padding: Any = 0
    ) -> Any:
        x = self._windows(kernel_size, stride or kernel_size, dilation, padding)
        return x.mean(tuple(range(-len(kernel_size), 0)))

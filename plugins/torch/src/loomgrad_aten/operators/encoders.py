"""The fused operators that `MultiheadAttention` and `TransformerEncoderLayer` use for inference."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.nn import functional

from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.operators.attention import scaled_dot_product_attention
from loomgrad_aten.table import aten

_OF_KEYS = 1
"""The `mask_type` of a mask with a row for each sequence."""


@decomposes(aten._native_multi_head_attention)
def _multi_head_attention(
    query: Any,
    key: Any,
    value: Any,
    width: int,
    heads: int,
    qkv_weight: Any,
    qkv_bias: Any,
    out_weight: Any,
    out_bias: Any,
    mask: Any = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Any, Any]:
    """Whatever its dtype, the mask hides the positions where it is not zero."""
    parts = zip((query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3), strict=True)
    q, k, v = (functional.linear(*x).unflatten(-1, (heads, -1)).transpose(1, 2) for x in parts)
    if mask is not None:
        mask = (mask[:, None, None] if mask_type == _OF_KEYS else mask) == 0
    mixed = NotImplemented if need_weights else scaled_dot_product_attention(q, k, v, mask)
    weights = None
    if mixed is NotImplemented:
        scores = q @ k.mT * (width // heads) ** -0.5
        weights = (scores if mask is None else scores.where(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    return functional.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@decomposes(aten._transformer_encoder_layer_fwd)
def encoder_layer(x: Any, width: int, heads: int, *args: Any) -> Any:
    projections, norms, dense = args[:4], args[7:11], args[11:15]
    use_gelu, norm_first, eps = args[4:7]
    mask, mask_type = (*args[15:], None, None)[:2]

    def attend(x: Any) -> Any:
        arguments: Any = *projections, mask, False, False, mask_type
        return _multi_head_attention(x, x, x, width, heads, *arguments)[0]

    def feed_forward(x: Any) -> Any:
        inner = functional.linear(x, *dense[:2])
        return functional.linear(functional.gelu(inner) if use_gelu else inner.relu(), *dense[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed_forward, norms[2:])):
        if norm_first:
            x = x + block(torch.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = torch.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x

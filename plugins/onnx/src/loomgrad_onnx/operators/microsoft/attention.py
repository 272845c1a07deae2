"""Multi-head and grouped-query attention, and rotary embeddings.

Inside, queries, keys and values are (batch, heads, length, width).
"""

import math
from typing import Literal, TypeAlias

from loomgrad import Tensor
from loomgrad.extend import require
from loomgrad_onnx.operators.microsoft.fused import added, check_together
from loomgrad_onnx.operators.microsoft.quantized import integer_matmul_to_float
from loomgrad_onnx.operators.quantization import StoredMatrix
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import widened

_FILTER = -10000.0  # what a mask adds to a score, by default
_Flag: TypeAlias = Literal[0, 1]  # ONNX Runtime takes any other number for 0


def _split_heads(x: Tensor, heads: int) -> Tensor:
    if heads < 1 or x.shape[2] % heads:
        raise ValueError(f"a width of {x.shape[2]} cannot be split into {heads} heads")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _rescaled(query: Tensor, scale: float) -> Tensor:
    """The query for which attention's own scale comes to `scale`. Zero stands for its own."""
    factor = scale * math.sqrt(query.shape[-1])
    return query * factor if scale and not math.isclose(factor, 1, rel_tol=1e-7) else query


def _unpadded(mask: Tensor, batch: int, keys: int) -> Tensor:
    """Where a query may attend, from a mask in one of its forms."""
    if mask.ndim == 2:
        return mask[:, None, None] > 0
    if mask.ndim == 3:
        return mask[:, None] > 0
    places, bounds = Tensor.arange(keys), mask.reshape(mask.numel(), 1, 1, 1)
    if mask.shape == (batch,):
        return places < bounds
    if mask.shape == (2 * batch,):  # the ends, and then the starts
        return (places < bounds[:batch]) & (places >= bounds[batch:])
    raise NotImplementedError(f"a mask of shape {mask.shape} is not supported")


@implements("com.microsoft.MultiHeadAttention")
def multi_head_attention(
    query: Tensor,
    key: Tensor | None = None,
    value: Tensor | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    past_sequence_length: None = None,
    cache_indirection: None = None,
    *,
    num_heads: int,
    mask_filter_value: float = _FILTER,
    scale: float = 0.0,
    unidirectional: _Flag = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    check_together(past_key=past_key, past_value=past_value)
    # Packed, they are (batch, length, heads, which, width).
    if query.ndim == 5:
        query, key, value = (query[:, :, :, at].flatten(2) for at in range(3))
    elif key is not None and key.ndim == 5:
        key, value = (key[:, :, :, at].flatten(2) for at in range(2))
    if key is None or value is None:
        raise ValueError("a key and a value must be given, or be packed along five axes")

    def heads(x: Tensor, start: int) -> Tensor:
        if x.ndim == 4:  # kept from an earlier step, with its bias
            return x
        return _split_heads(x if bias is None else x + bias[start : start + x.shape[2]], num_heads)

    width, start = query.shape[2], 0
    q, k, v = heads(query, 0), heads(key, width), heads(value, 2 * width)
    if unidirectional and 1 < q.shape[2] < k.shape[2]:
        raise NotImplementedError("unidirectional is not supported with more new keys than queries")
    if past_key is not None and past_value is not None:
        k, v, start = past_key.cat(k, dim=2), past_value.cat(v, dim=2), past_key.shape[2]
    offsets = attention_bias
    if mask is not None:
        padding = _unpadded(mask, q.shape[0], k.shape[2]).where(0.0, mask_filter_value)
        offsets = added(padding, attention_bias)
    if unidirectional and q.shape[2] > 1:
        is_earlier = Tensor.arange(k.shape[2]) <= Tensor.arange(q.shape[2])[:, None] + start
        offsets = is_earlier if offsets is None else is_earlier.where(offsets, -math.inf)
    y = _rescaled(q, scale).scaled_dot_product_attention(k, v, offsets)
    return _join_heads(y).cast(query.dtype), k, v


def _self_attention(
    projected: list[Tensor],
    mask: Tensor | None,
    attention_bias: Tensor | None,
    past: Tensor | None,
    heads: int,
    mask_filter_value: float,
    scale: float,
    unidirectional: _Flag,
) -> tuple[Tensor, ...]:
    """The past and the present hold the keys and the values along a first axis."""
    query, key, value = projected
    past_key, past_value = (None, None) if past is None else (past[0], past[1])
    y, k, v = multi_head_attention(
        *(query, key, value, None, mask, attention_bias, past_key, past_value),
        num_heads=heads,
        mask_filter_value=mask_filter_value,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, Tensor.stack(k, v)) if k.shape == v.shape else (y,)


@implements("com.microsoft.Attention")
def attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    past: Tensor | None = None,
    attention_bias: Tensor | None = None,
    past_sequence_length: None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: Literal[0] = 0,
    qkv_hidden_sizes: list[int] | None = None,
    rotary_embedding_dim: int = 0,
    scale: float = 0.0,
    unidirectional: _Flag = 0,
) -> tuple[Tensor, ...]:
    projected = x.linear(weight, bias).split(qkv_hidden_sizes or [weight.shape[1] // 3] * 3, 2)
    settings = num_heads, mask_filter_value, scale, unidirectional
    return _self_attention([*projected], mask, attention_bias, past, *settings)


@implements("com.microsoft.QAttention")
def quantized_attention(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    x_scale: Tensor,
    weight_scale: Tensor,
    mask: Tensor | None = None,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    past: Tensor | None = None,
    *,
    num_heads: int,
    do_rotary: Literal[0] = 0,
    mask_filter_value: float = _FILTER,
    past_present_share_buffer: Literal[0] = 0,
    scale: float = 0.0,
    unidirectional: _Flag = 0,
    stored: StoredMatrix | None = None,
) -> tuple[Tensor, ...]:
    operands = x, weight, x_scale, weight_scale, x_zero, weight_zero, bias
    product = integer_matmul_to_float(*operands, stored=stored)
    settings = num_heads, mask_filter_value, scale, unidirectional
    return _self_attention(product.chunk(3, 2), mask, None, past, *settings)


def _rotated(x: Tensor, places: Tensor, cos: Tensor, sin: Tensor, interleaved: int) -> Tensor:
    """Turns as many pairs of each head as the tables have columns. `places` is (batch, length)."""
    half, cos, sin = cos.shape[1], cos[places][:, None], sin[places][:, None]
    turned, axis = widened(x[..., : 2 * half]), -1 if interleaved else -2
    pairs = turned.reshape(*x.shape[:3], *((half, 2) if interleaved else (2, half)))
    first, second = (each.squeeze(axis) for each in pairs.chunk(2, axis))
    y = Tensor.stack(first * cos - second * sin, second * cos + first * sin, dim=axis)
    return y.flatten(3).cast(x.dtype).cat(x[..., 2 * half :], dim=3)


@implements("com.microsoft.RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    position_ids: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: _Flag = 0,
    is_packed_batching: Literal[0] = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: Literal[1] = 1,
) -> Tensor:
    heads = x if x.ndim == 4 else _split_heads(x, num_heads or x.shape[2] // (2 * cos.shape[1]))
    if position_ids.ndim < 2:  # only the first position
        position_ids = position_ids.reshape(1, 1) + Tensor.arange(heads.shape[2])
    # Given wider tables, ONNX Runtime reads on from one row into the next.
    if (width := rotary_embedding_dim or heads.shape[3]) // 2 != cos.shape[1]:
        raise ValueError(
            f"a cos_cache of {cos.shape[1]} columns cannot serve a rotary_embedding_dim of {width}"
        )
    y = _rotated(heads, position_ids, cos, sin, interleaved)
    return y if x.ndim == 4 else _join_heads(y)


def _cached(past: Tensor | None, new: Tensor, starts: Tensor, total: int) -> Tensor:
    """Each sequence's past up to its start, then what is new, and then zeros."""
    if past is None:
        return new
    batch, heads, length, width = new.shape
    shape = batch, heads, max(total, past.shape[2]), width
    steps = Tensor.arange(shape[2])[:, None] - starts
    placed = new.gather(2, steps.clamp(0, length - 1).expand(shape))
    return (steps < 0).where(past.pad_to(shape), (steps < length).where(placed, 0))


@implements("com.microsoft.GroupQueryAttention")
def grouped_query_attention(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    past_key: Tensor | None,
    past_value: Tensor | None,
    last_places: Tensor,
    total: int,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    position_ids: Tensor | None = None,
    attention_bias: Tensor | None = None,
    head_sink: Tensor | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_norm_weight: None = None,
    k_norm_weight: None = None,
    query_seqlens: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    causal: Literal[1] = 1,
    do_rotary: _Flag = 0,
    k_quant_type: Literal["NONE"] = "NONE",
    local_window_size: int = -1,
    qk_output: Literal[0] = 0,
    rotary_interleaved: _Flag = 0,
    scale: float = 0.0,
    smooth_softmax: int = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Tensor, Tensor, Tensor]:
    """Causal attention over a cache, in which each sequence ends at its own last place."""
    if softcap < 0:
        raise ValueError(f"softcap must not be negative, and is {softcap}")
    check_together(key=key, value=value)
    check_together(past_key=past_key, past_value=past_value)
    if key is None or value is None:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = _split_heads(query, sum(counts)).split(counts, 1)
    else:
        q = _split_heads(query, num_heads)
        k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    length, kept = q.shape[2], 0 if past_key is None else past_key.shape[2]
    ends = last_places.reshape(q.shape[0], 1, 1, 1) + 1
    fits = (ends > 0) & (ends <= total) & (ends <= kept + length)
    ends = require(ends, fits, "seqlens_k is negative, or is past the end of the keys")
    starts = (ends - length).maximum(0)  # a prompt may be padded on the right
    places = starts + Tensor.arange(length)[:, None]
    if do_rotary:
        if cos is None or sin is None:
            raise ValueError("do_rotary needs cos_cache and sin_cache")
        turns = places[:, 0, :, 0]
        if position_ids is not None:  # of which a first prompt takes only the first
            is_first = turns.zeros_like() + length == total
            turns = is_first.where(position_ids[:1, :1] + turns, position_ids)
        q, k = (_rotated(x, turns, cos, sin, rotary_interleaved) for x in (q, k))
    k, v = _cached(past_key, k, starts, total), _cached(past_value, v, starts, total)
    keys = Tensor.arange(k.shape[2])
    mask = (keys <= places) & (keys < ends)
    if local_window_size >= 0:
        mask &= keys > places - local_window_size
    if attention_bias is not None:
        mask = mask.where(attention_bias.pad_to(None, None, None, k.shape[2]), -math.inf)
    if smooth_softmax == 1 and head_sink is None:
        head_sink = Tensor.zeros(num_heads)
    if softcap or head_sink is not None:
        y = _capped_attention(_rescaled(q, scale), k, v, mask, softcap, head_sink)
    else:
        y = _rescaled(q, scale).scaled_dot_product_attention(k, v, mask, enable_gqa=True)
    return _join_heads(y).cast(query.dtype), k, v


def _capped_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, softcap: float, sinks: Tensor | None
) -> Tensor:
    """A head's sink is one more score, whose value is zero."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.dot(k.transpose(2, 3), widened(q).dtype) / math.sqrt(q.shape[3])
    scores = (scores / softcap).tanh() * softcap if softcap else scores
    scores = scores + mask if mask.dtype.is_float else mask.where(scores, -math.inf)
    y = scores.softmax().cast(v.dtype) @ v
    if sinks is None:
        return y
    return y * (scores.logsumexp(3, keepdim=True) - sinks[:, None, None]).sigmoid()

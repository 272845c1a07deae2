"""Multi-head attention, with PyTorch's arguments and names of weights."""

from __future__ import annotations

import math

from loomgrad.dtype import DTypeLike
from loomgrad.nn.layers import Linear
from loomgrad.tensor import Tensor
from loomgrad.tensor.arguments import DeviceLike


class MultiheadAttention:
    """`attention(query, key, value)` gives `(output, weights)`.

    Inputs are (steps, batch, width), with `batch_first` (batch, steps, width), or have no batch.
    As in PyTorch's layer, a bool mask is True where a query may *not* attend. Scores are stored
    only if the weights are used, or for dropout.

    >>> x = Tensor.ones(7, 5, 8)
    >>> output, weights = MultiheadAttention(8, 2)(x, x, x)
    >>> output.shape, weights.shape
    ((7, 5, 8), (5, 7, 7))
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if embed_dim < 1 or num_heads < 1 or embed_dim % num_heads:
            raise ValueError(f"a width of {embed_dim} cannot be divided among {num_heads} heads")
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = kdim or embed_dim, vdim or embed_dim
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first

        def matrix(rows: int, columns: int, is_used: bool) -> Tensor | None:
            options = {"device": device, "dtype": dtype}
            return Tensor.glorot_uniform(rows, columns, **options) if is_used else None

        def extra_step() -> Tensor:
            return Tensor.normal(1, 1, embed_dim, std=embed_dim**-0.5, device=device, dtype=dtype)

        is_packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = matrix(3 * embed_dim, embed_dim, is_packed)
        self.q_proj_weight = matrix(embed_dim, embed_dim, not is_packed)
        self.k_proj_weight = matrix(embed_dim, self.kdim, not is_packed)
        self.v_proj_weight = matrix(embed_dim, self.vdim, not is_packed)
        zeros = Tensor.zeros(embed_dim, device=device, dtype=dtype)
        self.in_proj_bias = zeros.repeat(3).clone() if bias else None
        self.bias_k = extra_step() if add_bias_kv else None
        self.bias_v = extra_step() if add_bias_kv else None
        self.out_proj = Linear(embed_dim, embed_dim, bias=False)
        self.out_proj.weight = self.out_proj.weight.to(zeros.device).cast(zeros.dtype)
        self.out_proj.bias = zeros if bias else None

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        given, rank = (query, key, value), query.ndim
        widths = self.embed_dim, self.kdim, self.vdim
        if rank not in (2, 3) or any(
            x.ndim != rank or x.shape[-1] != width for x, width in zip(given, widths, strict=True)
        ):
            raise ValueError(
                f"this attention takes 2 or 3 axes, the last of sizes {widths},"
                f" not shapes {query.shape}, {key.shape} and {value.shape}"
            )
        q, k, v = (self._heads(at, self._batch_first(x)) for at, x in enumerate(given))
        mask = self._mask(q, k, attn_mask, key_padding_mask, is_causal)
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        if mask is not None and (extra := (self.bias_k is not None) + self.add_zero_attn):
            mask = mask.pad((0, extra), value=0 if mask.dtype.is_float else True)
        weights = q._attention_weights(k, mask, False, q.dtype) if need_weights else None
        if weights is not None and self.dropout and Tensor.training:
            weights = weights.dropout(self.dropout)
            mixed = weights.cast(v.dtype) @ v
        else:
            mixed = q.scaled_dot_product_attention(k, v, mask, self.dropout)
        output = self.out_proj(mixed.transpose(1, 2).flatten(2))
        if weights is not None:
            weights = (weights.mean(1) if average_attn_weights else weights).cast(q.dtype)
        if rank == 2:
            return output[0], None if weights is None else weights[0]
        return self._batch_first(output), weights

    def _batch_first(self, x: Tensor) -> Tensor:
        return x[None] if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)

    def _heads(self, which: int, x: Tensor) -> Tensor:
        """The queries, keys or values, as (batch, heads, steps, width)."""
        rows = slice(which * self.embed_dim, (which + 1) * self.embed_dim)
        own = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)[which]
        weight = own if self.in_proj_weight is None else self.in_proj_weight[rows]
        assert weight is not None
        bias = None if self.in_proj_bias is None else self.in_proj_bias[rows]
        return self._split(x.linear(weight.T, bias))

    def _split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _extended(self, x: Tensor, step: Tensor | None) -> Tensor:
        if step is not None:
            x = x.cat(self._split(step.cast(x.dtype)).expand(x.shape[0], -1, -1, -1), dim=2)
        return x.pad((0, 0, 0, 1)) if self.add_zero_attn else x

    def _mask(
        self, q: Tensor, k: Tensor, pairs: Tensor | None, padding: Tensor | None, is_causal: bool
    ) -> Tensor | None:
        """All the masks as one, which selects or is added."""
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        masks = []
        if pairs is not None:
            if pairs.shape not in (shapes := [(queries, keys), (batch * heads, queries, keys)]):
                raise ValueError(f"attn_mask must have a shape of {shapes}, not {pairs.shape}")
            masks.append(pairs.unflatten(0, (batch, heads)) if pairs.ndim == 3 else pairs)
        if is_causal:
            places = [Tensor.arange(count, device=q.device) for count in (queries, keys)]
            masks.append(places[0][:, None] < places[1])
        if padding is not None:
            if (padding[None] if padding.ndim == 1 else padding).shape != (batch, keys):
                raise ValueError(
                    f"key_padding_mask must have shape {(batch, keys)}, not {padding.shape}"
                )
            masks.append(padding.reshape(batch, 1, 1, keys))
        added = allowed = None
        for each in masks:
            if each.dtype.is_float:
                added = each if added is None else added + each
            else:
                allowed = each.eq(0) if allowed is None else allowed & each.eq(0)
        if added is None or allowed is None:
            return allowed if added is None else added
        return allowed.where(added, -math.inf)

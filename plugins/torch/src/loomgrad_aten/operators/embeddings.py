"""Bags of embeddings, and the renormalisation of their rows."""

from __future__ import annotations

from typing import Any

import torch

from loomgrad_aten.decompositions import decomposes
from loomgrad_aten.table import aten

_SUM, _MEAN, _MAX = range(3)


@decomposes(aten._embedding_bag, aten._embedding_bag_forward_only)
def _embedding_bag(
    weight: torch.Tensor,
    indices: torch.Tensor,
    offsets: torch.Tensor,
    by_frequency: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    scales: torch.Tensor | None = None,
    has_end: bool = False,
    padding: int = -1,
) -> Any:
    """Padding, and what lies past the end, goes to one more bag, which is dropped."""
    if weight.ndim != 2 or indices.ndim != 1 or offsets.ndim != 1:
        raise RuntimeError("embedding_bag takes a matrix, and vectors of indices and offsets")
    if scales is not None and (scales.dtype != weight.dtype or scales.shape != indices.shape):
        raise RuntimeError("per_sample_weights must have weight's dtype and the indices' shape")
    count, places = len(offsets) - has_end, torch.arange(len(indices), device=weight.device)
    bags = torch.searchsorted(offsets.long(), places, right=True) - 1
    bags = bags.where(indices != padding, count) if padding >= 0 else bags
    bags = bags if count else torch.zeros_like(bags)
    sizes = bags.new_zeros(count + 1).scatter_add(0, bags, torch.ones_like(bags))[:count]
    picked = weight.index_select(0, indices).to(torch.promote_types(weight.dtype, torch.float32))
    picked = picked if scales is None else picked * scales[:, None]
    spread, zeros = bags[:, None].expand_as(picked), picked.new_zeros(count + 1, weight.size(1))
    if mode != _MAX:
        total = aten.embedding_dense_backward(picked, bags, count + 1, -1, False)[:count]
        total = total / sizes.clamp(min=1)[:, None] if mode == _MEAN else total
        return total.to(weight.dtype), bags, sizes, torch.zeros_like(sizes)
    best = zeros.scatter_reduce(0, spread, picked, "amax", include_self=False)
    winners = places[:, None].where(picked == best[bags], len(indices))
    first = torch.full_like(zeros, len(indices), dtype=torch.int64)
    first = first.scatter_reduce(0, spread, winners, "amin")[:count]
    return best[:count].to(weight.dtype), bags, sizes, aten.constant_pad_nd(indices, (0, 1))[first]


def _of_each(g: torch.Tensor, bags: torch.Tensor) -> torch.Tensor:
    """Each index's row of `g`."""
    return aten.constant_pad_nd(g, (0, 0, 0, 1))[bags]  # type: ignore[no-any-return]


@decomposes(aten._embedding_bag_backward)
def _backward(g: torch.Tensor, indices: torch.Tensor, _: torch.Tensor, *rest: Any) -> Any:
    bags, sizes, winners, count, by_frequency, mode, sparse, scales = rest[:8]
    if sparse:
        raise NotImplementedError(
            "loomgrad lacks sparse gradients, so embedding_bag cannot give one"
        )
    if mode == _MAX:
        g = g.where(sizes[:, None] > 0, 0)
        return g.new_zeros(count, g.size(1)).scatter_add(0, winners.long(), g)
    g = _of_each(g / sizes.clamp(min=1)[:, None] if mode == _MEAN else g, bags)
    g = g if scales is None else g * scales[:, None]
    return aten.embedding_dense_backward(g, indices, count, -1, by_frequency)


@decomposes(aten._embedding_bag_per_sample_weights_backward)
def _scales_backward(g: torch.Tensor, weight: torch.Tensor, indices: Any, *rest: Any) -> Any:
    return (_of_each(g, rest[1]) * weight[indices]).sum(1)


@decomposes(aten.embedding_renorm)
def _renorm(weight: torch.Tensor, indices: torch.Tensor, most: float, p: float) -> torch.Tensor:
    picked = weight[indices := indices.flatten()]
    norms = torch.linalg.vector_norm(picked, p, 1, keepdim=True)
    return weight.index_put((indices,), picked.where(norms <= most, picked * most / (norms + 1e-7)))

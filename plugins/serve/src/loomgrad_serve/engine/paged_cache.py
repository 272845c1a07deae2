"""Paged attention: all texts' keys and values lie in one store, and are gathered when read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from loomgrad import Tensor
from loomgrad_models.language.caches import (
    CacheNeed,
    KeysAndValues,
    Placement,
    Scoring,
    masked_attention,
    visible,
)
from loomgrad_models.layers import positions


class Addresses(NamedTuple):
    """Where the texts of one pass are in the stores."""

    written: Tensor
    """(batch, time): the row of each new token."""
    read: Tensor
    """(batch, keys): the row of each position. Past a text's end it is 0, a row of zeros."""
    slots: Tensor
    """(batch,): the row of each text's recurrent state."""


def new_stores(need: CacheNeed, tokens: int, slots: int, like: Tensor) -> list[Tensor]:
    """What one layer keeps. `like` has the device and dtype of the model's activations."""
    if isinstance(need, KeysAndValues):
        shapes = [(tokens, need.heads, width) for width in (need.key_width, need.value_width)]
        stores = [Tensor.zeros(shape, device=like.device, dtype=like.dtype) for shape in shapes]
    else:
        stores = [Tensor.zeros(slots, *x, device=like.device, dtype="float32") for x in need.shapes]
    return [store.contiguous().realize() for store in stores]


class PagedCache(NamedTuple):
    """One layer's `LayerCache`, for one pass."""

    stores: list[Tensor]
    addresses: Addresses

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, at: Placement, scoring: Scoring
    ) -> Tensor:
        written, read, _ = self.addresses
        for store, new in zip(self.stores, (keys, values), strict=True):
            store[written] = new.detach().transpose(1, 2)
        keys, values = (store[read].transpose(1, 2) for store in self.stores)
        if at.positions.ndim == 1:  # a prompt's many queries read each key, so it is copied once
            keys, values = keys.contiguous(), values.contiguous()
        mask = visible(at.positions, positions(0, read.shape[1], read), scoring.window)
        return masked_attention(queries, keys, values, mask.unsqueeze(-3), scoring)

    def state(self, zeros: Sequence[Tensor], at: Placement) -> Sequence[Tensor]:
        continues = at.positions[..., 0] > 0
        held = [store[self.addresses.slots] for store in self.stores]
        return [continues.reshape(-1, *[1] * (x.ndim - 1)).where(x, 0) for x in held]

    def keep(self, state: Sequence[Tensor], at: Placement) -> None:
        for store, new in zip(self.stores, state, strict=True):
            store[self.addresses.slots] = new.detach()

"""What a decoder asks of its cache, and the cache that holds one batch of equally long texts.

A decoder gets one `LayerCache` for each block, and `Decoder.cache_needs` says what each must hold.
Layers never look inside, so a cache may lay its memory out as it likes, in pages for example.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeAlias

from loomgrad import Tensor, UOp, ops
from loomgrad.backend import Ops
from loomgrad.extend import call_operation
from loomgrad_models.errors import ModelError
from loomgrad_models.layers import KeyValueCache, Position, positions


class Placement(NamedTuple):
    """Where the tokens of one call are."""

    start: Position
    """How many come before them in the cache. A cache whose rows differ goes by `positions`."""
    positions: Tensor
    """(time,) or (batch, time)."""
    mask: Tensor | None
    """(batch, time), and false at padding."""


class Scoring(NamedTuple):
    """How a layer turns the products of queries and keys into weights."""

    window: int | None = None
    """A query sees this many keys, its own being the last. None is all up to its own."""
    scale: float | None = None
    """Multiplies the products. None is 1 / sqrt(the keys' width)."""
    soft_cap: float | None = None
    """Scaled products become `soft_cap * tanh(product / soft_cap)`."""
    sinks: Tensor | None = None
    """(heads,): a score for each head of queries, which joins the softmax and has no value."""
    dropout: float = 0.0


class KeysAndValues(NamedTuple):
    """An attention layer caches `heads` keys and values for each token, in the model's dtype."""

    heads: int
    key_width: int
    value_width: int
    window: int | None = None
    """If given, tokens that are this far behind the newest are never read again."""


class RecurrentState(NamedTuple):
    """A linear attention layer caches float32 tensors of these shapes for each text.

    They sum up all of its tokens, so no token can be taken back, and no padding may be fed.
    """

    shapes: tuple[tuple[int, ...], ...]


CacheNeed: TypeAlias = KeysAndValues | RecurrentState


class LayerCache(Protocol):
    """In each pass, a layer calls `attend` once, or else `state` and then `keep`."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, at: Placement, scoring: Scoring
    ) -> Tensor:
        """Stores the new keys and values, and gives each query's mix of those that it sees.

        All are (batch, heads, time, width), and already rotated. Queries may have a multiple of the
        keys' heads. `masked_attention` and `visible` do the arithmetic for any layout.
        """

    def state(self, zeros: Sequence[Tensor], at: Placement) -> Sequence[Tensor]:
        """What `keep` last got, or `zeros` in rows whose text begins here. Each is (batch, ...)."""

    def keep(self, state: Sequence[Tensor], at: Placement) -> None:
        """Stores the state that follows these tokens."""


class NoCache:
    """For a text that is given whole, as in training."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, at: Placement, scoring: Scoring
    ) -> Tensor:
        if at.mask is None and scoring.window is None:
            return masked_attention(queries, keys, values, None, scoring, is_causal=True)
        places = positions(0, queries.shape[2], keys)
        mask = visible(places, places, scoring.window)
        mask = mask if at.mask is None else mask & at.mask[:, None, None]
        return masked_attention(queries, keys, values, mask, scoring)

    def state(self, zeros: Sequence[Tensor], at: Placement) -> Sequence[Tensor]:
        return zeros

    def keep(self, state: Sequence[Tensor], at: Placement) -> None:
        pass


class ContiguousCache(KeyValueCache):
    """Holds up to `capacity` tokens of each row, of which `Placement.start` are in use."""

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, at: Placement, scoring: Scoring
    ) -> Tensor:
        start, count, mask = at.start, queries.shape[2], None
        window = scoring.window if (scoring.window or 0) < self.capacity else None
        keys, values = self.extend(start, keys, values)
        if window:  # only the keys that some query sees are read
            seen = min(start, window - 1) if isinstance(start, int) else start.minimum(window - 1)
            skipped, start = start - seen, seen
            kept = None, None, (skipped, skipped + seen + count), None
            keys, values = keys.shrink(kept), values.shrink(kept)
        if not isinstance(count, int) or count > 1:
            mask = visible(positions(start, count, keys), positions(0, start + count, keys), window)
        return masked_attention(queries, keys, values, mask, scoring)

    def state(self, zeros: Sequence[Tensor], at: Placement) -> Sequence[Tensor]:
        self._stores = self._stores or [each.clone().realize() for each in zeros]
        continues = positions(at.start, 1, zeros[0]) > 0
        return [continues.where(each, 0) for each in self._stores]

    def keep(self, state: Sequence[Tensor], at: Placement) -> None:
        for store, new in zip(self._stores, state, strict=True):
            store.assign(new.detach())


def visible(queries: Tensor, keys: Tensor, window: int | None) -> Tensor:
    """Whether each query sees each key, as (..., queries, keys), given the positions of both."""
    own, other = queries[..., :, None], keys[..., None, :]
    return own >= other if window is None else (own >= other) & (own - window < other)


def masked_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor | None,
    scoring: Scoring,
    is_causal: bool = False,
) -> Tensor:
    """Applies all of `scoring` but the window, which is for the mask to hold.

    `mask` broadcasts to (batch, heads, queries, keys). A query that sees nothing gives zeros.
    """
    if scoring.soft_cap is None and scoring.sinks is None:
        if scoring.scale is not None:
            queries = queries * (scoring.scale * queries.shape[-1] ** 0.5)
        return queries.scaled_dot_product_attention(
            keys, values, mask, scoring.dropout, is_causal, enable_gqa=True
        )
    if scoring.dropout and Tensor.training:
        raise ModelError("attention_dropout cannot be applied together with a soft cap or sinks")
    scale = queries.shape[-1] ** -0.5 if scoring.scale is None else scoring.scale

    def attention(queries: UOp, keys: UOp, values: UOp, mask: UOp | None = None) -> list[UOp]:
        cap = scoring.soft_cap
        operands, options = ops.attention_arguments(
            queries, keys, values, mask, is_causal, cap or scale
        )
        if cap:
            product = ops.argument(0, options["score"].dtype)
            capped = (product * (scale / cap)).alu(Ops.TANH)
            options["score"] = options["score"].substitute({product: capped})
        return list(ops.attention(*operands, **options))

    repeats = queries.shape[1] // keys.shape[1]
    shared = [each.repeat_interleave(repeats, 1) for each in (keys, values)]
    masks = [] if mask is None else [mask]
    results: tuple[Tensor, ...] = call_operation(attention, queries, *shared, *masks)
    mixed, row_max, row_scale = results
    if scoring.sinks is None:
        return mixed
    # The sink's term over the sum of all the others. The limit keeps gradients finite.
    excess = (scoring.sinks[:, None, None] - row_max).minimum(80).exp() * row_scale
    return (mixed / (1 + excess)).cast(mixed.dtype)

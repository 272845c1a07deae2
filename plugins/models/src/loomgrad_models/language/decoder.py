"""The outline of a decoder-only transformer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models import layers
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.errors import ModelError
from loomgrad_models.language.caches import CacheNeed, LayerCache, NoCache, Placement
from loomgrad_models.language.generation_settings import GenerationSettings
from loomgrad_models.layers import Position, check_fits
from loomgrad_models.saving import Savable


class Decoder(Savable):
    """Embeds tokens, runs them through `blocks`, and scores each token that could come next."""

    blocks: Sequence[Callable[[Tensor, Placement, LayerCache], Tensor]]
    cache_needs: Sequence[CacheNeed]
    """What the cache of each block must hold."""
    generation_settings = GenerationSettings()
    """Those of its files, once `load` has read them."""
    context_length: int
    vocabulary_size: int
    _harmless = r"(score|classifier|qa_outputs|multiple_choice_head|v_head)\..*"

    @classmethod
    def _fitted(cls, config: Any, checkpoint: Checkpoint[Tensor]) -> Any:
        """A stored head that differs from the embedding is used, even if it is said to be tied."""
        if "lm_head.weight" in checkpoint.left:
            return msgspec.structs.replace(config, tie_word_embeddings=False)
        return config

    @property
    def device(self) -> str | tuple[str, ...]:
        """Where its weights are, and so where its tokens must be."""
        device: str | tuple[str, ...] = nn.state.get_parameters(self.blocks[0])[0].device
        return device

    def check_tokens(self, tokens: Iterable[int]) -> None:
        """Refuses a token that has no embedding."""
        for token in tokens:
            if not 0 <= token < self.vocabulary_size:
                raise ModelError(f"token {token} is not among the model's {self.vocabulary_size}")

    def __call__(
        self, tokens: Tensor, mask: Tensor | None = None, positions: Tensor | None = None
    ) -> Tensor:
        """The logits, (batch, time, vocabulary). All three arguments are (batch, time).

        `mask` is 0 at padding. Padding at the start needs it, and `positions` that skip it.
        """
        check_fits(tokens, mask=mask, positions=positions)
        if positions is None:
            positions = layers.positions(0, tokens.shape[1], tokens)
        placement = Placement(0, positions, None if mask is None else mask != 0)
        return self.logits(self._hidden(tokens, placement, None))

    def hidden(
        self,
        tokens: Tensor,
        start: Position = 0,
        caches: Sequence[LayerCache] | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """The last block's output for tokens that follow the `start` tokens in `caches`.

        There is a cache for each block. If its rows hold texts of different lengths, give each
        token's place in its text as `positions`, (batch, time), instead of `start`.
        """
        if positions is None:
            positions = layers.positions(start, tokens.shape[1], tokens)
        return self._hidden(tokens, Placement(start, positions, None), caches)

    def _hidden(
        self, tokens: Tensor, placement: Placement, caches: Sequence[LayerCache] | None
    ) -> Tensor:
        x = self.embed(tokens, placement.positions)
        for layer, block in enumerate(self.blocks):
            x = block(x, placement, caches[layer] if caches else NoCache())
        return x

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

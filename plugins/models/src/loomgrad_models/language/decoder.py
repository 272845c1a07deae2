"""The outline of a decoder-only transformer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.layers import KeyValueCache, Position, positions
from loomgrad_models.pretrained import Pretrained


class Decoder(Pretrained):
    """Embeds tokens, runs them through `blocks`, and scores each token that could come next."""

    blocks: Sequence[Callable[[Tensor, Position, KeyValueCache | None], Tensor]]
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

    def __call__(self, tokens: Tensor) -> Tensor:
        """The logits, (batch, time, vocabulary), of tokens that are (batch, time)."""
        return self.logits(self.hidden(tokens))

    def hidden(
        self, tokens: Tensor, start: Position = 0, caches: Sequence[KeyValueCache] | None = None
    ) -> Tensor:
        """The last block's output for tokens that follow the `start` tokens in `caches`."""
        x = self.embed(tokens, positions(start, tokens.shape[1], tokens))
        for layer, block in enumerate(self.blocks):
            x = block(x, start, caches[layer] if caches else None)
        return x

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

"""Chooses a token from logits."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from loomgrad import Tensor
from loomgrad.extend import require
from loomgrad_models.errors import ModelError

_NO_TOKEN = "no token can be chosen: the model's logits hold a NaN or are all -inf"


@dataclass(frozen=True)
class Sampler:
    """Draws a token from logits, on their device. `Tensor.manual_seed` makes it repeatable.

    Logits that hold a NaN, or are all -inf, give no token: reading the result raises an error.

    >>> Sampler(temperature=0)(Tensor([0.5, 2.0, 1.0])).item()
    1
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    """Divides the positive logits of tokens that the text has, and multiplies the negative ones."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ModelError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ModelError(f"top-k must be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ModelError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if not 0 < (penalty := self.repetition_penalty) < math.inf:
            raise ModelError(f"the repetition penalty must be above 0, not {penalty}")

    def __call__(self, logits: Tensor, seen: Tensor | None = None) -> Tensor:
        """The tokens drawn along the last axis, which is kept, with a size of 1.

        `seen` is true at the tokens that the text has so far.
        """
        if (penalty := self.repetition_penalty) != 1:
            if seen is None:
                raise ModelError("a repetition penalty needs to know which tokens were seen")
            logits = penalised(logits.float(), seen, penalty)
        if self.temperature == 0:
            return likeliest(logits)
        if self.top_k is None and self.top_p is None:
            return self._probabilities(logits).multinomial()
        # A NaN counts as the largest, so it is among the best.
        best, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        weights = self._probabilities(best)
        if self.top_p is not None:
            weights = (weights.cumsum(-1) - weights < self.top_p).where(weights, 0)
        return tokens.gather(-1, weights.multinomial())

    def _probabilities(self, logits: Tensor) -> Tensor:
        """Zeros, which `multinomial` refuses, for a row that has no likeliest token."""
        # With the maximum taken off first, no temperature is small enough to overflow.
        below = logits.float() - (best := logits.max(-1, keepdim=True))
        return (best > -math.inf).where(
            (below < 0).where(below / self.temperature, 0).softmax(-1), 0
        )


def penalised(logits: Tensor, seen: Tensor, penalty: Tensor | float) -> Tensor:
    """The logits under a repetition penalty."""
    return seen.where((logits > 0).where(logits / penalty, logits * penalty), logits)


def likeliest(logits: Tensor) -> Tensor:
    """The position of each row's largest logit, or a `ValueError` if that is NaN or -inf."""
    tokens = logits.argmax(-1, keepdim=True)
    return require(tokens, logits.gather(-1, tokens) > -math.inf, _NO_TOKEN)


def read_tokens(chosen: Sequence[Tensor]) -> list[int]:
    """The tokens of consecutive steps."""
    try:
        # The last comes first: it depends on all the steps, so no failure is left in their cache.
        return [int(each.item()) for each in reversed(chosen)][::-1]
    except ValueError as error:
        raise ModelError(_NO_TOKEN) from error

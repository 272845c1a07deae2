"""Chooses tokens one after another, replaying one recording for all of them."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from loomgrad import Device, Tensor, TinyJit, Variable
from loomgrad_models.errors import ModelError
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.layers import KeyValueCache, Position

# A prompt is fed in pieces whose sizes are powers of two, so that all prompts share their kernels.
_SHORTEST_PIECE, _LONGEST_PIECE = 4, 256
_SINGLE_STEPS, _STEPS_AHEAD = 4, 8  # the first steps compile, so each token is shown at once


def power_of_two_from(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _steps_ahead(device: str | tuple[str, ...]) -> int:
    """A device with workgroups runs beside the host, and would idle while each token is read."""
    return _STEPS_AHEAD if Device[device].target.max_threads > 1 else 1


@dataclass(frozen=True)
class Sampler:
    """Draws a token from logits, on their device. `Tensor.manual_seed` makes it repeatable.

    >>> Sampler(temperature=0)(Tensor([0.5, 2.0, 1.0])).item()
    1
    """

    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise ModelError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise ModelError(f"top-k must be 1 or more, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise ModelError(f"top-p must be above 0 and at most 1, not {self.top_p}")

    def __call__(self, logits: Tensor) -> Tensor:
        """The tokens drawn along the last axis, which is kept, with a size of 1."""
        if self.temperature == 0:
            return logits.argmax(-1, keepdim=True)
        if self.top_k is None and self.top_p is None:
            return self._probabilities(logits).multinomial()
        best, tokens = logits.topk(min(self.top_k or logits.shape[-1], logits.shape[-1]))
        weights = self._probabilities(best)
        if self.top_p is not None:
            weights = (weights.cumsum(-1) - weights < self.top_p).where(weights, 0)
        return tokens.gather(-1, weights.multinomial())

    def _probabilities(self, logits: Tensor) -> Tensor:
        # With the maximum taken off first, no temperature is small enough to overflow.
        below = logits.float() - logits.max(-1, keepdim=True)
        return (below < 0).where(below / self.temperature, 0).softmax(-1)


class Generator:
    """Continues prompts, with a cache of keys and values for `capacity` tokens.

    What a prompt shares with the text before it is not computed again, which suits a conversation.
    """

    def __init__(
        self, model: Decoder, sampler: Sampler | None = None, capacity: int | None = None
    ) -> None:
        if capacity is not None and capacity < 1:
            raise ModelError(f"the context must hold 1 token or more, not {capacity}")
        self.model, self.sampler = model, sampler or Sampler()
        self.capacity = min(capacity or model.context_length, model.context_length)
        self._caches = [KeyValueCache(self.capacity) for _ in model.blocks]
        self._cached: list[int] = []
        self._device = model.device

    def generate(
        self, prompt: Sequence[int], max_tokens: int, stop: Collection[int] = ()
    ) -> Iterator[int]:
        """The next tokens, until there are `max_tokens`, one is in `stop` or the cache is full."""
        if not prompt:
            raise ModelError("the prompt is empty")
        if len(prompt) > self.capacity:
            raise ModelError(
                f"the prompt has {len(prompt)} tokens, past the context length of {self.capacity}"
            )
        if unknown := [token for token in prompt if not 0 <= token < self.model.vocabulary_size]:
            raise ModelError(
                f"token {unknown[0]} is not among the model's {self.model.vocabulary_size}"
            )
        return self._continue(list(prompt), max_tokens, stop)

    def _continue(self, prompt: list[int], max_tokens: int, stop: Collection[int]) -> Iterator[int]:
        shared = 0
        while shared < min(len(prompt) - 1, len(self._cached)):
            if prompt[shared] != self._cached[shared]:
                break
            shared += 1
        del self._cached[shared:]
        if (count := min(max_tokens, self.capacity - len(prompt) + 1)) < 1:
            return
        for at in range(shared, len(prompt), _LONGEST_PIECE):
            first = self._feed(prompt[at : at + _LONGEST_PIECE])
        last = None
        for token in self._tokens_from(first, count):
            self._cached += [] if last is None else [last]
            if (last := token) in stop:
                return
            yield token

    def _tokens_from(self, chosen: Tensor, count: int) -> Iterator[int]:
        """Each token is fed back on the device, so that a step need not wait for it to be read."""
        ahead = _steps_ahead(self._device)
        start, unread = Variable("start", 0, self.capacity - 1), [chosen]
        first = len(self._cached)
        for done in range(1, count + 1):
            if done <= _SINGLE_STEPS or len(unread) == ahead or done == count:
                yield from (int(each.item()) for each in unread)
                unread = []
            if done < count:
                unread.append(chosen := self._step(chosen, start.bind(first + done - 1), 0))

    def _feed(self, tokens: list[int]) -> Tensor:
        """Adds `tokens` to the cache, and chooses the one that follows."""
        start, count = len(self._cached), len(tokens)
        size = 1 if count == 1 else max(power_of_two_from(count), _SHORTEST_PIECE)
        size = min(size, self.capacity - start)
        # The padding comes after every real token, so none attends to it before it is overwritten.
        chosen = self._step(
            Tensor([tokens + [0] * (size - count)], self._device),
            Variable("start", 0, self.capacity - size).bind(start),
            Variable("last", 0, size - 1).bind(count - 1) if size > 1 else 0,
        )
        self._cached += tokens
        return chosen

    @TinyJit
    def _step(self, tokens: Tensor, start: Position, last: Position) -> Tensor:
        hidden = self.model.hidden(tokens, start, self._caches)
        return self.sampler(self.model.logits(hidden[:, last]))

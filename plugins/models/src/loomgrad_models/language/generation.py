"""Chooses tokens one after another, replaying one recording for all of them."""

from __future__ import annotations

import threading
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from loomgrad import Device, Tensor, TinyJit, Variable
from loomgrad_models.errors import ModelError
from loomgrad_models.language.caches import ContiguousCache, RecurrentState
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.layers import Position
from loomgrad_models.sampling import Sampler, read_tokens
from loomgrad_models.watch import WeightWatch

# Of a prompt. A piece's length is symbolic, so all prompts share their code. A GPU's products need
# more rows to fill it.
_LONGEST_PIECE, _GPU_PIECES = 256, 8
_SINGLE_STEPS, _STEPS_AHEAD = 4, 8  # the first steps compile, so each token is shown at once


def _has_workgroups(device: str | tuple[str, ...]) -> bool:
    return Device[device].target.has_workgroups


def _steps_ahead(device: str | tuple[str, ...]) -> int:
    """A device with workgroups runs beside the host, and would idle while each token is read."""
    return _STEPS_AHEAD if _has_workgroups(device) else 1


class _Step:
    """One pass through the model, with all that its recording reads and no per-token state."""

    def __init__(self, model: Decoder, capacity: int, sampler: Sampler) -> None:
        self.model, self.sampler, self.device = model, sampler, model.device
        self.caches = [ContiguousCache(capacity) for _ in model.blocks]
        self.seen: Tensor | None = None
        """Which tokens the text has, if the sampler asks."""

    def begin(self, text: list[int]) -> None:
        if self.sampler.repetition_penalty != 1:
            seen = Tensor(np.bincount(text, minlength=self.model.vocabulary_size) > 0, self.device)
            self.seen = (seen.clone() if self.seen is None else self.seen.assign(seen)).realize()

    @TinyJit
    def run(self, tokens: Tensor, start: Position) -> Tensor:
        """Caches `tokens` from `start` on, and chooses the successor of the last."""
        with Tensor.train(False):
            hidden = self.model.hidden(tokens, start, self.caches)
            if (seen := self.seen) is not None:
                seen.assign(seen | (Tensor.arange(len(seen), device=self.device) == tokens[0, -1]))
            return self.sampler(self.model.logits(hidden[:, -1]), seen)


class _Latest(NamedTuple):
    """The text that was continued last, its new length, and its last token on the device."""

    text: list[int]
    length: int
    token: Tensor
    ends_prompt: bool


class Generator:
    """Continues prompts, with a cache of keys and values for `capacity` tokens.

    What a prompt shares with the text before it is not computed again, which suits a conversation.
    Streams and threads may share a generator, and its weights and `sampler` may change: the cache
    is then filled again as far as needed.
    """

    def __init__(
        self, model: Decoder, sampler: Sampler | None = None, capacity: int | None = None
    ) -> None:
        if capacity is not None and capacity < 1:
            raise ModelError(f"the context must hold 1 token or more, not {capacity}")
        self.sampler = sampler or Sampler()
        self._capacity = min(capacity or model.context_length, model.context_length)
        self._position = Variable("start", 0, self._capacity - 1)
        self._lock = threading.Lock()  # over all that follows; never held while a stream waits
        self._step = _Step(model, self._capacity, self.sampler)
        self._weights = WeightWatch(model)
        self._is_recurrent = any(isinstance(each, RecurrentState) for each in model.cache_needs)
        self._formats: list[object] = []
        self._cached: list[int] = []
        self._latest: _Latest | None = None

    @property
    def model(self) -> Decoder:
        return self._step.model

    @property
    def capacity(self) -> int:
        return self._capacity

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
        self.model.check_tokens(prompt)
        return self._continue(list(prompt), min(max_tokens, self.capacity - len(prompt) + 1), stop)

    def _continue(self, text: list[int], count: int, stop: Collection[int]) -> Iterator[int]:
        ahead, done = _steps_ahead(self._step.device), 0
        while done < count:
            sampler, steps = self.sampler, 1 if done < _SINGLE_STEPS else min(ahead, count - done)
            with self._lock:
                self._follow_changes(sampler, is_new_stream=done == 0)
                tokens = self._choose(text, steps)
            for token in tokens:
                if token in stop:
                    return
                text.append(token)
                done += 1
                yield token
                if self.sampler is not sampler:
                    break

    def _follow_changes(self, sampler: Sampler, is_new_stream: bool) -> None:
        if self._weights.have_changed(rescan=is_new_stream):
            self._cached, self._latest = [], None
            if (formats := self._weights.formats()) != self._formats:
                self._step, self._formats = _Step(self.model, self.capacity, sampler), formats
        if sampler is not self._step.sampler and sampler != self._step.sampler:
            self._step.sampler, self._step.seen, self._latest = sampler, None, None
            self._step.run.reset()

    def _choose(self, text: list[int], count: int) -> list[int]:
        """The `count` tokens after `text`.

        Each is fed back on the device, so that a step need not wait for it to be read. `_cached`
        grows only once they are, so that it stays true after an error or an interrupt.
        """
        latest, self._latest = self._latest, None
        latest = latest if latest and latest.text is text and latest.length == len(text) else None
        cached = self._cached
        if self._is_recurrent:  # after an error, nothing would say how far its state has come
            self._cached = []
        if latest:
            arguments = latest.token, self._position.bind(len(text) - 1)
            if latest.ends_prompt:
                self._step.run.expect(*arguments)
            chosen = [self._step.run(*arguments)]
        else:
            chosen = [self._feed(text, cached)]
        for start in range(len(text), len(text) + count - 1):
            chosen.append(self._step.run(chosen[-1], self._position.bind(start)))
        tokens = read_tokens(chosen)
        cached += text[len(cached) :] + tokens[:-1]
        self._cached = cached
        self._latest = _Latest(text, len(text) + count, chosen[-1], latest is None)
        return tokens

    def _feed(self, text: list[int], cached: list[int]) -> Tensor:
        """Runs the part of `text` that the cache lacks, and chooses the token that follows."""
        shared, most = 0, min(len(text) - 1, len(cached))
        while shared < most and text[shared] == cached[shared]:
            shared += 1
        if self._is_recurrent and shared < len(cached):  # no token can be taken out of a state
            shared = 0
        del cached[shared:]
        self._step.begin(text)
        longest = _LONGEST_PIECE * (_GPU_PIECES if _has_workgroups(self._step.device) else 1)
        longest = min(longest, self.capacity)
        for start in range(shared, len(text), longest):
            count = len(piece := text[start : start + longest])
            if count == 1:
                tokens = Tensor([piece], self._step.device)
            else:
                length = Variable("length", 2, longest).bind(count)
                padded = Tensor([piece + [0] * (longest - count)], self._step.device)
                tokens = padded[:, :length]
            chosen = self._step.run(tokens, self._position.bind(start))
        return chosen

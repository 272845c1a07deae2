"""Whisper's rules for choosing the tokens of one window of audio."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad_models.errors import ModelError
from loomgrad_models.speech.protocol import Protocol

Logits: TypeAlias = npt.NDArray[np.float32]


def _log_sum_exp(logits: Logits) -> float:
    top = float(logits.max(initial=-math.inf))
    return top + math.log(np.exp(logits - top).sum()) if top > -math.inf else top


class Decoding:
    """One pass over a window. `choose` gets the logits that follow the prompt and all it chose.

    It decodes by timestamps unless the opening says not to.
    """

    def __init__(
        self,
        protocol: Protocol,
        opening: Sequence[int | None],
        earlier: Sequence[int] = (),
        temperature: float = 0.0,
        random: np.random.Generator | None = None,
    ) -> None:
        self.protocol, self.temperature = protocol, temperature
        self.random = random or np.random.default_rng(0)
        self.prompt = [*earlier, protocol.decoder_start_token_id]
        self.opening = list(opening)
        """Its language is filled in once it is detected."""
        self.tokens: list[int] = []
        """Those after the opening, without the end."""
        self.no_speech_probability = 0.0
        self._opened, self._log_probability = 1, 0.0

    @property
    def mean_log_probability(self) -> float:
        return self._log_probability / (len(self.tokens) + 1)

    def choose(self, logits: Logits) -> int:
        protocol = self.protocol
        if not np.isfinite(logits.max()):
            raise ModelError("no token can be chosen: the model's logits hold a NaN or an infinity")
        if self._opened == 1 and not self.tokens:
            no_speech = logits[protocol.no_timestamps_token_id - 1]
            self.no_speech_probability = math.exp(no_speech - _log_sum_exp(logits))
        if self._opened < len(self.opening):
            if (token := self.opening[self._opened]) is None:
                token = max(protocol.lang_to_id.values(), key=lambda each: float(logits[each]))
            self.opening[self._opened] = token
            self._opened += 1
            return token
        allowed = self._allowed(logits)
        noise = self.temperature * self.random.gumbel(size=len(logits)) if self.temperature else 0
        token = int((allowed + noise).argmax())
        self._log_probability += float(allowed[token]) - _log_sum_exp(allowed)
        if token != protocol.eos_token_id:
            self.tokens.append(token)
        return token

    def _allowed(self, logits: Logits) -> Logits:
        protocol, logits = self.protocol, logits.copy()
        is_plain = protocol.no_timestamps_token_id in self.opening
        logits[protocol.eos_token_id + 1 : None if is_plain else protocol.first_timestamp] = -np.inf
        logits[protocol.suppress_tokens or []] = -np.inf
        if not self.tokens:
            logits[protocol.begin_suppress_tokens or []] = -np.inf
        if not is_plain:
            self._apply_timestamp_rules(logits)
        return logits

    def _apply_timestamp_rules(self, logits: Logits) -> None:
        """Each segment is a timestamp, some text, and a later timestamp."""
        protocol, tokens, first = self.protocol, self.tokens, self.protocol.first_timestamp
        others, times = logits[:first], logits[first:]
        if not tokens:
            others[:] = -np.inf
            if protocol.max_initial_timestamp_index is not None:
                times[protocol.max_initial_timestamp_index + 1 :] = -np.inf
        elif tokens[-1] < first:
            times[: max(tokens) - first + 1] = -np.inf
        elif len(tokens) > 1 and tokens[-2] < first:  # a segment has ended
            others[: protocol.eos_token_id] = times[: tokens[-1] - first] = -np.inf
        else:
            times[:] = -np.inf
        if _log_sum_exp(times) > others.max():
            others[:] = -np.inf

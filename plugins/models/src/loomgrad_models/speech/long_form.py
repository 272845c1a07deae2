"""Sequential decoding of long audio, as in section 4.5 of the Whisper paper.

Each window starts where the last complete segment of the one before ended, so no word is cut.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad_models.speech.decoding import Decoding
from loomgrad_models.speech.protocol import Protocol
from loomgrad_models.speech.spectrogram import HOP

TIMESTAMP_STEP = 2 * HOP  # samples
_MAX_TEXT_COMPRESSION = 2.4
_MAX_PROMPT_TEMPERATURE = 0.5  # text that was drawn at a higher one would mislead the next window


@dataclass(frozen=True)
class LongForm:
    protocol: Protocol
    window: int
    """In samples."""
    capacity: int
    """The decoder's, in tokens."""
    decode: Callable[[npt.NDArray[Any], Decoding], object]
    """Runs a decoding of one window to its end."""
    spell: Callable[[list[int]], str]

    def words(self, samples: npt.NDArray[Any], language: str | None) -> Iterator[int]:
        """The tokens of the text, without timestamps."""
        protocol, start, earlier = self.protocol, 0, list[int]()
        opening, random = protocol.opening(language)[:-1], np.random.default_rng(0)
        while start < len(samples):
            prompt = []
            if earlier and protocol.condition_on_prev_tokens and protocol.prev_sot_token_id:
                prompt = [protocol.prev_sot_token_id, *earlier[1 - self.capacity // 2 :]]
            for temperature in protocol.temperatures:
                decoding = Decoding(protocol, opening, prompt, temperature, random)
                self.decode(samples[start : start + self.window], decoding)
                if self._is_silent(decoding) or not self._has_failed(decoding):
                    break
            if self._is_silent(decoding):
                start += self.window
                continue
            tokens, length = self._complete_segments(decoding.tokens)
            yield from self._without_timestamps(tokens)
            earlier = earlier + tokens if temperature <= _MAX_PROMPT_TEMPERATURE else []
            start, opening = start + length, decoding.opening

    def _complete_segments(self, tokens: list[int]) -> tuple[list[int], int]:
        """Their tokens, and the samples that they cover."""
        first = self.protocol.first_timestamp
        is_time = [token >= first for token in tokens]
        cuts = [at for at in range(1, len(tokens)) if is_time[at - 1] and is_time[at]]
        if not cuts or is_time[-2:] == [False, True]:  # no further segment has begun
            return tokens, self.window
        return tokens[: cuts[-1]], (tokens[cuts[-1] - 1] - first) * TIMESTAMP_STEP

    def _without_timestamps(self, tokens: list[int]) -> list[int]:
        return [token for token in tokens if token < self.protocol.first_timestamp]

    def _is_unsure(self, decoding: Decoding) -> bool:
        least = self.protocol.logprob_threshold
        return least is not None and decoding.mean_log_probability < least

    def _is_silent(self, decoding: Decoding) -> bool:
        most = self.protocol.no_speech_threshold
        is_doubted = self.protocol.logprob_threshold is None or self._is_unsure(decoding)
        return most is not None and decoding.no_speech_probability > most and is_doubted

    def _has_failed(self, decoding: Decoding) -> bool:
        """A decoder that is stuck repeats itself, which compresses well."""
        if (most := self.protocol.compression_ratio_threshold) is None:
            most = _MAX_TEXT_COMPRESSION
            data = self.spell(self._without_timestamps(decoding.tokens)).strip().encode()
        else:  # a folder's threshold is for transformers, which compresses the tokens
            data = np.array(decoding.tokens, "<u2").tobytes()
        return len(data) > most * len(zlib.compress(data)) or self._is_unsure(decoding)

"""Greedy transcription with Whisper."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.dtype import DTypeLike
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.layers import KeyValueCache, Position
from loomgrad_models.speech.spectrogram import HOP, log_mel_spectrogram
from loomgrad_models.speech.whisper import Heard, Whisper


class _Protocol(msgspec.Struct):
    """The special tokens that steer the decoder. An English-only model has no languages."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}


class Transcriber:
    """Turns mono samples at 16 kHz into text, thirty seconds at a time."""

    def __init__(self, source: str | os.PathLike[str], dtype: DTypeLike = "float32") -> None:
        folder = Folder(source)
        self.model, self.tokenizer = Whisper.from_pretrained(folder, dtype), folder.tokenizer()
        self._protocol = protocol = folder.json("generation_config.json", _Protocol)
        self._capacity = self.model.config.max_target_positions
        self._caches = [KeyValueCache(self._capacity) for _ in self.model.decoder.layers]
        words = set(range(protocol.eos_token_id + 1)) - set(protocol.suppress_tokens)
        self._words = self._only(words)
        self._first_words = self._only(words - set(protocol.begin_suppress_tokens))
        self._languages = self._only(protocol.lang_to_id.values())

    def __call__(self, samples: npt.NDArray[Any], language: str | None = None) -> str:
        """`language` is a code such as "en". Without one, each part's language is detected."""
        size = 2 * self.model.config.max_source_positions * HOP
        parts = [samples[at : at + size] for at in range(0, len(samples), size)]
        tokens = [token for part in parts for token in self.tokens(part, language)]
        return str(self.tokenizer.decode(tokens)).strip()

    def tokens(self, samples: npt.NDArray[Any], language: str | None = None) -> Iterator[int]:
        """The tokens of up to thirty seconds."""
        protocol, size = self._protocol, 2 * self.model.config.max_source_positions * HOP
        if samples.ndim != 1 or len(samples) > size:
            raise ModelError(f"expected up to {size} mono samples, not shape {samples.shape}")
        if language and f"<|{language}|>" not in (protocol.lang_to_id or ["<|en|>"]):
            raise ModelError(f"the model does not know the language {language!r}")
        heard = self._listen(Tensor(np.pad(samples, (0, size - len(samples))), dtype="float32"))
        places = iter(range(self._capacity))

        def feed(token: int, allowed: Tensor, place: int) -> int:
            start = Variable("start", 0, self._capacity - 1).bind(place)
            return int(self._step(Tensor([[token]]), heard, start, allowed).item())

        detected = feed(protocol.decoder_start_token_id, self._languages, next(places))
        if protocol.lang_to_id:
            spoken = protocol.lang_to_id[f"<|{language}|>"] if language else detected
            feed(spoken, self._words, next(places))
            feed(protocol.task_to_id["transcribe"], self._words, next(places))
        token, allowed = protocol.no_timestamps_token_id, self._first_words
        for place in places:
            token, allowed = feed(token, allowed, place), self._words
            if token == protocol.eos_token_id:
                return
            yield token

    def _only(self, tokens: Iterable[int]) -> Tensor:
        allowed = np.zeros(self.model.config.vocab_size, bool)
        allowed[list(tokens)] = True
        return Tensor(allowed)

    @TinyJit
    def _listen(self, samples: Tensor) -> Heard:
        return self.model.listen(log_mel_spectrogram(samples[None], self.model.config.num_mel_bins))

    @TinyJit
    def _step(self, token: Tensor, heard: Heard, start: Position, allowed: Tensor) -> Tensor:
        logits = self.model.decoder(token, heard, start, self._caches)
        return allowed.where(logits, -math.inf).argmax()

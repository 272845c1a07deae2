"""Greedy transcription with Whisper."""

from __future__ import annotations

import math
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.dtype import DTypeLike
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.layers import KeyValueCache, Position
from loomgrad_models.sampling import likeliest, read_tokens
from loomgrad_models.speech.protocol import Protocol
from loomgrad_models.speech.spectrogram import HOP, log_mel_spectrogram
from loomgrad_models.speech.whisper import Heard, Whisper
from loomgrad_models.watch import WeightWatch

_TOKENS_AT_ONCE = 8  # between two looks at the weights and at other streams


class _Steps:
    """The passes through the model, with all that their recordings read."""

    def __init__(self, model: Whisper) -> None:
        self.model, capacity = model, model.config.max_target_positions
        self.caches = [KeyValueCache(capacity) for _ in model.decoder.layers]

    @TinyJit
    def listen(self, samples: Tensor) -> Heard:
        spectrogram = log_mel_spectrogram(samples[None], self.model.config.num_mel_bins)
        with Tensor.train(False):
            return self.model.listen(spectrogram)

    @TinyJit
    def choose(self, token: Tensor, heard: Heard, start: Position, allowed: Tensor) -> Tensor:
        with Tensor.train(False):
            logits = self.model.decoder(token, heard, start, self.caches)
        return likeliest(logits.flatten() + allowed.where(0.0, -math.inf))


@dataclass
class _Stream:
    """The transcription of one part. `text` starts with the protocol's opening."""

    samples: Tensor
    text: list[int | None]
    opening_length: int
    heard: Heard = field(default_factory=list)


class Transcriber:
    """Turns mono samples at 16 kHz into text, thirty seconds at a time.

    Streams and threads may share a transcriber, and its model may be given new weights.
    """

    def __init__(self, source: str | os.PathLike[str], dtype: DTypeLike = "float32") -> None:
        folder = Folder(source)
        self._protocol = protocol = Protocol.from_folder(folder)
        self._steps = _Steps(Whisper.from_pretrained(folder, dtype))
        self.tokenizer = folder.tokenizer()
        self._capacity = self.model.config.max_target_positions
        words = set(range(protocol.eos_token_id + 1)) - set(protocol.suppress_tokens or ())
        self._words = self._only(words)
        self._first_words = self._only(words - set(protocol.begin_suppress_tokens or ()))
        self._languages = self._only(protocol.lang_to_id.values())
        self._lock = threading.Lock()  # over the steps and all that follows
        self._weights = WeightWatch(self.model)
        self._formats: list[object] = []
        self._cached: _Stream | None = None
        """The stream whose text, but for its last token, is in the caches."""

    @property
    def model(self) -> Whisper:
        return self._steps.model

    def __call__(self, samples: npt.NDArray[Any], language: str | None = None) -> str:
        """`language` is a code such as "en". Without one, it is the folder's, or is detected."""
        size = 2 * self.model.config.max_source_positions * HOP
        parts = [samples[at : at + size] for at in range(0, len(samples), size)]
        tokens = [token for part in parts for token in self.tokens(part, language)]
        return str(self.tokenizer.decode(tokens)).strip()

    def tokens(self, samples: npt.NDArray[Any], language: str | None = None) -> Iterator[int]:
        """The tokens of up to thirty seconds."""
        size = 2 * self.model.config.max_source_positions * HOP
        if samples.ndim != 1 or len(samples) > size:
            raise ModelError(f"expected up to {size} mono samples, not shape {samples.shape}")
        if samples.dtype.kind in "iu":
            raise ModelError(
                f"expected samples from -1 to 1, not {samples.dtype}: scale them first"
            )
        padded = Tensor(np.pad(samples, (0, size - len(samples))), dtype="float32")
        opening = self._protocol.opening(language)
        return self._continue(_Stream(padded, opening, len(opening)))

    def _continue(self, stream: _Stream) -> Iterator[int]:
        while len(stream.text) <= self._capacity:
            with self._lock:
                tokens = self._advance(stream)
            for token in tokens:
                if token == self._protocol.eos_token_id:
                    return
                yield token

    def _advance(self, stream: _Stream) -> list[int]:
        """Adds the next few tokens to the stream's text, and gives them."""
        cached, self._cached = self._cached, None  # which stays so after an error
        if self._weights.have_changed(rescan=not stream.heard):
            cached = None
            if (formats := self._weights.formats()) != self._formats:
                self._steps, self._formats = _Steps(self.model), formats
        if cached is not stream:
            self._fill_caches(stream)
        text, tokens = stream.text, list[int]()
        for place in range(len(text) - 1, self._capacity)[:_TOKENS_AT_ONCE]:
            allowed = self._first_words if len(text) == stream.opening_length else self._words
            tokens += read_tokens([self._choose(stream, place, allowed)])
            text.append(tokens[-1])
            if tokens[-1] == self._protocol.eos_token_id:
                break
        self._cached = stream
        return tokens

    def _fill_caches(self, stream: _Stream) -> None:
        stream.heard = self._steps.listen(stream.samples)
        for place, following in enumerate(stream.text[1:]):
            if following is None:
                [stream.text[place + 1]] = read_tokens(
                    [self._choose(stream, place, self._languages)]
                )
            else:
                self._choose(stream, place, self._words)

    def _choose(self, stream: _Stream, place: int, allowed: Tensor) -> Tensor:
        start = Variable("start", 0, self._capacity - 1).bind(place)
        return self._steps.choose(Tensor([[stream.text[place]]]), stream.heard, start, allowed)

    def _only(self, tokens: Iterable[int]) -> Tensor:
        allowed = np.zeros(self.model.config.vocab_size, bool)
        allowed[list(tokens)] = True
        return Tensor(allowed)

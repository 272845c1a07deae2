"""Transcription with Whisper."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import numpy.typing as npt

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.dtype import DTypeLike
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.layers import KeyValueCache, Position
from loomgrad_models.speech.decoding import Decoding
from loomgrad_models.speech.long_form import TIMESTAMP_STEP, LongForm
from loomgrad_models.speech.protocol import Protocol
from loomgrad_models.speech.spectrogram import log_mel_spectrogram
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
    def predict(self, token: Tensor, heard: Heard, start: Position) -> Tensor:
        with Tensor.train(False):
            return self.model.decoder(token, heard, start, self.caches).flatten().float()

    @TinyJit
    def read(self, token: Tensor, heard: Heard, start: Position) -> None:
        """Only fills the caches, which saves the product with the whole vocabulary."""
        with Tensor.train(False):
            self.model.decoder(token, heard, start, self.caches)


@dataclass
class _Stream:
    """A decoding of one window. `text` starts with its prompt."""

    samples: Tensor
    decoding: Decoding
    text: list[int]
    heard: Heard = field(default_factory=list)


class Transcriber:
    """Turns mono samples at 16 kHz into text. Past thirty seconds, it decodes by timestamps.

    Streams and threads may share a transcriber, and its model may be given new weights.
    """

    def __init__(self, source: str | os.PathLike[str], dtype: DTypeLike = "float32") -> None:
        folder = Folder(source)
        self._protocol = Protocol.from_folder(folder)
        self._steps = _Steps(Whisper.from_pretrained(folder, dtype))
        self.tokenizer = folder.tokenizer()
        self._capacity = self.model.config.max_target_positions
        self._window = self.model.config.max_source_positions * TIMESTAMP_STEP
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
        if len(samples) <= self._window:
            tokens = list(self.tokens(samples, language)) if len(samples) else []
        elif self.model.config.vocab_size <= self._protocol.first_timestamp:
            raise ModelError(f"the model has no timestamps, so it takes {self._window} samples")
        else:
            long_form = LongForm(
                self._protocol,
                self._window,
                self._capacity,
                lambda window, decoding: list(self._decode(window, decoding)),
                self.tokenizer.decode,
            )
            tokens = list(long_form.words(samples, language))
        return str(self.tokenizer.decode(tokens)).strip()

    def tokens(self, samples: npt.NDArray[Any], language: str | None = None) -> Iterator[int]:
        """The tokens of up to thirty seconds."""
        return self._decode(samples, Decoding(self._protocol, self._protocol.opening(language)))

    def _decode(self, samples: npt.NDArray[Any], decoding: Decoding) -> Iterator[int]:
        size = self._window
        if samples.ndim != 1 or len(samples) > size:
            raise ModelError(f"expected up to {size} mono samples, not shape {samples.shape}")
        if samples.dtype.kind in "iu":
            raise ModelError(
                f"expected samples from -1 to 1, not {samples.dtype}: scale them first"
            )
        padded = Tensor(np.pad(samples, (0, size - len(samples))), dtype="float32")
        return self._continue(_Stream(padded, decoding, list(decoding.prompt)))

    def _continue(self, stream: _Stream) -> Iterator[int]:
        while not self._has_ended(stream):
            given = len(stream.decoding.tokens)
            with self._lock:
                self._advance(stream, given + _TOKENS_AT_ONCE)
            yield from stream.decoding.tokens[given:]

    def _has_ended(self, stream: _Stream) -> bool:
        return len(stream.text) > self._capacity or self._protocol.eos_token_id in stream.text[1:]

    def _advance(self, stream: _Stream, count: int) -> None:
        """Goes on until the stream's decoding has that many tokens."""
        cached, self._cached = self._cached, None  # which stays so after an error
        if self._weights.have_changed(rescan=not stream.heard):
            cached = None
            if (formats := self._weights.formats()) != self._formats:
                self._steps, self._formats = _Steps(self.model), formats
        if cached is not stream:
            stream.heard = self._steps.listen(stream.samples)
            for place in range(len(stream.text) - 1):
                self._steps.read(*self._inputs(stream, place))
        while len(stream.decoding.tokens) < count and not self._has_ended(stream):
            logits = self._steps.predict(*self._inputs(stream, len(stream.text) - 1))
            stream.text.append(stream.decoding.choose(logits.numpy()))
        self._cached = stream

    def _inputs(self, stream: _Stream, place: int) -> tuple[Tensor, Heard, Position]:
        start = Variable("start", 0, self._capacity - 1).bind(place)
        return Tensor([[stream.text[place]]]), stream.heard, start

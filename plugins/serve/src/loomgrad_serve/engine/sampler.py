"""Draws a token for each row of logits on the device, each row with its own settings and seed.

A draw is the Gumbel-max trick, with noise that is a hash of the job's random key and the token. So
it depends neither on the rest of the batch nor, but for near ties, on how the logits were rounded.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
import numpy.typing as npt

from loomgrad import Tensor, TinyJit, Variable
from loomgrad_models.layers import Position, positions
from loomgrad_models.sampling import penalised
from loomgrad_serve.engine.jobs import Logprobs, Progress

NO_TOKEN = -1
"""What a row gives whose best logit is not finite."""
MOST_TOP_LOGPROBS = 20
_UNDECIDED = -2  # top-k or top-p keeps more tokens than were sorted
_CANDIDATES = 64, 2048  # sorted in the first tries; the last sorts all
_LEAST_TEMPERATURE = 1e-5  # a lower one is greedy
_IN_PROMPT = 0.5  # is added to a token's count: only the repetition penalty sees it


def _mixed(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


def _gumbel(tokens: Tensor, keys: Tensor) -> Tensor:
    bits = _mixed(_mixed(tokens.cast("uint32") ^ keys[:, :1]) + keys[:, 1:])
    return -(-(((bits >> 9).float() + 0.5) * 2**-23).log()).log()


@TinyJit
def _draw(logits: Tensor, controls: Tensor, batch: Position, candidates: int) -> Tensor:
    """Top-k and top-p choose among the `candidates` likeliest tokens; with 0, no row has them."""
    logits, controls, size = logits[:batch], controls[:batch], logits.shape[1]
    scale, noise, top_k, top_p = (controls[:, at : at + 1] for at in range(4))
    keys = controls[:, 4:].cast("uint32")
    drawn = logits * scale + noise * _gumbel(positions(0, size, logits), keys)
    token, is_decided = drawn.argmax(-1, keepdim=True), None
    is_valid = logits.gather(-1, token, strict=False).isfinite()
    if candidates:
        best, tokens = logits.topk(candidates)
        best = (positions(0, candidates, logits) < top_k).where(best * scale, -math.inf)
        has_all = top_k <= candidates
        totals = (each.logsumexp(-1, keepdim=True) for each in (best, logits * scale))
        weights = (best - has_all.where(*totals)).exp()
        is_kept = (weights.cumsum(-1) - weights < top_p) | (top_p >= 1)
        drawn = is_kept.where(best + _gumbel(tokens, keys), -math.inf)
        kept = tokens.gather(-1, drawn.argmax(-1, keepdim=True), strict=False)
        is_plain = (top_k >= size) & (top_p >= 1)
        # The winner among all tokens is also the winner of any nucleus that holds it.
        has_winner = (weights.sum(-1, keepdim=True) >= top_p) | (kept == token)
        is_decided = is_plain | has_all | (has_winner & (top_k >= size))
        token = is_plain.where(token, kept)
    token = token if is_decided is None else is_decided.where(token, _UNDECIDED)
    return is_valid.where(token, NO_TOKEN)[:, 0]


@TinyJit
def _score(logits: Tensor, tokens: Tensor, batch: Position) -> tuple[Tensor, Tensor, Tensor]:
    logits = logits[:batch]
    total = logits.logsumexp(-1, keepdim=True)
    best, alternatives = logits.topk(min(MOST_TOP_LOGPROBS, logits.shape[1]))
    chosen = logits.gather(-1, tokens[:batch, None], strict=False)
    return (chosen - total)[:, 0], alternatives, best - total


class _Adjuster:
    """Applies penalties, biases and grammars, from each slot's counts and biases on the device."""

    def __init__(self, logits: Tensor) -> None:
        self.counts, self.biases, self.adjusted = (
            logits.zeros_like().contiguous().realize() for _ in range(3)
        )

    @TinyJit
    def start(self, slot: Position, counts: Tensor, biases: Tensor) -> None:
        self.counts[slot], self.biases[slot] = counts, biases

    @TinyJit
    def count(self, slots: Tensor, tokens: Tensor, batch: Position) -> None:
        self.counts[slots[:batch], tokens[:batch]] += 1

    @TinyJit
    def adjust(self, logits: Tensor, controls: Tensor, allowed: Tensor, batch: Position) -> None:
        logits, size = logits[:batch], logits.shape[1]
        slots, has_state, repetition, frequency, presence = controls[:batch, :, None].permute(
            1, 0, 2
        )
        counts, biases = (each[slots[:, 0].int()] for each in (self.counts, self.biases))
        changed = penalised(logits, counts > 0, repetition)
        changed = changed - frequency * counts.floor() - presence * (counts >= 1) + biases
        bits = allowed[:batch, :, None] >> positions(0, 32, logits).cast("uint32")
        is_allowed = (bits & 1).flatten(1)[:, :size] != 0
        self.adjusted[:batch] = is_allowed.where((has_state > 0).where(changed, logits), -math.inf)


class BatchSampler:
    """Row `n` of `logits` belongs to the `n`th of the texts that a method is given."""

    def __init__(self, logits: Tensor) -> None:
        self._logits, self._adjuster = logits, _Adjuster(logits)
        self._rows, self._size = logits.shape
        self._batch = Variable("batch", 1, self._rows)
        self._slot = Variable("slot", 0, self._rows - 1)
        self._tries = [*(count for count in _CANDIDATES if count < self._size), self._size]

    def start(self, text: Progress) -> None:
        """For a text that has just been given its slot."""
        if not text.job.sampling.changes_logits:
            return
        counts, biases = np.zeros((2, self._size), np.float32)
        counts[text.tokens] = _IN_PROMPT
        np.add.at(counts, text.tokens[len(text.job.prompt) :], 1)
        bias = text.job.sampling.logit_bias
        biases[list(bias)] = list(bias.values())
        state = (Tensor(each, self._logits.device) for each in (counts, biases))
        self._adjuster.start(self._slot.bind(text.slot), *state)

    def draw(self, texts: Sequence[Progress], allowed: Mapping[int, bytes]) -> list[int]:
        """A token or `NO_TOKEN` for each text. `allowed` has the masks of constrained rows."""
        logits, batch = self._logits, self._batch.bind(len(texts))
        has_counts = any(text.job.sampling.changes_logits for text in texts)
        if has_counts or allowed:
            logits = self._adjusted(texts, allowed)
        rows = [self._controls(text) for text in texts]
        controls = self._padded(rows, np.float32)
        is_filtered = any(top_k < self._size or top_p < 1 for _, _, top_k, top_p, *_ in rows)
        for candidates in self._tries if is_filtered else [0]:
            tokens: list[int] = _draw(logits, controls, batch, candidates).tolist()
            if _UNDECIDED not in tokens:
                break
        if has_counts:
            slots = self._padded([text.slot for text in texts], np.int32)
            self._adjuster.count(slots, self._padded(tokens, np.int32), batch)
        return tokens

    def logprobs(self, texts: Sequence[Progress], tokens: list[int]) -> list[Logprobs | None]:
        counts = [text.job.top_logprobs for text in texts]
        if all(count is None for count in counts):
            return [None] * len(texts)
        found = _score(self._logits, self._padded(tokens, np.int32), self._batch.bind(len(texts)))
        return [
            None if count is None else Logprobs(chosen, [*zip(others, best, strict=True)][:count])
            for count, chosen, others, best in zip(
                counts, *(x.tolist() for x in found), strict=True
            )
        ]

    def _controls(self, text: Progress) -> tuple[float, ...]:
        sampling = text.job.sampling
        if sampling.temperature < _LEAST_TEMPERATURE:
            return 1, 0, self._size, 1, 0, 0
        top_k = min(sampling.top_k or self._size, self._size)
        keys = text.random.getrandbits(24), text.random.getrandbits(24)  # exact in float32
        return 1 / sampling.temperature, 1, top_k, max(sampling.top_p, 1e-30), *keys

    def _adjusted(self, texts: Sequence[Progress], allowed: Mapping[int, bytes]) -> Tensor:
        words = np.full((self._rows, math.ceil(self._size / 32)), 2**32 - 1, np.uint32)
        for row, mask in allowed.items():
            words[row] = np.frombuffer(mask, "<u4", words.shape[1])
        rows = []
        for text in texts:
            own = text.job.sampling
            penalties = own.repetition_penalty, own.frequency_penalty, own.presence_penalty
            rows.append((text.slot, own.changes_logits, *penalties))
        controls, masks = self._padded(rows, np.float32), Tensor(words, self._logits.device)
        self._adjuster.adjust(self._logits, controls, masks, self._batch.bind(len(texts)))
        return self._adjuster.adjusted

    def _padded(self, rows: npt.ArrayLike, dtype: npt.DTypeLike) -> Tensor:
        given = np.asarray(rows, dtype)
        padded = np.zeros((self._rows, *given.shape[1:]), dtype)
        padded[: len(given)] = given
        return Tensor(padded, self._logits.device)

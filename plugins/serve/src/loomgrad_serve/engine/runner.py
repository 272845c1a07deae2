"""Runs the model on pieces of prompts and on batches of single tokens, from a few recordings."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from loomgrad import Tensor, TinyJit, Variable
from loomgrad_models.language import Decoder
from loomgrad_models.layers import Position, positions
from loomgrad_serve.engine.jobs import Progress
from loomgrad_serve.engine.paged_cache import Addresses, PagedCache, new_stores
from loomgrad_serve.engine.pages import PAGE, pages_for

_TOKEN, _POSITION, _WRITTEN, _SLOT, _TABLE = range(5)  # the columns of a batch's description


def _batch_ranges(most: int) -> list[range]:
    """Kernels are tuned for a variable's upper bound, so 1, 2 to 8, 9 to 32... each get theirs."""
    ranges, high = [range(1, 2)], 8
    while ranges[-1].stop <= most:
        ranges.append(range(ranges[-1].stop, min(high, most) + 1))
        high *= 4
    return ranges


class _Passes:
    """All that the recordings read. Each pass leaves its last tokens' logits in `logits`."""

    def __init__(self, model: Decoder, pages: int, slots: int) -> None:
        self.model, token = model, Tensor([[0]], model.device)
        like = model.embed(token, token)
        self.stores = [new_stores(x, (pages + 1) * PAGE, slots, like) for x in model.cache_needs]
        shape = slots, model.vocabulary_size
        self.logits = Tensor.zeros(shape, device=model.device, dtype="float32").contiguous()
        self.logits.realize()

    @TinyJit
    def prefill(self, tokens: Tensor, described: Tensor, start: Position, row: Position) -> None:
        read = _token_rows(described)[:, : start + tokens.shape[1]].contiguous()
        addresses = Addresses(read[:, start:], read, described[:, _SLOT])
        with Tensor.train(False):
            hidden = self.model.hidden(tokens, start, self._caches(addresses))
            self.logits[row : row + 1] = self.model.logits(hidden[:, -1]).detach()

    @TinyJit
    def decode(self, described: Tensor, batch: Position, keys: Position) -> None:
        described = described[:batch]
        tokens, at, written = (described[:, x : x + 1] for x in (_TOKEN, _POSITION, _WRITTEN))
        # What other texts left in a page is masked, but a NaN there would still spread.
        read = (positions(0, keys, at) <= at).where(_token_rows(described)[:, :keys], 0)
        addresses = Addresses(written, read.contiguous(), described[:, _SLOT])
        with Tensor.train(False):
            hidden = self.model.hidden(tokens, 0, self._caches(addresses), at)
            self.logits[:batch] = self.model.logits(hidden[:, 0]).detach()

    def _caches(self, addresses: Addresses) -> list[PagedCache]:
        return [PagedCache(stores, addresses) for stores in self.stores]


def _token_rows(described: Tensor) -> Tensor:
    """Each position's row in the stores, from the page tables."""
    return (described[:, _TABLE:, None] * PAGE + positions(0, PAGE, described)).flatten(1)


class Runner:
    """Batch sizes, lengths and positions are variables, so a new one compiles nothing."""

    def __init__(self, model: Decoder, context: int, pages: int, slots: int, piece: int) -> None:
        self._passes, self._device = _Passes(model, pages, slots), model.device
        self.logits, self.batch_ranges = self._passes.logits, _batch_ranges(slots)
        self._piece, self._width = piece, pages_for(context)
        self._start, self._row = Variable("start", 0, context - 1), Variable("row", 0, slots - 1)
        self._length = Variable("length", 2, piece)
        self._keys = Variable("keys", PAGE, self._width * PAGE)

    def prefill(self, text: Progress, count: int, row: int) -> None:
        """Caches the next `count` tokens, two or more. The last one's logits go to `row`."""
        tokens = np.zeros((1, self._piece), np.int32)
        tokens[0, :count] = text.tokens[text.cached : text.cached + count]
        self._passes.prefill(
            Tensor(tokens, self._device)[:, : self._length.bind(count)],
            self._described([text], 1),
            self._start.bind(text.cached),
            self._row.bind(row),
        )

    def decode(self, texts: Sequence[Progress]) -> None:
        """Caches the next token of each text. Their logits go to the first rows."""
        sizes = next(each for each in self.batch_ranges if len(texts) in each)
        low, high = sizes[0], sizes[-1]
        batch = low if low == high else Variable("batch", low, high).bind(len(texts))
        # In whole pages, since a device's graph must be told of each new value.
        keys = pages_for(max(text.cached for text in texts) + 1) * PAGE
        self._passes.decode(self._described(texts, high), batch, self._keys.bind(keys))

    def _described(self, texts: Sequence[Progress], rows: int) -> Tensor:
        described = np.zeros((rows, _TABLE + self._width), np.int32)
        for row, text in enumerate(texts):
            at, pages = text.cached, text.pages
            written = pages[at // PAGE] * PAGE + at % PAGE
            described[row, : _TABLE + len(pages)] = text.tokens[at], at, written, text.slot, *pages
        return Tensor(described, self._device)

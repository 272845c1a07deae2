"""The sizes that a function or a graph has come with, which say what to make symbolic."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import compress

from loomgrad.uop.args import Size
from loomgrad.uop.shape_env import ALIGNMENT, ShapeEnv

Sizes = tuple[int, ...]

_MOST_SAMPLES = 8
_FEW_SHAPES, _MANY_RUNS = 6, 24


class SizeHistory:
    """The sizes at the positions in `offsets` are the starts of slices, and the others lengths."""

    def __init__(self, first: Sequence[int], offsets: Collection[int]) -> None:
        self.samples = [tuple(first)]
        """Those that something was compiled for."""
        self._is_length = [True] * len(first)
        for at in offsets:
            self._is_length[at] = False
        self._runs: Counter[Sizes] | None = Counter()

    def wants_symbols(self, sizes: Sequence[int]) -> bool:
        """Notes a run. A few shapes that each keep coming back are worth code of their own."""
        if (runs := self._runs) is None:
            return True
        runs[lengths := tuple(compress(sizes, self._is_length))] += 1
        self._runs = None if len(runs) > _FEW_SHAPES else runs
        return len(runs) > 1 and runs[lengths] < _MANY_RUNS

    def symbols(self, env: ShapeEnv, sizes: Sizes) -> list[Size]:
        """`sizes`, with a symbol for each that has changed: one for all that have changed alike."""
        if sizes not in self.samples:
            self.samples = [self.samples[0], *self.samples[1:][1 - _MOST_SAMPLES :], sizes]
        histories = list(zip(sizes, *self.samples, strict=True))
        lengths = set(compress(histories, self._is_length))
        made = {
            each: env.symbol(each[0], max(each), 2 if each in lengths else 0)
            for each in dict.fromkeys(histories)
            if len(set(each)) > 1
        }
        env.aligned.update(
            symbol
            for each, symbol in made.items()
            if min(each) >= 64 and math.gcd(*each) % ALIGNMENT == 0
        )
        return [made.get(each, each[0]) for each in histories]


def defining_positions(sizes: Sequence[Size], env: ShapeEnv) -> list[int]:
    """Where each symbol among `sizes` gets its value."""
    return [sizes.index(symbol) for symbol in env.symbols if symbol in sizes]

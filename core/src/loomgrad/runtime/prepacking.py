"""Prepacking: a matmul's constant operand is copied once into the layout that its kernel reads."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import NamedTuple

from loomgrad.dtype import Scalar
from loomgrad.runtime.buffer import AllocationRequest, Buffer

_stamp_of = attrgetter("stamp")
_copies: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()
"""By function and contents, so that the executables for several shapes of input share them."""


class Packer(NamedTuple):
    """`fill` takes the buffers of the inputs at `sources`, and then that of the copy."""

    identity: bytes
    sources: tuple[int, ...]
    request: AllocationRequest
    fill: Callable[[list[Buffer], Sequence[Scalar]], None]


class Prepacked:
    """One executable's prepacked buffers. Each is packed again when its sources change."""

    def __init__(self, packers: Sequence[Packer]) -> None:
        self.packers = packers
        self._sources = list(dict.fromkeys(at for each in packers for at in each.sources))
        self._stamps: list[int] = []
        self._copies: list[Buffer] = []

    def copies_of(self, inputs: Sequence[Buffer]) -> list[Buffer]:
        stamps = [*map(_stamp_of, map(inputs.__getitem__, self._sources))]
        if stamps == self._stamps and len(self._copies) == len(self.packers):
            return self._copies
        earlier, self._copies, self._stamps = self._copies, [], []
        for identity, slots, request, fill in self.packers:
            sources = [inputs[slot] for slot in slots]
            copy = _copies.get(key := (identity, *map(_stamp_of, sources)))
            del earlier[:1]  # if it is stale, its memory can be used again
            if copy is None:
                fill([*sources, copy := request.take()], ())
                _copies[key] = copy
            self._copies.append(copy)
        self._stamps = stamps
        return self._copies

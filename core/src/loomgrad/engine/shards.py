"""The memory of a sharded value."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad.engine.buffer import Buffer
from loomgrad.uop.args import Devices
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity


class Sharding(NamedTuple):
    """Each device has a share of `axis`, or with None all. The axes before it have `rows`."""

    devices: int
    axis: int | None
    rows: int

    @staticmethod
    def of(value: UOp) -> Sharding | None:
        if not isinstance(value.device, tuple):
            return None
        return Sharding(len(value.device), value.axis, capacity(value.shape[: value.axis or 0]))


class Shards:
    """Stands in for a `Buffer`, with one on each device."""

    __slots__ = ("device", "parts", "sharding")

    def __init__(self, parts: Sequence[Buffer], sharding: Sharding) -> None:
        self.parts, self.sharding = parts, sharding
        self.device = tuple(part.device for part in parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.parts, self.sharding)

    def to_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        devices, axis, rows = self.sharding
        if axis is None or not capacity(shape):
            return self.parts[0].to_array(shape, dtype)
        share = rows, capacity(shape) // (rows * devices)
        return np.hstack([part.to_array(share, dtype) for part in self.parts]).reshape(shape)

    def clone(self) -> Shards:
        return Shards([part.clone() for part in self.parts], self.sharding)


Storage: TypeAlias = Buffer | Shards


def store_array(device: Devices, array: npt.NDArray[Any]) -> Storage:
    """A copy of a C-contiguous array on each device."""
    if isinstance(device, str):
        return Buffer.from_array(device, array)
    parts = [Buffer.from_array(each, array) for each in device]
    return Shards(parts, Sharding(len(parts), None, 1))


def allocate_run(
    allocate: Callable[[list[Buffer]], list[Buffer]],
    given: list[Any],
    outputs: Iterable[int],
    shardings: Iterable[Sharding | None] | None,
) -> tuple[list[Buffer], list[Any]]:
    """All the buffers of a run on the `given` storage, and the storage of each result.

    A schedule has a slot for each shard. `shardings` are the results', if anything is sharded.
    """
    if shardings is None:
        buffers = allocate(given)
        return buffers, list(map(buffers.__getitem__, outputs))
    parts = (each.parts if isinstance(each, Shards) else (each,) for each in given)
    buffers = allocate(list(itertools.chain.from_iterable(parts)))
    results = map(buffers.__getitem__, outputs)
    return buffers, [
        Shards(list(itertools.islice(results, each.devices)), each) if each else next(results)
        for each in shardings
    ]

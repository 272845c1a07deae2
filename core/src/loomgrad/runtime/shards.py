"""The memory of a sharded value."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad.pickling import loader, pickled_as, reduction
from loomgrad.runtime.buffer import Buffer
from loomgrad.uop.args import Devices
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import capacity


@pickled_as("sharding")
class Sharding(NamedTuple):
    """Split on `axis`, or replicated if that is None. `rows` is the product of earlier axes."""

    devices: int
    axis: int | None
    rows: int

    @staticmethod
    def of(value: UOp) -> Sharding | None:
        if not isinstance(value.device, tuple):
            return None
        return Sharding(len(value.device), value.axis, capacity(value.shape[: value.axis or 0]))


@loader("shards")
class Shards:
    """Stands in for a `Buffer`, with one on each device."""

    __slots__ = ("device", "parts", "sharding")

    def __init__(self, parts: Sequence[Buffer], sharding: Sharding) -> None:
        self.parts, self.sharding = parts, sharding
        self.device = tuple(part.device for part in parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("shards", parts=self.parts, sharding=self.sharding)

    def to_array(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> npt.NDArray[Any]:
        devices, axis, rows = self.sharding
        if axis is None or not capacity(shape):
            return self.parts[0].to_array(shape, dtype)
        share = rows, capacity(shape) // (rows * devices)
        return np.hstack([part.to_array(share, dtype) for part in self.parts]).reshape(shape)

    def clone(self) -> Shards:
        return Shards([part.clone() for part in self.parts], self.sharding)


AnyBuffer: TypeAlias = Buffer | Shards


def store_array(device: Devices, array: npt.NDArray[Any]) -> AnyBuffer:
    """A copy of a C-contiguous array on each device."""
    if isinstance(device, str):
        return Buffer.from_array(device, array)
    parts = [Buffer.from_array(each, array) for each in device]
    return Shards(parts, Sharding(len(parts), None, 1))


def parts_of(buffers: Iterable[AnyBuffer]) -> list[Buffer]:
    """Flattens sharded buffers, since a schedule has a slot for each shard."""
    return [
        part for each in buffers for part in (each.parts if isinstance(each, Shards) else (each,))
    ]


def as_shards(parts: Iterable[Buffer], shardings: Iterable[Sharding | None]) -> list[AnyBuffer]:
    """The reverse of `parts_of`."""
    left = iter(parts)
    return [
        Shards(list(itertools.islice(left, each.devices)), each) if each else next(left)
        for each in shardings
    ]

"""Fully sharded data parallelism (FSDP, or ZeRO-3): each rank keeps a part of every weight."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from loomgrad import Tensor, nn
from loomgrad.extend import (
    DeviceMemory,
    Partition,
    call_asynchronously,
    call_plugin,
    is_recording,
    partition_,
    partition_of,
)
from loomgrad_distributed.collectives import all_gather, broadcast, meet, term_dtype
from loomgrad_distributed.steps import Collective, Kind, Stage
from loomgrad_distributed.world import job

T = TypeVar("T")

_STATISTICS = ("running_mean", "running_var")
_numbers = itertools.count()


def shard(model: T) -> T:
    """Leaves each rank with its part of rank 0's weights, and gives `model` back.

    All ranks call it, before they make an optimizer. Weights are computed one at a time, so a
    model that was just constructed is never whole. Those that are sharded already stay so.
    """
    if is_recording():
        raise RuntimeError("shard the model before TinyJit records, and not in its function")
    names: dict[Tensor, str] = {}
    for name, tensor in nn.state.get_state_dict(model).items():
        names.setdefault(tensor, name)
    weights = [each for each in nn.state.get_parameters(model) if partition_of(each) is None]
    if any(each not in names for each in weights):
        raise ValueError("cannot shard views that overlap, unless the model also holds their base")
    weights = [each for each in weights if _is_weight(names[each], each)]
    meet(f"shards {len(weights)} weights")
    for weight in weights:
        partition = Slices(next(_numbers), names[weight], weight.shape)
        part = partition.cut(broadcast(weight.detach()), weight.device).realize()
        partition_(weight, partition, part)
    return model


def _is_weight(name: str, tensor: Tensor) -> bool:
    """Counters, complex tables and the statistics of each rank's own batch stay whole."""
    is_counter = not tensor.dtype.is_float and tensor.ndim < 2
    is_kept = is_counter or tensor.dtype.is_complex or name.endswith(_STATISTICS)
    return tensor.numel() > 0 and not is_kept


def span_of(count: int, rank: int, ranks: int) -> tuple[int, int, int]:
    """Where a rank's part of `count` elements starts and ends, and its length with padding."""
    length = -(-count // ranks)
    return min(rank * length, count), min((rank + 1) * length, count), length


def padded(pieces: Sequence[Tensor], length: int, like: Tensor, device: str) -> Tensor:
    """Vectors from any device, end to end on `device`, and then zeros up to `length`."""
    moved = [each.to(device) for each in pieces if each.numel()]
    if missing := length - sum(map(len, moved)):
        moved.append(Tensor.zeros(missing, dtype=like.dtype, device=device))
    return moved[0] if len(moved) == 1 else Tensor.cat(*moved)


@dataclass(frozen=True)
class Slices(Partition):
    """The elements in row-major order, padded with zeros and cut into equal parts.

    `number` counts the job's weights, and tells those of two like models apart.
    """

    number: int
    name: str
    shape: tuple[int, ...]

    def cut(self, whole: Tensor, device: str) -> Tensor:
        start, end, length = span_of(math.prod(self.shape), job().ranks.rank, job().ranks.size)
        if whole.device != device:  # of a file, only this part is read
            return padded([whole.reshape(-1)[start:end]], length, whole, device)
        # A rank that gets only padding must still join any collectives that `whole` needs.
        room, start = length * job().ranks.size, length * job().ranks.rank
        return whole.reshape(-1).pad((0, room - whole.numel()))[start : start + length].clone()

    def gather(self, part: Tensor) -> Tensor:
        count, room = math.prod(self.shape), len(part) * job().ranks.size
        if count == room:
            return self._exchange("all_gather", part, self.shape)
        return self._exchange("all_gather", part, (room,))[:count].reshape(self.shape)

    def from_all(self, x: Tensor) -> Tensor:
        return all_gather(x.detach())

    def end_backward(self, gradients: Mapping[Tensor, Tensor]) -> None:
        """A later forward pass waits for these, or a recording would run both passes at once."""
        if parts := [gradient for leaf, gradient in gradients.items() if partition_of(leaf)]:
            Tensor.realize(*gradients.values())
            if is_recording():
                given = [each for each in parts if each.device == parts[0].device]
                call_plugin("end of backward", _do_nothing, given, (1,), given[0].dtype)

    def _scatter_gradient(self, g: Tensor, _: Tensor, part: Tensor) -> list[Tensor]:
        total = self._exchange("reduce_scatter", g.cast(term_dtype(g.dtype)), part.shape)
        return [total / job().ranks.size]

    def _exchange(self, kind: Kind, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        is_gather = kind == "all_gather"
        verb = "gathers" if is_gather else "reduce-scatters the gradient of"
        described = f"{self.name} ({x.dtype.name}{list(self.shape)}, weight {self.number})"
        step = Collective(kind, f"{verb} {described}", x.dtype)
        has_gradient = is_gather and x.dtype.is_float and x.requires_grad is not False
        gradient = self._scatter_gradient if has_gradient else None
        stages = Stage(step, is_start=True), Stage(step, is_start=False)
        return call_asynchronously(f"{kind} {self.name}", *stages, x, shape, gradient, is_gather)


def _do_nothing(*_: DeviceMemory) -> None:
    pass

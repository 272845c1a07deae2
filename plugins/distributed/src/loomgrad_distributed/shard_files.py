"""The tensors of a sharded checkpoint: a safetensors file for each rank, in one folder."""

from __future__ import annotations

import functools
import math
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from loomgrad import Tensor, nn
from loomgrad.extend import FileFormatError, part_of, partition_of
from loomgrad_distributed.sharding import padded, span_of
from loomgrad_distributed.world import job

SAVE_NAME = re.compile("[0-9a-f]{32}")


def folder_of(path: Path) -> Path:
    """It has a folder for each save: the last complete one, and any that was begun since."""
    path = path.resolve()
    return path.with_name(f"{path.name}.shards")


def file_of(path: Path, save: str, rank: int) -> Path:
    return folder_of(path) / save / f"rank-{rank}.safetensors"


def remove_saves(path: Path, but: str | None) -> None:
    for each in folder_of(path).glob("*"):
        if each.name != but and SAVE_NAME.fullmatch(each.name):
            shutil.rmtree(each, ignore_errors=True)  # the next save tries again


def held_by(state: object) -> dict[str, Tensor]:
    """What this rank stores, each under its first name. Tied views are left out."""
    stored, names = set(nn.state.get_parameters(state)), dict[Tensor, str]()
    for name, tensor in nn.state.get_state_dict(state).items():
        if (part := part_of(tensor)) in stored:
            names.setdefault(part, name)
    if len(names) < len(stored):
        raise ValueError("a sharded checkpoint cannot hold views that overlap without their base")
    return {name: tensor for tensor, name in names.items()}


def whole_shape(tensor: Tensor) -> tuple[int, ...]:
    return tensor.shape if (partition := partition_of(tensor)) is None else partition.shape


class Reader:
    """`files` has one for each rank that saved. Those in `shapes` are parts of such tensors."""

    def __init__(self, files: Sequence[Path], shapes: Mapping[str, Sequence[int]]) -> None:
        self._files, self._shapes = files, shapes
        self._open = functools.cache(lambda rank: nn.state.safe_load(files[rank]))
        self._own = job().ranks.rank if len(files) == job().ranks.size else 0

    def load(self, state: object, source: Path) -> None:
        """Nothing changes on any rank until all have found all that they need."""
        ranks = job().ranks
        stored = ranks.on_each("opens a checkpoint", lambda: self._open(self._own))
        with nn.state.adapt_state_dict(state, stored) as entries:
            plan = ranks.on_each("checks a checkpoint", lambda: self._plan(state, entries, source))

        def read() -> None:
            for target, value in plan:
                nn.state.load_state_dict([target], {"0": value()}, verbose=False)

        ranks.on_each("reads a checkpoint", read)

    def _plan(
        self, state: object, entries: dict[str, Tensor], source: Path
    ) -> list[tuple[Tensor, Callable[[], Tensor]]]:
        """An optimizer may have renamed its `entries`, or made new ones."""
        names = {tensor: name for name, tensor in self._open(self._own).items()}
        targets, known = held_by(state), nn.state.get_state_dict(state)
        for name in entries.keys() - known.keys():
            raise FileFormatError(f"{name} is in {source}, but absent in this program")
        plan: list[tuple[Tensor, Callable[[], Tensor]]] = []
        for name, target in targets.items():
            if (entry := entries.get(name)) is None:
                raise FileFormatError(f"{name} is absent in {source}, but in this program")
            shape = self._shapes.get(names.get(entry, ""), whole_shape(entry))
            theirs = f"{entry.dtype.name}{list(shape)}"
            if theirs != (ours := f"{target.dtype.name}{list(whole_shape(target))}"):
                raise FileFormatError(f"{name} is {theirs} in {source}, but {ours} in this program")
            pieces = self._pieces(names[entry], target) if entry in names else [entry.reshape(-1)]
            plan.append((target, functools.partial(_joined, pieces, target)))
        return plan

    def _pieces(self, name: str, target: Tensor) -> list[Tensor]:
        """The elements that `target` holds, still on disk."""
        count = math.prod(whole_shape(target))
        rank, ranks = (job().ranks.rank, job().ranks.size) if partition_of(target) else (0, 1)
        start, end, _ = span_of(count, rank, ranks)
        if name not in self._shapes:
            return [self._open(self._own)[name].reshape(count)[start:end]]
        pieces = []
        for saver, file in enumerate(self._files):
            first, last, length = span_of(count, saver, len(self._files))
            if max(start, first) < min(end, last):
                part = self._open(saver).get(name)
                if part is None or (part.shape, part.dtype) != ((length,), target.dtype):
                    raise FileFormatError(f"{file} does not have its part of {name}")
                pieces.append(part[max(start, first) - first : min(end, last) - first])
        return pieces


def _joined(pieces: list[Tensor], target: Tensor) -> Tensor:
    if not target.numel():
        return target.detach()
    device = target.device if isinstance(target.device, str) else target.device[0]
    return padded(pieces, target.numel(), target, device).reshape(target.shape)

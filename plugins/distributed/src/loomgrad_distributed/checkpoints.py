"""A job's state in a safetensors file, which is replaced whole or not at all.

In format 1 that file has the tensors. In format 2, for sharded ones, it names a folder of them.
"""

from __future__ import annotations

import json
import os
import uuid
from pathlib import Path
from typing import Any

from loomgrad import Tensor, nn
from loomgrad.extend import FileFormatError, partition_of, random_state, set_random_state
from loomgrad_distributed import shard_files
from loomgrad_distributed.records import KEY, SHARDED, WHOLE, record_of
from loomgrad_distributed.training import broadcast_state
from loomgrad_distributed.world import job

_READ_ON_THE_HOST = "version", "slots", "steps"  # by optimizers and schedulers, as they load


def save_checkpoint(path: str | os.PathLike[str], state: object, **notes: Any) -> None:
    """Saves the tensors in `state`, each rank's random state, and `notes`, which are kept as JSON.

    All ranks call it. If any tensor is sharded, each rank writes its own into `path.shards`.
    Otherwise the file has rank 0's values, and no other rank needs to reach it.
    """
    ranks, path = job().ranks, Path(path)
    random = ranks.gather("starts a checkpoint", random_state())
    record = {"version": WHOLE, "random": random, "notes": notes}
    tensors = _named(state)
    if _is_sharded(state):
        record, tensors = record | _save_shards(path, state), {}

    def write() -> None:
        nn.state.safe_save(tensors, path, {KEY: json.dumps(record)})
        shard_files.remove_saves(path, but=record.get("save"))  # type: ignore[arg-type]

    ranks.on_first("writes a checkpoint", write)


def _save_shards(path: Path, state: object) -> dict[str, Any]:
    """Writes files that nothing refers to yet, and gives the record that would."""
    ranks, tensors = job().ranks, shard_files.held_by(state)

    def make_folder() -> str:
        if not path.resolve().parent.is_dir():
            raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
        (shard_files.folder_of(path) / (name := uuid.uuid4().hex)).mkdir(parents=True)
        return name

    file = shard_files.file_of(path, ranks.on_first("makes a folder", make_folder), ranks.rank)
    ranks.on_each("writes its shards", lambda: nn.state.safe_save(tensors, file))
    shapes = {name: each.shape for name in tensors if (each := partition_of(tensors[name]))}
    return {"version": SHARDED, "save": file.parent.name, "ranks": ranks.size, "shapes": shapes}


def load_checkpoint(
    path: str | os.PathLike[str], state: object, missing_ok: bool = False
) -> dict[str, Any]:
    """Restores what `save_checkpoint` saved on any number of ranks, and gives its notes.

    All ranks call it. With `missing_ok`, an absent file changes nothing and has no notes.
    """
    ranks, path = job().ranks, Path(path)
    record = ranks.on_first(
        "reads a checkpoint",
        lambda: None if missing_ok and not path.exists() else record_of(path),
    )
    if record is None:
        return {}
    if record["version"] == SHARDED:
        files = [shard_files.file_of(path, record["save"], at) for at in range(record["ranks"])]
        shard_files.Reader(files, record["shapes"]).load(state, path)
    elif _is_sharded(state):
        shard_files.Reader([path], {}).load(state, path)
    else:
        _load_by_broadcast(path, state)
    if ranks.rank < len(record["random"]):  # a job that has grown has ranks with none
        set_random_state(record["random"][ranks.rank])
    return dict(record["notes"])


def _is_sharded(state: object) -> bool:
    return any(map(partition_of, nn.state.get_parameters(state)))


def _load_by_broadcast(path: Path, state: object) -> None:
    ranks = job().ranks
    stored = ranks.on_first("reads a checkpoint", lambda: _read(path, state))
    if ranks.rank:  # an optimizer's state may have grown, as it now has on rank 0
        outline = {
            name: Tensor.zeros(shape) if values is None else Tensor(values)
            for name, (shape, values) in stored.items()
        }
        with nn.state.adapt_state_dict(state, outline):
            pass
    broadcast_state(state)


def _named(state: object) -> dict[str, Tensor]:
    """Each tensor once, though a model and its optimizer both hold it."""
    names: dict[Tensor, str] = {}
    for name, tensor in nn.state.get_state_dict(state).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _read(path: Path, state: object) -> dict[str, Any]:
    """Loads the file, and gives what the other ranks need to make room for it."""
    stored = nn.state.safe_load(path)
    outline = {
        name: (each.shape, each.tolist() if name.endswith(_READ_ON_THE_HOST) else None)
        for name, each in stored.items()
    }
    with nn.state.adapt_state_dict(state, stored) as entries:
        targets = _named(state)
        for name in targets | entries:
            theirs, ours = _described(entries.get(name)), _described(targets.get(name))
            if theirs != ours:
                raise FileFormatError(f"{name} is {theirs} in {path}, but {ours} in this program")
    nn.state.load_state_dict(targets, entries)
    return outline


def _described(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype.name}{list(tensor.shape)}"

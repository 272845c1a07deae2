"""A job's state in one safetensors file, which rank 0 alone needs to reach."""

from __future__ import annotations

import json
import os
from typing import Any

from loomgrad import Tensor, nn
from loomgrad.extend import FileFormatError, random_state, set_random_state
from loomgrad_distributed.training import broadcast_state
from loomgrad_distributed.world import job

_KEY, _VERSION = "loomgrad.checkpoint", 1


def save_checkpoint(path: str | os.PathLike[str], state: object, **notes: Any) -> None:
    """Saves rank 0's values of the tensors in `state`, each rank's random state, and `notes`.

    All ranks call it. The file is replaced whole or not at all. Notes are kept as JSON.
    """
    ranks = job().ranks
    random = ranks.gather("starts a checkpoint", random_state())

    def write() -> None:
        record = json.dumps({"version": _VERSION, "random": random, "notes": notes})
        nn.state.safe_save(_named(state), path, {_KEY: record})

    ranks.on_first("writes a checkpoint", write)


def load_checkpoint(
    path: str | os.PathLike[str], state: object, missing_ok: bool = False
) -> dict[str, Any]:
    """Restores what `save_checkpoint` saved, on all ranks, and gives its notes.

    With `missing_ok`, an absent file changes nothing and has no notes.
    """
    ranks = job().ranks
    record = ranks.on_first(
        "reads a checkpoint",
        lambda: None if missing_ok and not os.path.exists(path) else _read(path, state),
    )
    if record is None:
        return {}
    if ranks.rank:  # an optimizer's state may have grown, as it now has on rank 0
        outline = {
            name: Tensor.zeros(shape) if values is None else Tensor(values)
            for name, (shape, values) in record["outline"].items()
        }
        with nn.state.adapt_state_dict(state, outline):
            pass
    broadcast_state(state)
    if ranks.rank < len(record["random"]):  # a job that has grown has ranks with none
        set_random_state(record["random"][ranks.rank])
    return dict(record["notes"])


def _named(state: object) -> dict[str, Tensor]:
    """Each tensor once, though a model and its optimizer both hold it."""
    names: dict[Tensor, str] = {}
    for name, tensor in nn.state.get_state_dict(state).items():
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _read(path: str | os.PathLike[str], state: object) -> dict[str, Any]:
    file, _, header = nn.state.safe_load_metadata(path)
    try:
        record: dict[str, Any] = json.loads(header["__metadata__"][_KEY])
        version = record["version"]
    except (KeyError, TypeError, ValueError):
        raise FileFormatError(f"{path} was not written by save_checkpoint") from None
    if version != _VERSION:
        raise FileFormatError(f"{path} has format {version}, and this loomgrad reads {_VERSION}")
    stored = nn.state.safe_load(file)
    record["outline"] = {
        name: (each.shape, each.tolist() if name.endswith(("version", "slots")) else None)
        for name, each in stored.items()
    }
    with nn.state.adapt_state_dict(state, stored) as entries:
        targets = _named(state)
        for name in targets | entries:
            theirs, ours = _described(entries.get(name)), _described(targets.get(name))
            if theirs != ours:
                raise FileFormatError(f"{name} is {theirs} in {path}, but {ours} in this program")
    nn.state.load_state_dict(targets, entries)
    return record


def _described(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype.name}{list(tensor.shape)}"

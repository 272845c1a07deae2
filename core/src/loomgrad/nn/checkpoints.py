"""A whole run in one safetensors file: its tensors, the random state and the user's notes."""

from __future__ import annotations

import json
import os
from typing import Any

from loomgrad.errors import FileFormatError
from loomgrad.formats.safetensors import safe_load, safe_load_metadata, safe_save
from loomgrad.nn.state_dicts import adapt_state_dict, get_state_dict, load_state_dict
from loomgrad.tensor import Tensor
from loomgrad.tensor.methods.random import is_random_state, random_state, set_random_state
from loomgrad.tensor.partitions import partition_of

_KEY, FORMAT_VERSION = "loomgrad.run", 1


def save_checkpoint(path: str | os.PathLike[str], state: object, **notes: Any) -> None:
    """Saves the tensors that `state` holds, their gradients, the random state, and `notes` as JSON.

    The file is replaced whole or not at all.

    >>> path, model = getfixture("tmp_path") / "run.safetensors", {"w": Tensor([1.0])}
    >>> save_checkpoint(path, model, step=7)
    >>> _ = model["w"].assign(2.0)
    >>> load_checkpoint(path, model), model["w"].item()
    ({'step': 7}, 1.0)
    """
    record = json.dumps({"version": FORMAT_VERSION, "random": random_state(), "notes": notes})
    tensors = _named(state)
    gradients = {f"{_KEY}.grad.{k}": x.grad for k, x in tensors.items() if x.grad is not None}
    safe_save(tensors | gradients, path, {_KEY: record})


def load_checkpoint(
    path: str | os.PathLike[str], state: object, missing_ok: bool = False
) -> dict[str, Any]:
    """Restores what `save_checkpoint` saved, and gives its notes.

    A file that does not fit `state` changes nothing. With `missing_ok`, nor does an absent one.
    """
    if missing_ok and not os.path.exists(path):
        return {}
    file, _, header = safe_load_metadata(path)
    try:
        record = json.loads(header["__metadata__"][_KEY])
        if (version := record["version"]) == FORMAT_VERSION:
            random, notes = record["random"], dict(record["notes"])
    except (KeyError, TypeError, ValueError):
        raise FileFormatError(f"{path} was not written by save_checkpoint") from None
    if version != FORMAT_VERSION:
        raise FileFormatError(
            f"{path} has format {version}, and this loomgrad reads {FORMAT_VERSION}"
        )
    if not is_random_state(random):
        raise FileFormatError(f"{path} is damaged: its record has no valid 'random'")
    stored = safe_load(file)
    gradients = {name: stored.pop(name) for name in list(stored) if name.startswith(_KEY)}
    with adapt_state_dict(state, stored) as entries:
        targets = _named(state)
        for name in targets | entries:
            theirs, ours = _described(entries.get(name)), _described(targets.get(name))
            if theirs != ours:
                raise FileFormatError(f"{name} is {theirs} in {path}, but {ours} in this program")
    load_state_dict(targets, entries)
    for name, tensor in targets.items():
        gradient = gradients.get(f"{_KEY}.grad.{name}")
        tensor.grad = None if gradient is None else gradient.shard_like(tensor).realize()
    set_random_state(random)
    return notes


def _named(state: object) -> dict[str, Tensor]:
    """Each tensor once, though a model and its optimizer both hold it."""
    names: dict[Tensor, str] = {}
    for name, tensor in get_state_dict(state).items():
        if partition_of(tensor) is not None:
            raise ValueError(f"{name} is sharded: use the checkpoints of loomgrad_distributed")
        names.setdefault(tensor, name)
    return {name: tensor for tensor, name in names.items()}


def _described(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else f"{tensor.dtype.name}{list(tensor.shape)}"

"""The record in a checkpoint's metadata, which is checked whole before anything is loaded."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from loomgrad import nn
from loomgrad.extend import FileFormatError, is_random_state
from loomgrad_distributed.shard_files import SAVE_NAME

KEY, WHOLE, SHARDED = "loomgrad.checkpoint", 1, 2


def record_of(path: Path) -> dict[str, Any]:
    header = nn.state.safe_load_metadata(path)[2]
    try:
        record: dict[str, Any] = json.loads(header["__metadata__"][KEY])
        version = record["version"]
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FileFormatError(f"{path} was not written by save_checkpoint") from None
    if version not in (WHOLE, SHARDED):
        raise FileFormatError(f"{path} has format {version}, and this loomgrad reads 1 and 2")
    for name, is_valid in _checks(record):
        if not is_valid:
            raise FileFormatError(f"{path} is damaged: its record has no valid {name!r}")
    return record


def _checks(record: dict[str, Any]) -> Iterator[tuple[str, bool]]:
    """Each may rely on those before it."""
    random, save, ranks, shapes = map(record.get, ("random", "save", "ranks", "shapes"))
    yield "notes", isinstance(record.get("notes"), dict)
    yield "random", isinstance(random, list) and all(map(is_random_state, random))
    if record["version"] == SHARDED:
        yield "save", isinstance(save, str) and SAVE_NAME.fullmatch(save) is not None
        yield "ranks", type(ranks) is int and 0 < ranks == len(record["random"])
        yield "shapes", isinstance(shapes, dict) and all(map(_are_counts, shapes.values()))


def _are_counts(values: object) -> bool:
    return isinstance(values, list) and all(type(x) is int and 0 <= x < 1 << 63 for x in values)

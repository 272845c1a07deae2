"""What the hub has lately said of a model's files, so that a second start need not ask again.

Importing its client and asking about a dozen files takes longer than loading a small model.
"""

from __future__ import annotations

import hashlib
import json
import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from loomgrad.extend import CACHELEVEL, cache_folder

FORMAT_VERSION = 1
_SECONDS_KEPT = 24 * 60 * 60
_PLACES = ("HF_ENDPOINT", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME")


class _Record(msgspec.Struct):
    asked: float
    files: dict[str, str | None]
    """Where each is in the hub's own cache, or None if the model has no such file."""


class HubAnswers:
    """They expire together, so that they are all of one revision."""

    def __init__(self, model: str) -> None:
        key = hashlib.sha256(json.dumps([model, *map(os.environ.get, _PLACES)]).encode())
        self._path = cache_folder() / f"hub-v{FORMAT_VERSION}" / key.hexdigest()
        self._asked, self.files = time.time(), dict[str, str | None]()
        with suppress(OSError, ValueError):
            record = msgspec.json.decode(self._path.read_bytes(), type=_Record)
            is_fresh = CACHELEVEL.value and 0 <= self._asked - record.asked < _SECONDS_KEPT
            paths = list(filter(None, record.files.values()))
            if (
                is_fresh
                and len({*map(_revision_of, paths)}) == 1
                and all(map(os.path.isfile, paths))
            ):
                self._asked, self.files = record.asked, record.files

    def note(self, name: str, path: Path | None) -> None:
        """A record that is cut off, or that two processes wrote at once, is not valid JSON."""
        self.files[name] = str(path) if path else None
        if CACHELEVEL.value and any(self.files.values()):
            with suppress(OSError, ValueError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._path.write_bytes(msgspec.json.encode(_Record(self._asked, self.files)))


def _revision_of(path: str) -> str:
    return Path(path).as_posix().rpartition("/snapshots/")[2].partition("/")[0]

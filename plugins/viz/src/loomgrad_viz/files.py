"""Where traces are kept."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import BinaryIO

from loomgrad.extend import LoomError, cache_folder

_KEPT = 20


def _recorded() -> list[Path]:
    """Oldest first, since their names start with the time."""
    return sorted((cache_folder() / "traces").glob("*.trace"))


def newest_trace() -> Path:
    if not (traces := _recorded()):
        raise LoomError("no trace has been recorded: run a program with VIZ=1, or name a file")
    return traces[-1]


def create_trace(name: str) -> BinaryIO:
    """Opens the file `name`, or else a new one in the cache folder, where old ones make room."""
    path = Path(name.replace("{pid}", str(os.getpid()))).expanduser()
    try:
        if not name:
            path = cache_folder() / "traces" / f"{time.time_ns()}-{os.getpid()}.trace"
            path.parent.mkdir(parents=True, exist_ok=True)
            for old in _recorded()[: 1 - _KEPT]:
                old.unlink(missing_ok=True)
        elif path.is_file():
            path.unlink()  # so that two processes never write into one file
        return path.open("wb")
    except OSError as error:
        raise LoomError(f"cannot record a trace in {path}: {error.strerror}") from None

"""A file in which a worker notes what a case is doing, so that this is known even after a crash."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Notes:
    """A kernel is a title on one line, and then its source."""

    inputs: dict[str, NDArray[Any]] = field(default_factory=dict)
    step: str = ""
    """What the case last said that it was trying."""
    last: str = ""
    """The kernel that was launched last."""
    unfinished: dict[str, str] = field(default_factory=dict)
    """The kernels not known to be done with, oldest first: "compiling", "loading" or "running"."""


_pickler: pickle.Pickler | None = None
_writing = threading.Lock()  # kernels are compiled in threads


@contextmanager
def keeping(path: Path) -> Iterator[None]:
    """Sends the block's notes to a new file. Outside such a block they are dropped."""
    global _pickler
    with path.open("wb", buffering=0) as file:
        _pickler = pickle.Pickler(file)  # its memo writes each kernel's text only once
        try:
            yield
        finally:
            _pickler = None


def note(**changes: object) -> None:
    """Sets fields of the `Notes`."""
    with _writing:
        if _pickler is not None:
            _pickler.dump(changes)


def note_input(values: NDArray[Any]) -> None:
    note(input=np.array(values))


def read(path: Path) -> Notes:
    notes = Notes()
    # A crash may have cut the last note short.
    with path.open("rb") as file, suppress(EOFError, pickle.UnpicklingError):
        unpickler = pickle.Unpickler(file)
        while True:
            changes = unpickler.load()
            if "input" in changes:
                notes.inputs[f"input{len(notes.inputs)}"] = changes.pop("input")
            vars(notes).update(changes)
    return notes

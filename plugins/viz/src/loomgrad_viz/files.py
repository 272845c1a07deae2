"""Where traces are kept, and how they are written."""

from __future__ import annotations

import errno
import os
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from loomgrad.extend import LoomError, cache_folder

_KEPT = 20
_NO_ROOM = errno.ENOSPC, errno.EDQUOT


def _recorded() -> list[Path]:
    """Oldest first, since their names start with the time."""
    return sorted((cache_folder() / "traces").glob("*.trace"))


def newest_trace() -> Path:
    if not (traces := _recorded()):
        raise LoomError("no trace has been recorded: run a program with VIZ=1, or name a file")
    return traces[-1]


class TraceFile:
    """The file `name`, or else a new one in the cache folder, where old ones make room.

    A full disk ends the trace, and not the program.
    """

    def __init__(self, name: str) -> None:
        self.path = Path(name.replace("{pid}", str(os.getpid()))).expanduser()
        self._file: BinaryIO | None = None
        try:
            if not name:
                self.path = cache_folder() / "traces" / f"{time.time_ns()}-{os.getpid()}.trace"
                self.path.parent.mkdir(parents=True, exist_ok=True)
                for old in _recorded()[: 1 - _KEPT]:
                    old.unlink(missing_ok=True)
            elif self.path.is_file():
                self.path.unlink()  # so that two processes never write into one file
            self._file = self.path.open("wb")
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise LoomError(f"cannot record a trace in {self.path}: {error.strerror}") from None
            self._give_up(error)
        else:
            _say(f"recording a trace: loomgrad viz {shlex.quote(str(self.path))}")

    @property
    def is_open(self) -> bool:
        return self._file is not None

    def write(self, data: bytes) -> None:
        try:
            if self._file is not None:
                self._file.write(data)
                self._file.flush()
        except OSError as error:
            self._give_up(error)

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(OSError):  # it tries once more to write what it could not
                file.close()

    def _give_up(self, error: OSError) -> None:
        self.close()
        _say(f"the trace ends here, since {self.path} cannot be written: {error.strerror}")


def _say(text: str) -> None:
    with suppress(OSError):  # it may go to the same disk
        print(text, file=sys.stderr)

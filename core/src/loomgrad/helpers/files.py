"""Writes a file whole or not at all."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` if the block ends without an error."""
    path = path.resolve()  # a link keeps pointing at the file
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise OSError(f"cannot write {path}: it is not a regular file")
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=path.parent) as folder:
        partial = Path(folder, path.name)
        yield partial
        if partial.is_file():
            with partial.open("rb+") as written:
                os.fsync(written.fileno())
            (plain := Path(f"{partial}.mode")).touch()  # some writers ignore the umask
            shutil.copymode(path if path.exists() else plain, partial)
        os.replace(partial, path)

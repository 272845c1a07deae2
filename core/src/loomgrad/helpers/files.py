"""What the writers and the readers of files have in common."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from loomgrad.errors import FileFormatError

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_MAX_RATIO = 1100  # deflate reaches 1,032, unless members overlap
_ANY_ARCHIVE_BYTES = 1 << 26


def check_unpacked_size(unpacked: int, packed: int) -> None:
    if unpacked > max(_MAX_RATIO * packed, _ANY_ARCHIVE_BYTES):
        raise ValueError(
            f"its {packed:,} bytes claim to hold {unpacked:,}, over {_MAX_RATIO:,} times as many"
        )


def refuse_lfs_pointer(path: Path) -> None:
    """Raises `FileFormatError` for the note that a clone without Git LFS has in a file's place."""
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise FileFormatError(
                f"{path} is a Git LFS pointer, not the file itself: run `git lfs pull` there"
            )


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
        try:
            os.replace(partial, path)
        except PermissionError as error:
            error.add_note("Windows cannot replace a file while tensors loaded from it are alive")
            raise

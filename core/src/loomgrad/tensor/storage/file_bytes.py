"""The bytes behind disk tensors. Files are never mapped: one that shrank would raise SIGBUS."""

from __future__ import annotations

import os
import sys
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from loomgrad.errors import FileFormatError
from loomgrad.runtime.device import engine_lock

ByteArray: TypeAlias = npt.NDArray[np.uint8]

_SMALL_BYTES = 1 << 16
_MOST_AT_ONCE = 1 << 30  # macOS refuses a transfer of 2 GiB
_CLOCK_TICK_NS, _COARSE_TICK_NS = 16 * 10**6, 2 * 10**9  # at most; FAT counts in two seconds

_open_files: weakref.WeakSet[FileBytes] = weakref.WeakSet()


class Bytes(ABC):
    """`size` bytes that can be read at any offset. `path` is the file that they came from."""

    path: Path | None
    size: int

    @abstractmethod
    def read_into(self, target: ByteArray, offset: int) -> None: ...

    def read(self, offset: int, nbytes: int) -> ByteArray:
        self.read_into(data := np.empty(nbytes, np.uint8), offset)
        return data


class MemoryBytes(Bytes):
    def __init__(self, data: ByteArray, path: Path | None) -> None:
        self._data, self.path, self.size = data, path, data.size

    def read_into(self, target: ByteArray, offset: int) -> None:
        target[:] = self._data[offset : offset + target.size]


class _Stamp(NamedTuple):
    """What shows that a file has changed. A program can put `modified` back, but not `changed`."""

    size: int
    modified: int
    changed: int
    attributes: tuple[int, ...]


class FileBytes(Bytes):
    """A file as it was when it was opened: once others have changed it, a read is an error."""

    path: Path

    def __init__(self, path: Path, writable: bool) -> None:
        self.path, self.resolved, self.writable = path, path.resolve(), writable
        self._file = path.open("r+b" if writable else "rb", buffering=0)
        self._close = weakref.finalize(self, self._file.close)
        self._close.atexit = False  # other exit handlers may still read tensors
        self._identity = os.fstat(self._file.fileno())
        self._stamp, self._is_at_path = self._current_stamp(), True
        self.size = self._stamp.size
        self._whole: ByteArray | None = None
        if writable or self.size > _SMALL_BYTES:
            _await_next_tick(self._stamp.modified)
            _await_next_tick(self._stamp.changed)
        else:
            self._whole = self.read(0, self.size)
            self._close()
        with engine_lock:
            _open_files.add(self)

    def read_into(self, target: ByteArray, offset: int) -> None:
        if self._whole is not None:
            target[:] = self._whole[offset : offset + target.size]
            return
        done = 0
        while done < target.size and (count := self._read_some(target[done:], offset + done)):
            done += count
        # A write sets the times before the bytes, so checking afterwards covers the read itself.
        if done < target.size or not self._is_unchanged():
            raise self._change()

    def write(self, data: ByteArray, offset: int) -> None:
        """For use within `writing`."""
        while data.size:
            count = self._write_some(data[:_MOST_AT_ONCE], offset)
            data, offset = data[count:], offset + count

    def read_for_writing(self, offset: int, nbytes: int) -> ByteArray:
        """What the file holds now, whoever wrote it: the bytes that a strided write puts back."""
        data, done = np.empty(nbytes, np.uint8), 0
        while done < nbytes:
            if not (count := self._read_some(data[done:], offset + done)):
                raise self._change()
            done += count
        return data

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Lets one writer in at a time, so that processes can fill different parts of one file."""
        with engine_lock, _locked(self._file.fileno()), own_change(self._identity):
            if self._current_stamp().size < self.size:
                raise self._change()
            yield
            # No tick of the file system's clock gives this time, so the next change will show.
            with suppress(OSError, TypeError):
                os.utime(self._file.fileno(), ns=(time.time_ns(),) * 2)

    def _read_some(self, target: ByteArray, offset: int) -> int:
        if sys.platform != "win32":  # a position would be shared with threads and forked children
            return os.preadv(self._file.fileno(), [target[:_MOST_AT_ONCE].data], offset)
        with engine_lock:
            self._file.seek(offset)
            return self._file.readinto(target[:_MOST_AT_ONCE].data)

    def _write_some(self, data: ByteArray, offset: int) -> int:
        if sys.platform != "win32":
            return os.pwrite(self._file.fileno(), data.data, offset)
        self._file.seek(offset)
        return self._file.write(data.data)

    def _current_stamp(self) -> _Stamp:
        now = os.fstat(self._file.fileno())
        attributes = now.st_nlink, now.st_mode, now.st_uid, now.st_gid
        return _Stamp(now.st_size, now.st_mtime_ns, now.st_ctime_ns, attributes)

    def _is_unchanged(self) -> bool:
        if self._current_stamp() == self._stamp:
            return True
        with engine_lock:  # which waits for a write of this process
            now, old, is_at_path = self._current_stamp(), self._stamp, False
            with suppress(OSError):
                is_at_path = os.path.samestat(self.resolved.stat(), self._identity)
            # Renaming, replacing, linking and chmod move `changed` and leave the bytes alone.
            explained = now.attributes != old.attributes or is_at_path != self._is_at_path
            if explained and (now.size, now.modified) == (old.size, old.modified):
                self._stamp, self._is_at_path = now, is_at_path
            return now == self._stamp

    def _change(self) -> FileFormatError:
        size = self._current_stamp().size
        how = f"shrunk from {self.size:,} to {size:,} bytes" if size < self.size else "changed"
        return FileFormatError(f"{self.path} has {how} since it was opened: open it again")


def is_open(path: Path) -> bool:
    """Whether a live tensor was opened from `path`."""
    with engine_lock:
        return path.resolve() in [file.resolved for file in _open_files]


@contextmanager
def own_change(identity: os.stat_result) -> Iterator[None]:
    """The writable tensors on a file share its bytes, so they accept what the block does to it."""
    with engine_lock:
        same = (file for file in _open_files if os.path.samestat(file._identity, identity))
        current = [file for file in same if file.writable and file._is_unchanged()]
        try:
            yield
        finally:
            for file in current:
                file._stamp = file._current_stamp()


@contextmanager
def _locked(descriptor: int) -> Iterator[None]:
    if sys.platform == "win32":
        yield
        return
    import fcntl

    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.lockf(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        with suppress(OSError):
            fcntl.lockf(descriptor, fcntl.LOCK_UN)


def _await_next_tick(stamped: int) -> None:
    """Waits out a tick of the file system's clock, so that the next change alters the times."""
    tick = _CLOCK_TICK_NS if stamped % 10**9 else _COARSE_TICK_NS
    if 0 <= (age := time.time_ns() - stamped) < tick:
        time.sleep((tick - age) / 1e9)

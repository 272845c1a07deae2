"""Compiled binaries on disk. If the cache cannot be read or written, kernels are compiled."""

from __future__ import annotations

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from loomgrad.settings import CACHE_DIR, CACHELEVEL

FORMAT_VERSION = 1  # an entry is the SHA-256 of its name and its binary, then the binary
_DIGEST_BYTES = 32
_BLOCK_BYTES = 4096  # what the smallest file takes
# Entries are spread over 256 folders, so that each write can afford to trim its own.
_MOST_BYTES_IN_A_FOLDER = (1 << 30) // 256


def cache_folder() -> Path:
    """The folder for files that loomgrad can rebuild or download again."""
    import platformdirs

    return Path(os.path.expanduser(CACHE_DIR.value or platformdirs.user_cache_dir("loomgrad")))


def kernel_folder() -> Path:
    return cache_folder() / f"kernels-v{FORMAT_VERSION}"


def _path(toolchain: str, text: str) -> Path:
    name = hashlib.sha256(f"{toolchain}\0{text}".encode()).hexdigest()
    return kernel_folder() / name[:2] / name


def _digest(path: Path, binary: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + binary).digest()


def get(toolchain: str, text: str) -> bytes | None:
    if not CACHELEVEL.value:
        return None
    path, entry = _path(toolchain, text), b""
    with suppress(OSError):
        entry = path.read_bytes()
        os.utime(path)  # entries are dropped in the order of their last use
    digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return binary if digest == _digest(path, binary) else None


def put(toolchain: str, text: str, binary: bytes) -> None:
    """Needs no lock: writers of one entry may interleave, since a reader checks its digest."""
    if not CACHELEVEL.value:
        return
    path = _path(toolchain, text)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent, _MOST_BYTES_IN_A_FOLDER - len(binary))
        path.write_bytes(_digest(path, binary) + binary)


def _trim(folder: Path, room: int) -> None:
    """Keeps the entries that were used last, as far as they fit in `room` bytes."""
    for entry in sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime_ns):
        room -= max(entry.stat().st_size, _BLOCK_BYTES)
        if room < 0:
            os.unlink(entry)

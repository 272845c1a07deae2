"""Compiled binaries on disk. The cache is an aid: if it cannot be read or written, we compile."""

from __future__ import annotations

import functools
import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path

from loomgrad.settings import CACHE_DIR, CACHELEVEL

FORMAT_VERSION = 1  # an entry is the SHA-256 of the binary, then the binary
_DIGEST_BYTES = 32
_MOST_BYTES = 1 << 30


def cache_folder() -> Path:
    """Where loomgrad keeps what it can make or fetch again."""
    import platformdirs

    return Path(CACHE_DIR.value or platformdirs.user_cache_dir("loomgrad")).expanduser()


def _path(toolchain: str, text: str) -> Path:
    name = hashlib.sha256(f"{toolchain}\0{text}".encode()).hexdigest()
    return cache_folder() / f"kernels-v{FORMAT_VERSION}" / name


def get(toolchain: str, text: str) -> bytes | None:
    if CACHELEVEL.value:
        with suppress(OSError):
            entry = _path(toolchain, text).read_bytes()
            digest, binary = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
            if hashlib.sha256(binary).digest() == digest:
                return binary
    return None


def put(toolchain: str, text: str, binary: bytes) -> None:
    if not CACHELEVEL.value:
        return
    path = _path(toolchain, text)
    with suppress(OSError):
        _prepare(path.parent)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(hashlib.sha256(binary).digest() + binary)
        os.replace(partial.name, path)


@functools.cache
def _prepare(folder: Path) -> None:
    """Makes the folder and, once in a process, drops the oldest entries that are over the cap."""
    folder.mkdir(parents=True, exist_ok=True)
    entries = sorted(
        (entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in os.scandir(folder)
    )
    excess = sum(size for _, size, _ in entries) - _MOST_BYTES
    for _, size, path in entries:
        if excess <= 0:
            break
        os.unlink(path)
        excess -= size

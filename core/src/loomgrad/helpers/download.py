"""Downloads, kept in the cache folder."""

from __future__ import annotations

import hashlib
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from loomgrad.errors import DownloadError, FileFormatError
from loomgrad.helpers.files import refuse_lfs_pointer, replacing
from loomgrad.helpers.terminal import tqdm
from loomgrad.runtime.disk_cache import cache_folder

_TIMEOUT_SECONDS = 30


def fetch(
    url: str | os.PathLike[str],
    name: str | os.PathLike[str] | None = None,
    subdir: str | None = None,
    gunzip: bool = False,
    allow_caching: bool = True,
    headers: Mapping[str, str] | None = None,
    sha256: str | None = None,
    extract: bool = False,
) -> Path:
    """The path of a copy of `url`, which is downloaded once. A local path stands for itself.

    `name` is the copy's name in the cache, or its path if it has a folder. `sha256` is checked
    against the copy, after `gunzip`. With `extract`, the result is the unpacked archive's folder.
    """
    url = os.fspath(url)
    if "://" not in url:
        if not (gunzip or extract or sha256):
            return Path(url)
        url, allow_caching = Path(url).resolve().as_uri(), False
    path = _destination(url, name, subdir, gunzip)
    fresh = not (allow_caching and path.is_file() and _has_digest(path, sha256))
    if fresh:
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as partial:
            _download(url, partial, headers or {})
            if gunzip:
                _gunzip(url, partial)
            if not _has_digest(partial, sha256):
                raise DownloadError(f"{url} does not have the SHA-256 digest {sha256}")
    return _unpacked(url, path, fresh) if extract else path


def _destination(
    url: str, name: str | os.PathLike[str] | None, subdir: str | None, gunzip: bool
) -> Path:
    if isinstance(name, os.PathLike) or (name and os.path.dirname(name)):
        return Path(name)
    name = name or hashlib.sha256(url.encode()).hexdigest()[:32]
    return cache_folder() / "downloads" / (subdir or "") / (f"{name}.gunzip" if gunzip else name)


def _has_digest(path: Path, sha256: str | None) -> bool:
    if sha256 is None:
        return True
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == sha256.lower()


def _download(url: str, path: Path, headers: Mapping[str, str]) -> None:
    import http.client
    import urllib.request

    request = urllib.request.Request(url, headers={"User-Agent": "loomgrad"})
    for key, value in headers.items():  # they may hold a token, which another host must not get
        request.add_unredirected_header(key, value)
    try:
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            size = int(response.headers.get("Content-Length", 0)) or None
            bar: Any = tqdm(None, url, None, "B", unit_scale=True, total=size, delay=1)
            with bar, path.open("wb") as file:
                while chunk := response.read(1 << 20):
                    bar.update(file.write(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise DownloadError(f"cannot fetch {url}: {error}") from None
    if size is not None and (received := path.stat().st_size) != size:
        raise DownloadError(f"cannot fetch {url}: it ended after {received:,} of {size:,} bytes")


def _gunzip(url: str, path: Path) -> None:
    import gzip
    import zlib

    packed = path.rename(f"{path}.gz")
    try:
        if not packed.stat().st_size:  # which the library takes for empty contents
            raise EOFError("it is empty")
        with gzip.open(packed) as source, path.open("wb") as target:
            shutil.copyfileobj(source, target)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileFormatError(f"{url} is not a whole gzip file: {error}") from None


def _unpacked(url: str, archive: Path, fresh: bool) -> Path:
    from loomgrad.helpers.archives import extract

    folder = Path(f"{archive}.extracted")
    if fresh and folder.is_dir():
        shutil.rmtree(folder)
    if not folder.is_dir():
        try:
            with replacing(folder) as partial:
                partial.mkdir()
                extract(archive, partial)
        except Exception as error:  # each decompressor has types of its own
            refuse_lfs_pointer(archive)
            raise FileFormatError(f"cannot unpack {url}: {error}") from error
    return folder

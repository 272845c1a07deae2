"""Fingerprints of the files of a package, by which stored results name the code that made them."""

from __future__ import annotations

import functools
import hashlib
import os
import re
import sys
from collections.abc import Iterable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

from loomgrad.imports import STARTED_NS
from loomgrad.runtime.plain_data import NotPlainError

CORE = "loomgrad"

_IMPORT = re.compile(rb"\n *(?:from|import) (\w+)")
_CAPITALS = re.compile(rb"""["']([A-Z][A-Z0-9_]+)["']""")
_INSTALLED = re.compile(r"[\\/](site|dist)-packages[\\/]")


class _Package(NamedTuple):
    digest: str
    files: tuple[str, ...]
    imports: frozenset[str]
    words: frozenset[str]
    """The strings in its source that could name environment variables."""


class Code(NamedTuple):
    """Some packages, with all that they import."""

    digests: tuple[str, ...]
    files: tuple[str, ...]
    words: frozenset[str]

    def environment(self) -> list[tuple[str, str]]:
        return [(word, os.environ[word]) for word in sorted(self.words.intersection(os.environ))]

    def is_as_loaded(self) -> bool:
        """False once a file has changed, since either version of it may be the one that runs."""
        try:
            # Unlike the time of modification, no tool can set this one back.
            field = "st_mtime_ns" if sys.platform == "win32" else "st_ctime_ns"
            return all(getattr(os.stat(path), field) < STARTED_NS for path in self.files)
        except OSError:
            return False


@functools.cache
def code_of(plugins: frozenset[str]) -> Code | None:
    """That of the core and these top-level packages, or None if it cannot be identified."""
    try:
        found = {name: _package(name, is_whole=True) for name in {CORE, *plugins}}
        # The core imports plugins only to offer their names, and libraries only to hold data.
        wanted = {"numpy", "ml_dtypes"}.union(*[found[name].imports for name in plugins - {CORE}])
        while wanted := wanted - found.keys() - sys.stdlib_module_names:
            name = wanted.pop()
            found[name] = _package(name, is_whole=False)
            wanted |= found[name].imports
    except (NotPlainError, OSError, ImportError, ValueError):
        return None
    code = Code(
        (sys.version, *[f"{name} {found[name].digest}" for name in sorted(found)]),
        tuple(path for each in found.values() for path in each.files),
        frozenset[str]().union(*[each.words for each in found.values()]),
    )
    return code if code.is_as_loaded() else None


@functools.cache
def _package(name: str, is_whole: bool) -> _Package:
    """Unless it is wanted whole, a library that an installer wrote is known by its date."""
    spec = find_spec(name)
    roots = [] if spec is None else [*(spec.submodule_search_locations or [spec.origin or ""])]
    if not is_whole and all(map(_INSTALLED.search, roots)):
        paths = [spec.origin] if spec and spec.origin else roots
        dates = [(stat.st_size, stat.st_mtime_ns) for stat in map(os.stat, paths)]
        return _Package(repr(dates), (), frozenset(), frozenset())
    digest, files, sources = hashlib.sha256(), [], []
    for root in roots:
        for path in _files_in(root):
            with open(path, "rb", buffering=0) as file:
                contents = file.read()
            digest.update(f"{path[len(root) :]!a} {len(contents)}\n".encode() + contents)
            files.append(path)
            if name != CORE and path.endswith(".py"):
                sources.append(b"\n" + contents)
    if not files:
        raise NotPlainError(f"{name} has no files")
    imports, words = (_found(pattern, sources) for pattern in (_IMPORT, _CAPITALS))
    return _Package(digest.hexdigest(), tuple(files), imports, words)


def _found(pattern: re.Pattern[bytes], sources: Iterable[bytes]) -> frozenset[str]:
    return frozenset(word.decode() for source in sources for word in pattern.findall(source))


def _files_in(root: str) -> Iterator[str]:
    if not os.path.isdir(root):
        yield root
        return
    for entry in sorted(os.scandir(root), key=lambda entry: entry.name):
        if entry.name != "__pycache__" and not entry.name.startswith("."):
            yield from _files_in(entry.path) if entry.is_dir() else [entry.path]

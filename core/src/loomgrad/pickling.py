"""What pickles hold: plain data under stable names, calls of `restore`, and public classes.

No internal class or module is named, so those are free to change. The kinds and their fields are
the format: a change to either needs a new version, and a step in `formats.migration`.
"""

from __future__ import annotations

import dataclasses
import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=type)

FORMAT_VERSION = 2

RECORDS: dict[str, type] = {}
"""The classes that `pickled_as` has named, by kind."""
_loaders: dict[str, Callable[..., Any]] = {}


def check_version(version: int, kind: str) -> None:
    if version != FORMAT_VERSION:
        raise pickle.UnpicklingError(
            f"this {kind} was pickled in format {version}, and this loomgrad reads formats up to"
            f" {FORMAT_VERSION}: upgrade loomgrad"
        )


def restore(version: int, kind: str, fields: dict[str, Any]) -> Any:
    check_version(version, kind)
    for module in ("loomgrad.tensor", "loomgrad.tensor.jit.variant", "loomgrad.runtime.subgraphs"):
        if kind not in _loaders:
            importlib.import_module(module)
    return _loaders[kind](**fields)


def reduction(kind: str, /, **fields: Any) -> tuple[Any, ...]:
    """What a `__reduce__` returns to have the loader of `kind` called with these fields."""
    return restore, (FORMAT_VERSION, kind, fields)


def loader(kind: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        _loaders[kind] = function
        return function

    return register


@functools.cache
def fields_of(record: Any) -> tuple[str, ...]:
    return getattr(record, "_fields", None) or tuple(f.name for f in dataclasses.fields(record))


def pickled_as(kind: str) -> Callable[[T], T]:
    """Has a named tuple or a dataclass pickled as `kind`, with its fields by name."""

    def register(record: Any) -> Any:
        RECORDS[kind], names = record, fields_of(record)
        record.__reduce__ = lambda self: reduction(kind, **{n: getattr(self, n) for n in names})
        return loader(kind)(record)

    return register

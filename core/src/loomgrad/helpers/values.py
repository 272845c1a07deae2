"""Tools for plain Python values."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, overload

from loomgrad.errors import SettingError

T = TypeVar("T")

prod = math.prod


@overload
def getenv(key: str) -> int: ...
@overload
def getenv(key: str, default: T) -> T: ...
def getenv(key: str, default: Any = 0) -> Any:
    """An environment variable, converted to the type of `default`.

    >>> getenv("A_NAME_THAT_IS_NOT_SET", 1.5)
    1.5
    """
    if (text := os.environ.get(key)) is None:
        return default
    if isinstance(default, bool):
        return text.lower() not in ("", "0", "false")
    try:
        return text if default is None else type(default)(text)
    except ValueError:
        raise SettingError(f"{key}={text!r} is not a valid {type(default).__name__}") from None


def get_child(obj: Any, key: str) -> Any:
    """Follows a dotted key through attributes, sequences and dicts.

    >>> get_child({"layers": [3, 4j]}, "layers.1.imag")
    4.0
    """
    for part in key.split("."):
        if isinstance(obj, Mapping):
            obj = obj[int(part) if part.isdecimal() and part not in obj else part]
        else:
            obj = obj[int(part)] if part.isdecimal() else getattr(obj, part)
    return obj


def flatten(l: Iterable[Iterable[T]]) -> list[T]:  # noqa: E741 (tinygrad's name)
    """Joins one level of nesting.

    >>> flatten([[1, 2], [3]])
    [1, 2, 3]
    """
    return [item for part in l for item in part]


def partition(itr: Iterable[T], fxn: Callable[[T], object]) -> tuple[list[T], list[T]]:
    """The items that `fxn` accepts, and the others.

    >>> partition(range(5), lambda n: n % 2)
    ([1, 3], [0, 2, 4])
    """
    accepted: list[T] = []
    others: list[T] = []
    for item in itr:
        (accepted if fxn(item) else others).append(item)
    return accepted, others

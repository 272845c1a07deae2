"""Holds the stand-in's methods, and each call of them, to the selectors that PyObjC lists."""

from __future__ import annotations

import contextlib
import functools
import json
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from loomgrad.backend import DeviceError

# Each selector's argument types, in Objective-C's encoding. tools/list_selectors.py writes it.
SELECTORS: dict[str, list[str]] = json.loads(
    Path(__file__).with_name("selectors.json").read_text()
)["selectors"]
_in_pool = ContextVar("in_pool", default=False)
_P = ParamSpec("_P")
_T = TypeVar("_T")


def require(condition: object, cause: str) -> None:
    if not condition:
        raise DeviceError(f"Metal's validation would fail: {cause}")


@contextlib.contextmanager
def autorelease_pool() -> Iterator[None]:
    before = _in_pool.set(True)
    try:
        yield
    finally:
        _in_pool.reset(before)


def pooled(method: Callable[_P, _T]) -> Callable[_P, _T]:
    """Marks a method that may autorelease objects."""

    @functools.wraps(method)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _T:
        require(_in_pool.get(), f"{method.__name__} leaks outside an autorelease pool")
        return method(*arguments, **keywords)

    return call


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 64


_FITS: dict[str, Callable[[Any], bool]] = {
    "@": lambda value: isinstance(value, Object | str),
    "^@": lambda value: value is None,  # an output, which PyObjC returns with the result
    "^v": lambda value: isinstance(value, bytes),
    "Q": _is_count,
    "q": lambda value: type(value) is int,
    "Z": lambda value: isinstance(value, bool),
    "{MTLSize=QQQ}": lambda value: len(value) == 3 and all(map(_is_count, value)),
}


def _checked(selector: str, method: Callable[..., Any]) -> Callable[..., Any]:
    require(selector in SELECTORS, f"there is no selector {selector}")
    types = SELECTORS[selector]

    @functools.wraps(method)
    def call(self: Object, *arguments: Any) -> Any:
        require(len(arguments) == len(types), f"{selector} takes {len(types)} arguments")
        for encoding, value in zip(types, arguments, strict=True):
            if not _FITS[encoding](value):
                require(False, f"{selector} takes a {encoding}, not {value!r}")
        return method(self, *arguments)

    return call


class Object:
    """Every public method of a subclass is a selector, with an underscore for each colon."""

    def __init_subclass__(cls) -> None:
        for name, method in list(vars(cls).items()):
            if callable(method) and not name.startswith("_"):
                setattr(cls, name, _checked(name.replace("_", ":"), method))

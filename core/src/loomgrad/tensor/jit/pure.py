"""Functions that a recording takes on trust, for plugins that use `TinyJit` inside themselves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from loomgrad.tensor.tracing import active_trace, unobserved

R = TypeVar("R")


class Pure(Generic[R]):
    """A function that depends only on its arguments and on tensors, and changes no Python state.

    `TinyJit` neither traces its lines nor guards the objects that it reaches, and gives no warning
    where it cannot replay it.
    """

    __slots__ = ("_function",)

    def __init__(self, function: Callable[..., R]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if not is_recording():
            return self._function(*args, **kwargs)
        with unobserved():
            return self._function(*args, **kwargs)


def is_recording() -> bool:
    """Whether `TinyJit` or `scan` is tracing this code, so that no tensor can be read."""
    return active_trace.get() is not None

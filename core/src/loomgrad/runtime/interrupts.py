"""Defers Ctrl-C during a write, or a call to a backend's compiler."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it at several times the cost
from typing import Any


class Uninterrupted:
    """Holds a Ctrl-C back until the block ends. A second one gets through at once."""

    __slots__ = ("_handler", "_held")

    def __enter__(self) -> None:
        self._held: tuple[Any, ...] = ()
        self._handler = _signal.getsignal(_signal.SIGINT)
        try:
            if callable(self._handler):
                _signal.signal(_signal.SIGINT, self._hold)
                return
        except ValueError:  # only the main thread can be interrupted
            pass
        self._handler = None

    def _hold(self, *arguments: Any) -> None:
        self._held = arguments
        _signal.signal(_signal.SIGINT, self._handler)

    def __exit__(self, *_exception: object) -> None:
        if self._handler is not None:
            _signal.signal(_signal.SIGINT, self._handler)
            if self._held:
                self._handler(*self._held)

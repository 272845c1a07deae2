"""Keeps Python's cycle collector out of the way while large graphs are made."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_SELDOM = 1_000_000  # new objects between two collections, where Python's default is under 10,000


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Nodes make no cycles, and searching them for some would take a sixth of the time.

    Of blocks that overlap, in any threads, the first ends it.
    """
    usual = gc.get_threshold()
    is_first = 0 < usual[0] < _SELDOM
    try:
        if is_first:
            gc.set_threshold(_SELDOM)
        yield
    finally:
        if is_first:
            gc.set_threshold(*usual)

"""The state of the random number generator.

The state lives on the host, so that values follow the order of calls, not of evaluation.
"""

from __future__ import annotations

import hashlib
import os
import threading
import time
from dataclasses import dataclass
from typing import Any

from loomgrad.pickling import pickled_as

_WORDS = 1 << 32


def _digest(number: int) -> int:
    return int.from_bytes(hashlib.sha256(number.to_bytes(4, "big")).digest()[-4:], "big")


class Stream:
    """A seed, and a key and a counter for each device that has drawn."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self._forking = threading.local()
        self.restart(time.time_ns())

    def restart(self, seed: int) -> None:
        with self.lock:
            self.seed, self.children = seed % _WORDS, 0
            self.devices: dict[str, tuple[int, int]] = {}

    def draw(self, device: str, words: int) -> tuple[int, int, int]:
        """The key, seed and counter of the next `words`. The counter carries into the key."""
        if not words:
            return 0, 0, 0
        with self.lock:
            key, counter = self.devices.get(device) or (_digest(len(self.devices)), 0)
            carry, following = divmod(counter + words, _WORDS)
            self.devices[device] = (key + carry) % _WORDS, following
            return key, self.seed, counter

    def number_child(self) -> None:
        """Numbers the child before a fork. The lock is let go, as the engine's are taken next."""
        with self.lock:
            self.children += 1
            self._forking.child = self.children

    def become_child(self) -> None:
        """Reseeds a forked child, and replaces the lock, which a parent's thread may have held."""
        self.lock = threading.RLock()
        self.seed, self.children = _digest(self.seed) ^ _scattered(self._forking.child), 0


def _scattered(number: int) -> int:
    """A multiplicative hash, which is one to one since the factor is odd."""
    return number * 0x9E3779B9 % _WORDS


stream = Stream()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=stream.number_child, after_in_child=stream.become_child)


@pickled_as("stream call")
@dataclass(frozen=True)
class StreamCall:
    """A call of one of the stream's methods, which a recording can repeat."""

    method: str
    arguments: tuple[Any, ...]

    def __call__(self, *sizes: int) -> tuple[int, ...]:
        return getattr(stream, self.method)(*self.arguments, *sizes) or ()

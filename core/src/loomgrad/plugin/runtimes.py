"""Parts of runtimes that several backends need."""

from __future__ import annotations

import os
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from typing import Any

from loomgrad.dtype import Scalar
from loomgrad.errors import DeviceError
from loomgrad.plugin.protocols import Call, Graph, Runtime


class TrackedGraph(Graph):
    """Remembers what each slot holds, so that a subclass deals only in calls, by their numbers."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.calls = calls
        self._buffers: dict[int, Any] = {}
        self._scalars: dict[int, Scalar] = {}
        self._users: dict[int, list[int]] = defaultdict(list)
        self._readers: dict[int, list[int]] = defaultdict(list)
        for number, call in enumerate(calls):
            for slot in call.buffers:
                self._users[slot].append(number)
            for slot in call.scalars:
                self._readers[slot].append(number)
        self._stale = set(range(len(calls)))  # until a launch has gone through

    def replay(self, buffers: Mapping[int, Any], scalars: Mapping[int, Scalar]) -> None:
        stale, known = self._stale, self._scalars
        if buffers:
            stale.update(*map(self._users.__getitem__, buffers))
            self._buffers.update(buffers)
        for slot, value in scalars.items():
            if not _is_same(value, known.get(slot)):
                stale.update(self._readers[slot])
                known[slot] = value
        self.launch(stale)
        self._stale = set()

    def arguments(self, number: int) -> tuple[list[Any], list[Scalar]]:
        """A call's buffers and scalars, as they now are."""
        _, buffers, scalars = self.calls[number]
        return [*map(self._buffers.get, buffers)], [*map(self._scalars.__getitem__, scalars)]

    @abstractmethod
    def launch(self, stale: Set[int]) -> None:
        """Launches all calls. Only the `stale` ones may have other arguments than last time."""


def _is_same(value: Scalar, other: Scalar | None) -> bool:
    """-0.0 equals 0.0, but is another argument."""
    return value == other and (value != 0 or repr(value) == repr(other))


class NoKernels(Runtime):
    """That of a partial backend, which runs only the subgraphs that it claims."""

    def load(self, binary: bytes, signature: object) -> Any:
        raise DeviceError("a partial backend runs no generated kernel")

    def launch(self, function: Any, buffers: Sequence[Any], scalars: Sequence[Scalar]) -> None:
        raise DeviceError("a partial backend runs no generated kernel")


class ForkGuard:
    """Keeps a forked child away from a driver that its parent started."""

    def __init__(self, driver: str) -> None:
        self._driver, self.is_forked = driver, False

    def arm(self) -> None:
        """To be called once, when the driver starts."""
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: setattr(self, "is_forked", True))

    def check(self) -> None:
        if self.is_forked:
            raise DeviceError(
                f"{self._driver} cannot be used in a process that was forked after it started:"
                " use multiprocessing's 'spawn' start method"
            )

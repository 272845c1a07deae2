"""The three kinds of memory, with checks for what a GPU would leave undefined."""

from __future__ import annotations

from typing import Any

import numpy as np

from loomgrad.backend import DeviceError
from loomgrad_conformance.reference.tape import Values

_NOBODY, _SEVERAL = -1, -2


class UndefinedBehaviourError(DeviceError):
    """A program did something to which real hardware gives no sure result."""


class Memory:
    """`size` elements for each owner: the launch, a workgroup or a thread.

    `owners` is a column with each thread's owner. An access is given as arrays with a row for each
    thread and a column for each lane, and happens where `gate` is true.
    """

    def __init__(self, elements: Values, size: int, owners: Values) -> None:
        self.elements, self.size, self._starts = elements, size, owners * size

    def _locate(self, offsets: Values, gate: Values, writes: bool) -> Values:
        if (outside := gate & ((offsets < 0) | (offsets >= self.size))).any():
            offset = np.broadcast_to(offsets, outside.shape)[outside][0]
            verb = "writes" if writes else "reads"
            raise UndefinedBehaviourError(f"{verb} element {offset} of {self.size}")
        return np.asarray(self._starts + np.where(gate, offsets, 0))

    def read(self, offsets: Values, gate: Values) -> Values:
        found = self.elements[self._locate(offsets, gate, writes=False)]
        return np.where(gate, found, np.zeros(1, found.dtype))

    def write(self, offsets: Values, gate: Values, values: Values) -> None:
        at, gate, values = np.broadcast_arrays(self._locate(offsets, gate, True), gate, values)
        self.elements[at[gate]] = values[gate]


class LocalMemory(Memory):
    """Remembers which thread has read and written each element since the last barrier."""

    def __init__(self, elements: Values, size: int, owners: Values) -> None:
        super().__init__(elements, size, owners)
        self._threads = np.arange(len(owners))[:, None]
        self._readers, self._writers = np.full((2, len(elements)), _NOBODY, np.int32)
        self._is_awaited = np.zeros(len(elements), bool)

    def reserve(self, offsets: Values, gate: Values) -> None:
        """An asynchronous copy may write at any time from its start until it is waited for."""
        self._mark(self._locate(offsets, gate, True), gate, True)

    def land(self, offsets: Values, gate: Values, values: Values) -> None:
        self._mark(super()._locate(offsets, gate, True), gate, False)
        self.write(offsets, gate, values)

    def _mark(self, positions: Values, gate: Values, is_awaited: bool) -> None:
        positions, gate = np.broadcast_arrays(positions, gate)
        self._is_awaited[positions[gate]] = is_awaited

    def synchronize(self, groups: Values) -> None:
        for users in (self._readers, self._writers):
            users.reshape(-1, self.size)[groups] = _NOBODY

    def _locate(self, offsets: Values, gate: Values, writes: bool) -> Values:
        positions = super()._locate(offsets, gate, writes)
        at, threads, gate = np.broadcast_arrays(positions, self._threads, gate)
        at, threads = at[gate], threads[gate]

        def by_another(users: Values) -> Any:
            return (users[at] != _NOBODY) & (users[at] != threads)

        if self._is_awaited[at].any():
            raise UndefinedBehaviourError("uses LOCAL memory whose copy has not been waited for")
        if by_another(self._writers).any() or (writes and by_another(self._readers).any()):
            raise UndefinedBehaviourError("races on LOCAL memory: a barrier is missing")
        users = self._writers if writes else self._readers
        shared = by_another(users)
        users[at] = threads
        users[at[shared | (users[at] != threads)]] = _SEVERAL
        return positions

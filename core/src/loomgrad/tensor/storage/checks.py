"""Errors that only a kernel can find, such as an index out of range.

A CHECK node has a flag, which is computed along with the value that it guards. Nobody waits for
it: each result notes the flags that it depends on, and reading the result reads them too.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Protocol

import numpy as np

from loomgrad.dtype import dtypes
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.uop import tensors
from loomgrad.uop.args import Check
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

_LONGEST_CHAIN = 4096  # of runs that nobody has read; past it, their flags are read and freed
_checks_of = attrgetter("checks")


class Checked(Protocol):
    """The part of a `StorageVersion` that checks use."""

    checks: PendingChecks | None
    generation: int


@dataclass(eq=False)
class _Failure:
    check: Check
    flag: int
    reported: bool = False


class PendingChecks:
    """The flags of one run, and those that its inputs depend on.

    A failure stays with every value that is computed from it. Tensors that were written in place,
    such as weights and caches, drop it once it has been raised, so that the program can go on.
    """

    __slots__ = ("depth", "failures", "flags", "of_state", "of_values")

    def __init__(self, flags: Sequence[tuple[AnyBuffer, Check]], inputs: Sequence[Checked]) -> None:
        self.flags = flags
        self.of_values = {each.checks for each in inputs if each.checks and not each.generation}
        self.of_state = {each.checks for each in inputs if each.checks and each.generation}
        self.failures: list[_Failure] | None = None
        """None until the flags have been read."""
        self.depth: int = 1 + max([0, *[each.depth for each in self.earlier()]])

    def __bool__(self) -> bool:
        """False once it is known that nothing failed."""
        return self.failures != []

    def earlier(self) -> set[PendingChecks]:
        return self.of_values | self.of_state

    def read(self) -> list[_Failure]:
        """Waits for the flags, oldest first."""
        unread, pending = set(), [self]
        while pending:
            if (each := pending.pop()).failures is None and each not in unread:
                unread.add(each)
                pending += each.earlier()
        for each in sorted(unread, key=attrgetter("depth")):
            each._read_own()
        return self.failures or []

    def _read_own(self) -> None:
        found = [each for earlier in self.of_values for each in earlier.failures or ()]
        found += [
            each
            for earlier in self.of_state
            for each in earlier.failures or ()
            if not each.reported
        ]
        for buffer, check in self.flags:
            if flag := int(buffer.to_array((), np.dtype(np.int32))):
                found.append(_Failure(check, flag))
        self.failures = list(dict.fromkeys(found))
        self.flags, self.of_values, self.of_state, self.depth = (), set(), set(), 0


def pending_checks(
    flags: Sequence[tuple[AnyBuffer, Check]], inputs: Sequence[Checked]
) -> PendingChecks | None:
    """The checks that the results of a run depend on."""
    if not any(set(map(_checks_of, inputs))):
        return PendingChecks(flags, ()) if flags else None
    pending = PendingChecks(flags, inputs)
    if not flags and not pending.of_state and len(pending.of_values) == 1:
        return pending.of_values.pop()
    if pending.depth > _LONGEST_CHAIN:
        for earlier in pending.earlier():
            earlier.read()
        pending.depth = 1
    return pending


def any_flag(flags: UOp) -> UOp:
    words = flags.cast(dtypes.int32).bitcast(dtypes.uint32)
    return tensors.reshape(tensors.reduce(words, Ops.MAX, range(len(flags.shape))), ())


def failures_of(version: Checked) -> list[_Failure]:
    with engine_lock:
        found = version.checks.read() if version.checks else ()
    return [each for each in found if not (each.reported and version.generation)]


def raise_if_failed(version: Checked) -> None:
    """Call it before a computed value leaves the device."""
    if version.checks and (failures := failures_of(version)):
        first = next((each for each in failures if not each.reported), failures[0])
        for each in failures:
            each.reported = True
        raise first.check.error(first.flag)

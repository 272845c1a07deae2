"""Finds a recording's inputs at each replay, and caches those that do not change."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from loomgrad.pickling import pickled_as
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.realize import realize
from loomgrad.tensor.storage.versions import Memo, Storage, StorageVersion
from loomgrad.tensor.tracing import Locator, Successors
from loomgrad.uop.args import Devices
from loomgrad.uop.graph import UOp


@pickled_as("tensor guard")
class TensorGuard(NamedTuple):
    """What a tensor must match for a replay to be valid. `position` is that of its storage."""

    locator: Locator
    position: int | None
    region: UOp | None  # None for an argument, whose region is in the recording's key
    requires_grad: bool | None
    device: Devices | None
    axis: int | None


class Found(NamedTuple):
    """The inputs that are known before a call. The lists have None for the others."""

    storages: list[Any]
    distinct: set[Storage]
    stamp: object
    """It stays one object while the constants keep their versions."""
    buffers: list[Any]
    checked: list[StorageVersion]
    """The versions that have pending checks."""
    shared: list[Storage]
    """The storages that other libraries can reach."""


class Inputs:
    """Looks up inputs. Captured tensors that stay unchanged, such as weights, are cached."""

    def __init__(
        self, guards: Sequence[TensorGuard], written: Collection[int], changing: Collection[int]
    ) -> None:
        """`changing` are the positions of captured tensors that the function rebinds."""
        self._count = len({guard.position for guard in guards} - {None})
        given = [each for each in guards if each.locator.grad or type(each.locator.source) is int]
        moving = {None, *changing, *[each.position for each in given]}
        self._arguments: list[tuple[int, int]] = []
        """Pairs of a position and the first argument that has it."""
        self._others: list[TensorGuard] = []
        self._captured: list[TensorGuard] = []
        for guard in guards:
            (source, of_grad), position = guard[:2]
            if position not in moving:
                self._captured.append(guard)
            elif isinstance(source, int) and not of_grad and position == len(self._arguments):
                self._arguments.append((position, source))
            else:
                self._others.append(guard)
        self._sources = {guard.locator.source for guard in self._captured}
        self._moving = sorted(at for at in moving if at is not None)
        self.varying = sorted({*self._moving, *written})
        """The positions whose versions differ from call to call."""
        self._constants = sorted(set(range(self._count)) - set(self.varying))
        self.has_other_guards = bool(self._others)
        self._storages, self._values = Memo(), Memo()

    def unchanged(self) -> Found | None:
        """The cached result of `find` for the captured tensors, if it is still valid."""
        return None if self._storages.value is None else self._values.value

    def find(
        self, tensors: Sequence[TensorBase], successors: Successors
    ) -> tuple[list[Storage], Found] | None:
        """The input storages, and what is known of the constants. None if a guard fails.

        Call it with `engine_lock` held.
        """
        known: Found | None = self._values.value
        if successors and not self._sources.isdisjoint(successors):
            known = self._find_captured(successors)
            known = known and self._with_constants(known)
        elif known is None or self._storages.value is None:
            known = self._refresh()
        if known is None:
            return None
        storages, seen = known.storages.copy(), set()
        for position, source in self._arguments:
            storages[position] = storage = tensors[source]._impl.storage
            seen.add(storage)
        if self._others:
            if not _fill(storages, self._others, tensors, successors):
                return None
            seen.update(map(storages.__getitem__, self._moving))
        is_distinct = len(seen) == len(self._moving) and known.distinct.isdisjoint(seen)
        return (storages, known) if is_distinct else None

    def _refresh(self) -> Found | None:
        if (known := self._storages.value) is None:
            if (known := self._find_captured({})) is None:
                return None
            self._storages = Memo(known.distinct)
            self._storages.value = known
            if not _fill(known.storages, self._captured, (), {}):  # another thread has replaced one
                self._storages.value = None
        known = self._with_constants(known)
        self._values = Memo(map(known.storages.__getitem__, self._constants), of_values=True)
        self._values.value = known
        return known

    def _find_captured(self, successors: Successors) -> Found | None:
        storages: list[Any] = [None] * self._count
        if not _fill(storages, self._captured, (), successors):
            return None
        distinct = set(storages) - {None}
        is_distinct = len(distinct) + len(self._moving) == self._count
        return (
            Found(storages, distinct, None, [None] * self._count, [], []) if is_distinct else None
        )

    def _with_constants(self, known: Found) -> Found:
        values = read_values(known, known.storages, self._constants)
        return Found(known.storages, known.distinct, object(), *values)


def read_values(
    known: Found, storages: list[Storage], positions: list[int]
) -> tuple[list[Any], list[StorageVersion], list[Storage]]:
    """Realizes the inputs at `positions`; gives the last three fields of `known` with them."""
    buffers, checked, shared = known.buffers.copy(), [*known.checked], [*known.shared]
    for position in positions:
        version = (storage := storages[position]).version
        if version.buffer is None:
            realize([storages[at].version for at in positions])
        buffers[position] = version.buffer
        if version.checks is not None:
            checked.append(version)
        if storage.exported:
            shared.append(storage)
    return buffers, checked, shared


def _fill(
    storages: list[Any],
    guards: Sequence[TensorGuard],
    arguments: Sequence[TensorBase],
    successors: Successors,
) -> bool:
    """Puts the guards' storages in their positions, and says whether the guards hold."""
    for (source, of_grad), position, region, requires_grad, device, axis in guards:
        tensor: Any = arguments[source] if type(source) is int else successors.get(source, source)  # type: ignore[arg-type]
        tensor = tensor._grad if of_grad else tensor
        if tensor is None or position is None:
            if tensor is not None or position is not None:
                return False
            continue
        impl = tensor._impl
        storage = impl.storage
        if region is not None and (
            impl.region is not region
            or tensor._part is not None  # it has been sharded since
            or impl.flags.requires_grad is not requires_grad
            or storage.version.device != device
            or (type(device) is tuple and storage.version.axis != axis)
        ):
            return False
        if storages[position] not in (None, storage):
            return False
        storages[position] = storage
    return True

"""Captured tensors whose sizes change, such as a cache that a function replaces by a longer one."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.resizing import ResizedArguments, SizePattern, map_layout
from loomgrad.tensor.storage.size_history import SizeHistory
from loomgrad.tensor.storage.versions import StorageOrView
from loomgrad.tensor.tracing import Successors, Trace, with_symbols
from loomgrad.uop.graph import UOp
from loomgrad.uop.simplify import bound_value


class Growing(NamedTuple):
    """The guard of a recording on such tensors, or on those that have taken their places."""

    tensors: list[TensorBase]
    key: Hashable
    pattern: SizePattern

    def values(self, successors: Successors) -> list[int] | None:
        found = ResizedArguments(tuple([successors.get(x, x) for x in self.tensors]), {})
        return self.pattern.values(found.sizes) if found.key == self.key else None


class Grown:
    """Has a function see symbolic sizes in the tensors that have other sizes than they had."""

    def __init__(self, regions: Iterable[tuple[UOp, TensorBase]]) -> None:
        """Takes each captured tensor with the region that it, or its forerunner, had."""
        self._earlier: dict[TensorBase, list[int]] = {}
        self._swapped: list[tuple[TensorBase, StorageOrView, StorageOrView]] = []
        for region, tensor in regions:
            if region is not tensor._impl.region and ResizedArguments((tensor,), {}).is_resizable:
                before, now = (
                    map_layout(with_symbols(x), bound_value) for x in (region, tensor._impl.region)
                )
                if before[0] == now[0] and before[1] != now[1]:
                    self._earlier[tensor] = before[1]

    def enter(self, trace: Trace) -> Growing | None:
        if not (tensors := list(self._earlier)):
            return None
        found = ResizedArguments(tuple(tensors), {})
        earlier = [size for each in self._earlier.values() for size in each]
        if len(earlier) != len(found.sizes):  # they have variables of the user's
            return None
        sizes = SizeHistory(earlier, found.offsets).symbols(trace.env, tuple(found.sizes))
        found.make_symbolic(sizes, trace.env)
        for tensor, alias in found.stand_ins().items():
            self._swapped.append((tensor, tensor._impl, alias._impl))
            tensor._impl = alias._impl
            trace.note_resized(tensor)
        return Growing(tensors, found.key, SizePattern.of(sizes, trace.env))

    def leave(self) -> None:
        for tensor, own, lent in self._swapped:
            if tensor._impl is lent:
                tensor._impl = own

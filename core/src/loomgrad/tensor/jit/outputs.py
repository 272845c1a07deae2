"""Templates of a recorded function's outputs, from which each replay rebuilds the tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeAlias

from loomgrad.pickling import loader, reduction
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import map_leaves, map_region, tensors_in
from loomgrad.tensor.storage.provenance import ancestors, origins_of
from loomgrad.tensor.storage.versions import Flags, Origin, Storage, StorageVersion, View
from loomgrad.tensor.tracing import with_symbols
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import count_hint

Rebind: TypeAlias = "Callable[[Size], Size] | None"
"""Gives a symbolic size its value in one replay. None if there are no variables."""

# Pruning only keeps the chains of results that are fed back short, and costs more than the rest.
_PRUNING_INTERVAL = 16  # replays


@loader("output")
class Output:
    """An output tensor, as a view of an input's storage or of a fresh one."""

    def __init__(
        self,
        kind: type[TensorBase],
        requires_grad: bool | None,
        position: int,
        region: UOp | None,
        is_fresh: bool,
    ) -> None:
        self.kind, self.requires_grad = kind, requires_grad
        self.position, self.region, self.is_fresh = position, region, is_fresh

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("output", **vars(self))

    def over(self, storages: list[Storage], rebind: Rebind) -> TensorBase:
        storage, region = storages[self.position], self.region
        if region is None and storage.owner is None and self.is_fresh:
            storage.flags.requires_grad = self.requires_grad
            return self.kind._at(storage)
        if region is not None and rebind is not None:
            region = map_region(region, rebind)
        view = View(storage, storage.region if region is None else region)
        if storage.flags.requires_grad is not self.requires_grad:
            view.flags = Flags(self.requires_grad)
        return self.kind._at(view)


def describe(left: Any, inputs: dict[Storage, int]) -> tuple[Any, list[StorageVersion]]:
    """`left` with an Output for each tensor, and the values of the fresh storages in those."""
    found: dict[TensorBase, None] = dict.fromkeys(tensors_in(left))
    sharing = Counter(tensor._impl.storage for tensor in found)
    fresh: dict[StorageVersion, int] = {}
    outputs = {}
    for tensor in found:
        impl, storage = tensor._impl, tensor._impl.storage
        region = None if impl.region is storage.region else with_symbols(impl.region)
        if (position := inputs.get(storage)) is None:
            version, is_smaller = (
                storage.version,
                count_hint(impl.shape) <= count_hint(storage.shape),
            )
            if region is not None and sharing[storage] == 1 and is_smaller:
                version, region = impl.read(), None  # no one else can see the rest of the storage
            position = len(inputs) + fresh.setdefault(version, len(fresh))
        is_fresh = storage not in inputs
        outputs[tensor] = Output(type(tensor), tensor.requires_grad, position, region, is_fresh)
    template = map_leaves(
        left, lambda leaf: outputs[leaf] if isinstance(leaf, TensorBase) else leaf
    )
    return template, list(fresh)


def rebuild(template: Any, storages: list[Storage], rebind: Rebind) -> Any:
    """What `describe` was given, over the storages of one replay."""
    built: dict[Output, TensorBase] = {}

    def build(leaf: Any) -> Any:
        if not isinstance(leaf, Output):
            return rebind(leaf) if rebind and isinstance(leaf, UOp) else leaf
        if leaf not in built:
            built[leaf] = leaf.over(storages, rebind)
        return built[leaf]

    return map_leaves(template, build)


def is_flat(template: Any) -> bool:
    """Whether it is a plain sequence of distinct outputs, which needs no walk to be rebuilt."""
    is_plain = type(template) in (list, tuple) and all(type(each) is Output for each in template)
    return is_plain and len(set(template)) == len(template)


def sources_of(
    starts: list[StorageVersion], writes: list[StorageVersion], fresh: list[StorageVersion]
) -> list[frozenset[int]]:
    """For each write and then each fresh value, the inputs that it would have had gradients for.

    The writes share one set, which covers them all.
    """
    position_of = {version: position for position, version in enumerate(starts)}
    found = ancestors([*writes, *fresh], starts)
    sets = [frozenset(map(position_of.__getitem__, sources)) for sources in found]
    of_writes = frozenset[int]().union(*sets[: len(writes)])
    return [each and of_writes for each in sets[: len(writes)]] + sets[len(writes) :]


class Provenances:
    """Gives each replay's values their provenance. The constants' part is cached."""

    def __init__(self, sources: Sequence[frozenset[int]], varying: Collection[int]) -> None:
        self._sets = [each for each in dict.fromkeys(sources) if each]
        self._varying = [sorted(each.intersection(varying)) for each in self._sets]
        self.numbers = [self._sets.index(each) if each else None for each in sources]
        """For each value, which of the provenances it has."""
        self._all_varying = sorted(set[int]().union(*self._varying))
        self._replays = 0
        self._stamp: object = None
        self._parts: list[tuple[list[Origin], list[int]]] = []

    def of(self, storages: list[Storage], stamp: object) -> list[list[Origin]]:
        """The provenances. `stamp` is the same object while the constants keep their versions."""
        pruned: dict[int, object] = {}
        if stamp is not self._stamp:
            self._stamp, self._parts = stamp, []
            for sources, varying in zip(self._sets, self._varying, strict=True):
                constants = [storages[at].version for at in sources.difference(varying)]
                self._parts.append((_origins_of_constants(constants, pruned), varying))
        if self._replays % _PRUNING_INTERVAL == 0:
            origins_of([storages[at].version for at in self._all_varying], pruned)
        self._replays += 1
        found = []
        for origins, varying in self._parts:
            found.append(provenance := origins.copy())
            for position in varying:
                version = storages[position].version
                provenance.append((version.impl, version.generation, version.provenance))
        return found


def _origins_of_constants(
    versions: list[StorageVersion], pruned: dict[int, object]
) -> list[Origin]:
    roots: list[Origin] = [(each.impl, None, None) for each in versions if not each.provenance]
    group: list[Origin] = [(None, None, roots)] if roots else []
    return group + origins_of((each for each in versions if each.provenance), pruned)

"""Remembers what a value came from after its history is dropped.

That is how a gradient that would need the dropped history is told from one that is truly zero.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Final, TypeAlias

from loomgrad.autodiff.backprop import differentiable_sources, history
from loomgrad.engine.storage import Cell, Place, Version, stands_for
from loomgrad.uop.node import UOp
from loomgrad.uop.op import ALU

_MOST_GROUPS = 8
_PARENTS: Final = 2


Origin: TypeAlias = "tuple[weakref.ref[Place] | None, int | None, list[Origin] | None]"
"""A version's place, generation and parents. With no generation, any version of the place.

One with neither place nor generation is a group of origins that have no parents. Lineages share it
unopened, so that a model's many weights cost little.
"""


def ancestors(roots: Sequence[UOp], counts: Iterable[UOp] | None = None) -> list[list[Version]]:
    """For each root, the versions that its gradient would reach: live ones, or else `counts`."""
    chosen = None if counts is None else set(counts)
    found: list[Version] = []
    bits: dict[UOp, int] = {}  # sets as bits of `found`, so that long chains stay linear
    for node in history(*[source for root in roots for source in root.src]):
        reach = 0
        for source in differentiable_sources(node):
            reach |= bits.get(source, 0)
        if isinstance(node, Version) and (
            (node.lineage or node.receiver) if chosen is None else node in chosen
        ):
            reach |= 1 << len(found)
            found.append(node)
        bits[node] = reach
    digits = [bin(bits.get(root.src[0], 0))[:1:-1] if root.src else "" for root in roots]
    return [[found[at] for at, bit in enumerate(each) if bit == "1"] for each in digits]


def origins_of(versions: Iterable[Version]) -> list[Origin]:
    """The lineage of a value computed from `versions`. It skips what no tensor holds any more."""
    origins: list[Origin] = []
    pruned = set()
    for version in versions:
        if (lineage := version.lineage) and id(lineage) not in pruned:
            pruned.add(id(lineage))
            lineage[:] = _nearest_live(lineage)
        origins.append((version.place, version.generation, lineage))
    return origins


class Dependence:
    """Gives the lineage of what each replay computes from certain of its input cells.

    The `steady` ones, such as weights, are mostly the same cells as last time, and cost little.
    """

    def __init__(self, steady: list[int], changing: list[int]) -> None:
        self._steady, self._changing = steady, changing
        self._of_steady: list[Origin] = []

    def __reduce__(self) -> tuple[object, ...]:
        return Dependence, (self._steady, self._changing)

    def lineage(self, cells: Sequence[Cell], is_as_before: bool) -> list[Origin]:
        """`is_as_before` says that the steady cells have the versions that they had last time."""
        if not is_as_before:
            steady = [cells[position].version for position in self._steady]
            roots: list[Origin] = [(each.place, None, None) for each in steady if not each.lineage]
            group: list[Origin] = [(None, None, roots)] if roots else []
            self._of_steady = group + origins_of(each for each in steady if each.lineage)
        return self._of_steady + origins_of([cells[at].version for at in self._changing])


def forget_history(versions: Sequence[Version]) -> None:
    if len(versions) == 1 and _is_one_step(versions[0]):  # spares small operations a walk
        operands: Any = versions[0].src[0].src
        versions[0].lineage, versions[0].src = origins_of(dict.fromkeys(operands)), ()
        return
    for version, sources in zip(versions, ancestors(versions), strict=True):
        if sources:
            version.lineage = origins_of(sources)
    for version in versions:
        version.src = ()


def note_stepped(cell: Cell) -> None:
    """A parameter is being written. Those of its losses that are released drop their history."""
    losses, cell.losses = [reference() for reference in cell.losses], ()
    for loss in losses:
        if loss is not None and not loss.is_stepped:
            loss.is_stepped = True
            _forget_if_spent(loss)


def release_loss(version: Version) -> None:
    """`backward` or `detach` was called on it, so it may be kept only for its value."""
    version.is_released = True
    _forget_if_spent(version)


def _forget_if_spent(loss: Version) -> None:
    if loss.is_stepped and loss.is_released and loss.buffer is not None and loss.src:
        forget_history([loss])


def _is_one_step(version: Version) -> bool:
    """Whether it is arithmetic on one or two floats that have no history."""
    if not version.src or (step := version.src[0]).op not in ALU or not step.dtype.is_float:
        return False
    first, last = step.src[0], step.src[-1]
    return len(step.src) <= 2 and type(first) is type(last) is Version and not first.src + last.src


def _nearest_live(origins: list[Origin]) -> list[Origin]:
    live: dict[Place, Origin] = {}
    groups: list[Origin] = []
    pending, opened = list(origins), set()
    while pending:
        place, generation, parents = origin = pending.pop()
        holder = stands_for(place, generation)
        if holder is not None and live.setdefault(holder, origin) is origin:
            continue
        if parents and id(parents) not in opened:
            opened.add(id(parents))
            if place is None and generation is None and len(groups) < _MOST_GROUPS:
                groups.append(origin)
            else:
                pending += parents
    roots = [origin for origin in live.values() if not origin[_PARENTS]]
    if len(roots) > _MOST_GROUPS:
        roots = [(None, None, roots)]
    return [*[origin for origin in live.values() if origin[_PARENTS]], *roots, *groups]


def lost_ancestors(nodes: Iterable[UOp]) -> Iterator[Place]:
    """The live places that `nodes` depend on through history that is gone."""
    pending = [node.lineage for node in nodes if isinstance(node, Version) and node.lineage]
    opened = set(map(id, pending))
    while pending:
        for place, generation, parents in pending.pop():
            if (holder := stands_for(place, generation)) is not None:
                yield holder
            if parents and id(parents) not in opened:
                opened.add(id(parents))
                pending.append(parents)

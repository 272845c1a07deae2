"""Remembers what a value came from after its history is dropped.

That is how a gradient that would need the dropped history is told from one that is truly zero.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from loomgrad.autodiff.backprop import differentiable_sources, history
from loomgrad.engine.storage import Place, Version, stands_for
from loomgrad.uop.node import UOp


class Origin(NamedTuple):
    """A version, without the memory that it holds."""

    place: weakref.ref[Place] | None
    generation: int
    parents: list[Origin] | None

    @property
    def holder(self) -> Place | None:
        return stands_for(self.place, self.generation)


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
    origins = []
    for version in versions:
        if version.lineage:
            version.lineage[:] = _nearest_live(version.lineage)
        origins.append(Origin(version.place, version.generation, version.lineage))
    return origins


def forget_history(versions: Sequence[Version]) -> None:
    for version, sources in zip(versions, ancestors(versions), strict=True):
        if sources:
            version.lineage = origins_of(sources)
    for version in versions:
        version.src = ()


def _nearest_live(origins: list[Origin]) -> list[Origin]:
    live: dict[Place, Origin] = {}
    pending, opened = list(origins), set()
    while pending:
        origin = pending.pop()
        if (place := origin.holder) is not None:
            live[place] = origin
        elif origin.parents and id(origin.parents) not in opened:
            opened.add(id(origin.parents))
            pending += origin.parents
    return list(live.values())


def lost_ancestors(nodes: Iterable[UOp]) -> Iterator[Place]:
    """The live places that `nodes` depend on through history that is gone."""
    pending = [node.lineage for node in nodes if isinstance(node, Version) and node.lineage]
    opened = set(map(id, pending))
    while pending:
        for origin in pending.pop():
            if (place := origin.holder) is not None:
                yield place
            if origin.parents and id(origin.parents) not in opened:
                opened.add(id(origin.parents))
                pending.append(origin.parents)

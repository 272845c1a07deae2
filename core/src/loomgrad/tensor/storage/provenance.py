"""Provenance: which tensors a value was computed from, kept after its history is dropped.

It tells a gradient that would need the dropped history from one that is truly zero.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Final

from loomgrad.ops.autodiff import carries_gradient, differentiable_sources, history
from loomgrad.tensor.storage.versions import (
    Origin,
    Storage,
    StorageOrView,
    StorageVersion,
    stands_for,
)
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import ALU

_MOST_GROUPS = 8
_PARENTS: Final = 2
_is_kept = ContextVar("is_kept", default=True)


@contextlib.contextmanager
def without_provenance() -> Iterator[None]:
    """Spares `realize` this work, for a front end that takes its own gradients."""
    token = _is_kept.set(False)
    try:
        yield
    finally:
        _is_kept.reset(token)


def ancestors(
    roots: Sequence[UOp], counts: Iterable[UOp] | None = None
) -> list[list[StorageVersion]]:
    """For each root, the versions that its gradient would reach: live ones, or else `counts`."""
    chosen = None if counts is None else set(counts)
    found: list[StorageVersion] = []
    bits: dict[UOp, int] = {}  # sets as bits of `found`, so that long chains stay linear
    for node in history(*[source for root in roots for source in root.src]):
        reach = 0
        for source in differentiable_sources(node):
            reach |= bits.get(source, 0)
        if isinstance(node, StorageVersion) and (
            (node.provenance or node.receiver) if chosen is None else node in chosen
        ):
            reach |= 1 << len(found)
            found.append(node)
        bits[node] = reach
    digits = [bin(bits.get(root.src[0], 0))[:1:-1] if root.src else "" for root in roots]
    return [[found[at] for at, bit in enumerate(each) if bit == "1"] for each in digits]


def origins_of(
    versions: Iterable[StorageVersion], pruned: dict[int, object] | None = None
) -> list[Origin]:
    """The provenance of a value computed from `versions`, less what no tensor holds any more.

    Calls in a row can share `pruned`, so that each source's provenance is gone through once.
    """
    origins: list[Origin] = []
    pruned = {} if pruned is None else pruned
    for version in versions:
        if (provenance := version.provenance) and id(provenance) not in pruned:
            pruned[id(provenance)] = provenance
            provenance[:] = _nearest_live(provenance)
        origins.append((version.impl, version.generation, provenance))
    return origins


def forget_history(versions: Sequence[StorageVersion]) -> None:
    if len(versions) == 1 and _is_kept.get() and _is_one_step(versions[0]):  # needs no walk
        operands: Any = versions[0].src[0].src
        versions[0].provenance, versions[0].src = origins_of(dict.fromkeys(operands)), ()
        return
    pruned: dict[int, object] = {}
    traced = [x for x in versions if _is_kept.get() and x.src and carries_gradient(x.src[0])]
    for version, sources in zip(traced, ancestors(traced), strict=True):
        if sources:
            version.provenance = origins_of(sources, pruned)
    for version in versions:
        version.src = ()


def note_stepped(storage: Storage) -> None:
    """Notes an optimizer's step on a parameter. Its released losses drop their history."""
    losses, storage.losses = [reference() for reference in storage.losses], ()
    for loss in losses:
        if loss is not None and not loss.is_stepped:
            loss.is_stepped = True
            _forget_if_spent(loss)


def release_loss(version: StorageVersion) -> None:
    """Notes `backward` or `detach` on a loss, so that its history can go after the step."""
    version.is_released = True
    _forget_if_spent(version)


def _forget_if_spent(loss: StorageVersion) -> None:
    if loss.is_stepped and loss.is_released and loss.buffer is not None and loss.src:
        forget_history([loss])


def _is_one_step(version: StorageVersion) -> bool:
    """Whether it is arithmetic on one or two floats that have no history."""
    if not version.src or (step := version.src[0]).op not in ALU or not step.dtype.is_float:
        return False
    first, last = step.src[0], step.src[-1]
    return (
        len(step.src) <= 2
        and type(first) is type(last) is StorageVersion
        and not first.src + last.src
    )


def _nearest_live(origins: list[Origin]) -> list[Origin]:
    live: dict[StorageOrView, Origin] = {}
    groups: list[Origin] = []
    pending, opened = list(origins), set()
    while pending:
        impl, generation, parents = origin = pending.pop()
        holder = stands_for(impl, generation)
        if holder is not None and live.setdefault(holder, origin) is origin:
            continue
        if parents and id(parents) not in opened:
            opened.add(id(parents))
            if impl is None and generation is None and len(groups) < _MOST_GROUPS:
                groups.append(origin)
            else:
                pending += parents
    roots = [origin for origin in live.values() if not origin[_PARENTS]]
    if len(roots) > _MOST_GROUPS:
        roots = [(None, None, roots)]
    return [*[origin for origin in live.values() if origin[_PARENTS]], *roots, *groups]


def lost_ancestors(nodes: Iterable[UOp]) -> Iterator[StorageOrView]:
    """The live storages and views that `nodes` depend on through history that is gone."""
    pending = [
        node.provenance for node in nodes if isinstance(node, StorageVersion) and node.provenance
    ]
    opened = set(map(id, pending))
    while pending:
        for impl, generation, parents in pending.pop():
            if (holder := stands_for(impl, generation)) is not None:
                yield holder
            if parents and id(parents) not in opened:
                opened.add(id(parents))
                pending.append(parents)

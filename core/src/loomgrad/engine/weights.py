"""Weights that are packed once: a recording's captured inputs that it only reads.

Contractions are told that these are steady. A template may then prepare a copy in the form that it
likes, and that function runs again only when a weight has another version.
"""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from loomgrad.codegen.classify import classify
from loomgrad.device import Device
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer, Room
from loomgrad.engine.storage import Cell, Version
from loomgrad.records.kernels import Contraction, Kernel
from loomgrad.records.steps import Launch, Schedule
from loomgrad.settings import PACK_LIMIT
from loomgrad.uop.node import UOp

_copies: weakref.WeakValueDictionary[object, Buffer] = weakref.WeakValueDictionary()
"""By function and versions, so that the recordings for several shapes of input share them."""


def with_steady_operands(schedule: Schedule, inputs: Collection[int]) -> Schedule:
    """Marks these inputs where contractions multiply by them, as far as `PACK_LIMIT` allows."""
    steps, room = list(schedule.steps), PACK_LIMIT.value
    operands_of = functools.cache(_operand_buffers)
    for number, step in enumerate(steps):
        if not isinstance(step, Launch) or not Device[step.device].target.packs_weights:
            continue
        slots = {memory: step.buffers[memory.arg.slot] for memory in step.kernel.buffers}
        found = [memory for memory in operands_of(step.kernel) if slots[memory] in inputs]
        nbytes = sum(schedule.buffers[slots[memory]].nbytes for memory in found)
        if found and nbytes <= room:
            room -= nbytes
            marked = {each: each.replace(arg=each.arg._replace(steady=True)) for each in found}
            stores = UOp.sink(*step.kernel.stores).substitute(marked).src
            steps[number] = step._replace(kernel=dataclasses.replace(step.kernel, stores=stores))
    return dataclasses.replace(schedule, steps=tuple(steps))


def _operand_buffers(kernel: Kernel) -> list[UOp]:
    if not isinstance(product := classify(kernel), Contraction):
        return []
    read = set(UOp.sink(product.a, product.b).toposort())
    return [memory for memory in kernel.buffers if memory in read]


class Preparation(NamedTuple):
    """`fill` takes the buffers of the inputs at `sources`, and then that of the copy."""

    identity: bytes
    sources: tuple[int, ...]
    room: Room
    fill: Callable[[list[Any], Sequence[Scalar]], None]


class PackedWeights:
    """The copies that one recording uses."""

    def __init__(self, preparations: Sequence[Preparation]) -> None:
        self._preparations = preparations
        self._sources = list(dict.fromkeys(at for each in preparations for at in each.sources))
        self._seen: list[object] = []
        self.copies: list[Buffer] = []

    def refresh(self, cells: Sequence[Cell], versions: Sequence[Version]) -> None:
        """Brings the copies up to date with a replay's inputs, which are all computed."""
        states = [_state_of(cells[at], versions[at]) for at in self._sources]
        if states == self._seen:
            return
        state_at, self._seen = dict(zip(self._sources, states, strict=True)), []
        earlier, self.copies = self.copies, []
        for identity, sources, room, fill in self._preparations:
            key = identity, *map(state_at.__getitem__, sources)
            copy = _copies.get(key)
            del earlier[:1]  # if it is stale, its memory can be used again
            if copy is None:
                copy = room.take()
                fill([*[versions[at].buffer for at in sources], copy], ())
                _copies[key] = copy
            self.copies.append(copy)
        self._seen = states


def _state_of(cell: Cell, version: Version) -> object:
    """Equal states mean equal contents. Exported memory may change at any time."""
    return object() if cell.exported else weakref.ref(version)

"""Runs an executable wholly in another library's memory, which that library allocates and frees."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from loomgrad.dtype import Scalar
from loomgrad.errors import DeviceError
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.runtime.executable import Executable
from loomgrad.runtime.launches import formulas_of
from loomgrad.schedule.memory import Block, plan_memory

_ALIGNMENT = 1024
_MOST_STAGES, _LEAST_STAGE_BYTES = 16, 16 << 20
_MANY_OUTPUTS, _EARLY_CUTS = 64, (12, 48, 144)
_MOST_REMEMBERED = 1 << 16


class Stage(NamedTuple):
    """Consecutive launches. Slots number the inputs, then the outputs, then the temporaries."""

    slots: list[int]
    """Those whose addresses `launch` takes, before that of the workspace."""
    sizes: list[int]
    """The bytes of each of those, and of the workspace."""
    new: dict[int, int]
    """What to allocate first: the bytes, by slot."""
    dead: list[int]
    """What may be freed afterwards."""
    parts: list[tuple[int, int]]
    """The offset and size in the workspace of each temporary that no other stage uses."""
    executable: Executable


class _Borrowed(dict[tuple[int, int], Buffer]):
    """Buffers by address and size. A device graph is patched only where they are other objects."""

    def __init__(self, device: str) -> None:
        self.device = device

    def __missing__(self, place: tuple[int, int]) -> Buffer:
        if (handle := Device[self.device].allocator.borrow(*place)) is None:
            raise DeviceError(f"device {self.device} cannot use the memory at {place[0]:#x}")
        if len(self) > _MOST_REMEMBERED:
            self.clear()
        return self.setdefault(place, Buffer.borrow(self.device, place[1], handle, None))


class Borrower:
    """Cuts a run into stages, so that the `released` inputs can be freed along the way.

    The cuts suit the sizes that `scalars` give. The executable has one device and no constants.
    """

    def __init__(
        self, executable: Executable, scalars: Sequence[Scalar], released: Collection[int] = ()
    ) -> None:
        whole = executable.planned
        self.outputs = whole.outputs[: len(executable.schedule.outputs)]
        """The slot of each output. A donated one has that of its input."""
        self._inputs, self._device = whole.inputs, whole.buffers[0].device
        self._sizes = formulas_of([each.nbytes for each in whole.buffers])
        if tables := executable.tables():
            Device[self._device].synchronize()  # they may be read on another stream
        self._uses = [[at for at in step.buffers if at not in tables] for step in whole.steps]
        self._tables = [*tables.values()]
        self._buffers = _Borrowed(self._device)
        self._last = {slot: turn for turn, used in enumerate(self._uses) for slot in used}
        self._kept = {*range(whole.inputs)}.difference(released).union(whole.outputs)
        self._stages: list[tuple[range, list[int], list[int], Executable]] = []
        earlier = {*range(whole.inputs), *whole.outputs}
        for turns in self._cut(self._sizes(scalars), released):
            used = dict.fromkeys(slot for turn in turns for slot in self._uses[turn])
            shared = [slot for slot in used if slot in earlier or self._last[slot] not in turns]
            own = [slot for slot in used if slot not in earlier and self._last[slot] in turns]
            part = executable.part(turns, [*shared, *own, *tables])
            self._stages.append((turns, shared, own, part))
            earlier.update(used)

    def _cut(self, sizes: list[int], released: Collection[int]) -> list[range]:
        freed = [0] * len(self._uses)
        for slot in self._last.keys() & released:
            freed[self._last[slot]] += sizes[slot]
        share = max(sum(freed) // _MOST_STAGES, _LEAST_STAGE_BYTES)
        levels = [total // share for total in itertools.accumulate(freed, initial=0)]
        starts = [at for at in range(1, len(freed)) if levels[at] > levels[at - 1]]
        if len(self.outputs) > _MANY_OUTPUTS:  # the device works while later ones are allocated
            starts = sorted({*starts, *[at for at in _EARLY_CUTS if at < len(freed)]})
        # A result that is most of them, as logits are, can take the earlier workspace's memory.
        new = [slot for slot in self.outputs if slot >= self._inputs]
        least = max(sum(sizes[slot] for slot in new) // 2, _LEAST_STAGE_BYTES)
        for large in (slot for slot in new if sizes[slot] > least and slot in self._last):
            first = next(turn for turn, used in enumerate(self._uses) if large in used)
            starts = sorted({*starts, first} - {0})
        return [*itertools.starmap(range, itertools.pairwise([0, *starts, len(freed)]))]

    def stages(self, scalars: Sequence[Scalar]) -> list[Stage]:
        """The plan for these sizes, which is worth keeping."""
        sizes, made, found = self._sizes(scalars), set(range(self._inputs)), []
        unwritten = [slot for slot in self.outputs if slot not in self._last]
        for turns, shared, own, executable in self._stages:
            new = {slot: sizes[slot] for slot in shared + unwritten if slot not in made}
            made.update(new)
            dead = [x for x in shared if self._last[x] in turns and x not in self._kept]
            parts, workspace = self._workspace(turns, own, sizes)
            needed = [*map(sizes.__getitem__, shared), workspace]
            found.append(Stage(shared, needed, new, dead, parts, executable))
        return found

    def _workspace(
        self, turns: range, own: list[int], sizes: list[int]
    ) -> tuple[list[tuple[int, int]], int]:
        numbers = {slot: at for at, slot in enumerate(own)}
        uses = [[numbers[x] for x in self._uses[turn] if x in numbers] for turn in turns]
        needs = [Block(self._device, sizes[slot]) for slot in own]
        blocks, places = plan_memory(needs, uses, lambda name: Device[name].target)
        offsets, end = list[int](), 0
        for _, nbytes, within in blocks:
            offsets.append(end if within is None else offsets[within[0]] + within[1])
            end += 0 if within else nbytes + -nbytes % _ALIGNMENT
        return [(offsets[at], sizes[slot]) for at, slot in zip(places, own, strict=True)], end

    def launch(
        self, stage: Stage, addresses: list[int], scalars: Sequence[Scalar], stream: Any = None
    ) -> None:
        """With a `stream`, as for `Executable.run`. With none, it waits for the launches."""
        runtime, workspace = Device[self._device].runtime, addresses[-1]
        places = [*zip(addresses[:-1], stage.sizes, strict=False)]
        places += [(workspace + offset, nbytes) for offset, nbytes in stage.parts]
        with engine_lock, nullcontext() if stream is None else runtime.on_stream(stream):
            stage.executable.launch(
                [*map(self._buffers.__getitem__, places), *self._tables], scalars
            )
            if stream is None:
                runtime.synchronize()

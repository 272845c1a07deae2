"""A cheaper replay of a function of its arguments alone, for when Python takes longer than it.

Loops and calls would be a third of that time, so the replay is written out as straight-line code.
Its text has only numbered names; their values are its globals.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence, Set
from types import CodeType
from typing import Any

from loomgrad import settings
from loomgrad.device import engine_lock
from loomgrad.dtype import DType, Scalar, dtypes
from loomgrad.engine.buffer import Room
from loomgrad.engine.executable import Bound
from loomgrad.engine.lineage import origins_of
from loomgrad.engine.replayer import Replayer
from loomgrad.engine.storage import Cell, new_version
from loomgrad.jit.results import Lineages, Result
from loomgrad.uop.args import IndexRange, Shape

_REPLAY = """
def replay(arguments):
    if len(arguments) != count or stamp() != settings or dtypes.default_int is not default_int:
        return None
    if suspects is not None and suspects():
        return None
    {checks}
    with engine_lock:
        {allocations}
        {launch}
    {results}
    return {returned}
"""
_CHECK = """
    place = getattr(arguments[{0}], "_place", None)
    if type(place) is not Cell or place.exported:
        return None
    version{0}, flags = place.version, place.flags
    if (
        (buffer{0} := version{0}.buffer) is None or version{0} in ({earlier})
        or version{0}.shape != shape{0} or version{0}.dtype is not dtype{0}
        or version{0}.device != device{0} or version{0}.checks
        or flags.requires_grad is not requires_grad{0} or flags.is_leaf != is_leaf{0}
    ):
        return None"""
_INDEX_CHECK = """
    if not includes{0}(version{1}.value_range):
        return None"""
_RESULT = """
    version = new_version(dtype{0}, shape{0}, buffer{0}.device, (), buffer{0})
    version.lineage = origins_of(({sources}))
    cell = Cell(version)
    cell.flags.requires_grad = requires_grad{0}
    tensor{0} = tensor_at{0}(cell)"""
_NAMES = {
    "Cell": Cell,
    "dtypes": dtypes,
    "engine_lock": engine_lock,
    "new_version": new_version,
    "origins_of": origins_of,
    "stamp": settings.stamp,
}


class Shortcut:
    """Repeats a replay that read whole tensors, wrote nothing, and returned new ones."""

    replay: Callable[[tuple[Any, ...]], Any]
    """Takes the arguments. Gives the result, or None if this call is not like the last."""

    def __init__(
        self,
        cells: Sequence[Cell],
        replayer: Replayer,
        scalars: Sequence[Scalar],
        lineages: Lineages,
        fresh: Sequence[tuple[DType, Shape]],
        template: Result | Sequence[Result],
        index_ranges: Sequence[tuple[int, IndexRange]],
        suspects: Callable[[], Sequence[object]] | None,
    ) -> None:
        self.stamp, slots = settings.stamp(), replayer.executable.outputs
        self._names: dict[str, Any] = {**_NAMES, "settings": self.stamp, "count": len(cells)}
        self._names |= {"default_int": dtypes.default_int, "container": type(template)}
        self._names["suspects"] = suspects
        results = [template] if isinstance(template, Result) else template
        made = zip(slots, replayer.needs, fresh, results, lineages.sources, strict=True)
        tensors = _listed("tensor{}", slots)
        checks = list(itertools.starmap(self._check, enumerate(cells)))
        for number, (slot, allowed) in enumerate(index_ranges):
            self._name(number, includes=allowed.includes)
            checks.append(_INDEX_CHECK.format(number, slot))
        text = _REPLAY.format(
            checks="".join(checks),
            allocations="; ".join(f"buffer{slot} = take{slot}()" for slot in slots),
            launch=self._launch(replayer, scalars, len(cells) + len(slots)),
            results="".join(itertools.starmap(self._result, made)),
            returned=f"container(({tensors}))" if results is template else tensors.rstrip(", "),
        )
        exec(_compiled(text), self._names)
        self.replay = self._names.pop("replay")  # or it would hold itself, and so its memory

    def _name(self, slot: int, **values: object) -> None:
        self._names |= {f"{name}{slot}": value for name, value in values.items()}

    def _check(self, slot: int, cell: Cell) -> str:
        self._name(slot, shape=cell.shape, dtype=cell.dtype, device=cell.version.device)
        self._name(slot, requires_grad=cell.flags.requires_grad, is_leaf=cell.flags.is_leaf)
        return _CHECK.format(slot, earlier=_listed("version{}", range(slot)))

    def _launch(self, replayer: Replayer, scalars: Sequence[Scalar], given: int) -> str:
        """A single kernel that needs nothing more goes straight to its runtime."""
        run, executable = replayer.launcher(), replayer.executable
        is_alone = len(executable.steps) == 1 and not (scalars or replayer.temporaries)
        if is_alone and run == executable.launch and isinstance(step := executable.steps[0], Bound):
            self._names |= {"launch": step.device.runtime.launch, "function": step.call.function}
            self._names["counted"] = executable.count
            handles = _listed("buffer{}.handle", step.call.buffers)
            return f"launch(function, [{handles}], ()); counted()"
        self._names |= {"run": run, "temporaries": replayer.temporaries, "scalars": scalars}
        return f"run([{_listed('buffer{}', range(given))}*temporaries], scalars)"

    def _result(
        self, slot: int, room: Room, layout: tuple[DType, Shape], result: Result, sources: Set[int]
    ) -> str:
        self._name(slot, take=room.take, dtype=layout[0], shape=layout[1])
        self._name(slot, requires_grad=result.requires_grad, tensor_at=result.kind._at)
        return _RESULT.format(slot, sources=_listed("version{}", sources))


def _listed(form: str, slots: Iterable[int]) -> str:
    return "".join(f"{form.format(slot)}, " for slot in slots)


@functools.lru_cache(maxsize=64)
def _compiled(text: str) -> CodeType:
    return compile(text, "<TinyJit replay>", "exec")

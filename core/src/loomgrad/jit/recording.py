"""One traced call of a function, as a schedule that can run on other tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer
from loomgrad.engine.interrupts import Uninterrupted
from loomgrad.engine.outline import Outline
from loomgrad.engine.plans import plan
from loomgrad.engine.realize import overwrite, realize
from loomgrad.engine.replayer import Replayer
from loomgrad.engine.shards import Sharding, Storage, allocate_run
from loomgrad.engine.storage import Cell, Version
from loomgrad.errors import JitError
from loomgrad.jit.arguments import Arguments, leaves_of, map_leaves, tensors_in
from loomgrad.jit.margins import Margins
from loomgrad.jit.results import Lineages, Rebind, Result, describe, rebuild
from loomgrad.jit.shortcut import Shortcut
from loomgrad.settings import BEAM, JITBEAM, TRAINING, Context
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import Locator, Trace, active_trace
from loomgrad.uop.args import Devices, Size
from loomgrad.uop.node import UOp, toposort
from loomgrad.uop.shapes import map_sizes, tidy


class _Guard(NamedTuple):
    """What must be found for a replay to be right. `cell` is a position among the input cells."""

    locator: Locator
    cell: int | None
    region: UOp | None  # None for an argument, whose region is in the recording's key
    requires_grad: bool | None
    device: Devices | None
    axis: int | None


def record(function: Callable[..., Any], arguments: Arguments) -> tuple[Recording, Any]:
    """Traces `function`, then runs the recording for this call's result."""
    arguments = arguments.with_own_binds()
    recording = Recording(*_trace(function, arguments), arguments)
    with engine_lock:
        return recording, recording.first_run(arguments)


def _trace(function: Callable[..., Any], arguments: Arguments) -> tuple[Trace, Any]:
    trace = Trace()
    aliases = arguments.stand_ins()
    for tensor, alias in aliases.items():
        trace.note_argument(tensor, alias)
    args, kwargs = map_leaves(
        (arguments.args, arguments.kwargs),
        lambda leaf: aliases[leaf] if isinstance(leaf, TensorBase) else leaf,
    )
    token = active_trace.set(trace)
    try:
        result = function(*args, **kwargs)
        for tensor in tensors_in([result, [tensor._grad for tensor in trace.grads_set]]):
            tensor._use()
    finally:
        active_trace.reset(token)
    for leaf in leaves_of(result):
        held = () if isinstance(leaf, TensorBase) else tensors_in(getattr(leaf, "__dict__", ()))
        if any(tensor._born > trace.start for tensor in held):
            raise JitError(
                f"a replay cannot rebuild the {type(leaf).__name__} that the function returns:"
                " return its tensors in tuples, lists, dicts or dataclasses"
            )
    return trace, result


class Recording:
    def __init__(self, trace: Trace, result: Any, arguments: Arguments) -> None:
        self._cells: list[Cell] = list(trace.versions)  # only until the first run
        positions = {cell: position for position, cell in enumerate(self._cells)}
        self._guards = [
            _Guard(locator, None, None, None, None, None)
            if cell is None
            else _Guard(
                locator, positions[cell], region, flag, cell.version.device, cell.version.axis
            )
            for locator, cell, region, flag in trace.inputs
        ]
        self._pinned = trace.pinned
        changed = [cell for cell in self._cells if cell.version is not trace.versions[cell]]
        self._written = [positions[cell] for cell in changed]
        left = [result, [tensor._grad for tensor in trace.grads_set], list(trace.repointed)]
        self._template, fresh = describe([*left, trace.last_call], positions)
        self._effects = list(trace.grads_set.values()), list(trace.repointed.values())
        outline = self._compile(trace, [cell.version for cell in changed], fresh, arguments)
        regions = toposort([tensor._place.region for tensor in tensors_in(left)])
        self._margins = Margins([*outline.numbers, *regions], trace.margins, list(arguments.binds))
        self._is_plain = self._only_makes_tensors(arguments)
        with Uninterrupted():  # nothing has run, so the first replay starts where the trace did
            for cell in changed:
                cell.advance(trace.versions[cell])
                cell.home, cell.partly_written = None, False

    def _compile(
        self, trace: Trace, writes: list[Version], fresh: list[Version], arguments: Arguments
    ) -> Outline:
        outline, starts = Outline(), list(trace.versions.values())
        outline.add([*starts, *writes, *fresh])
        given = {guard.cell for guard in self._guards if isinstance(guard.locator.source, int)}
        with engine_lock, Context(BEAM=JITBEAM.value or BEAM.value):
            into: list[int | None] = [*self._written, *[None] * len(fresh)]
            steady = () if outline.sharded else self._weights(trace, given)
            executable, self._scalars = plan(outline, [*writes, *fresh], into, True, steady)
            self._replayer = Replayer(executable)
        self.kernels = [launch.kernel for launch in executable.launches]
        self._constants = outline.inputs[len(starts) :]
        slots = {bind: slot for slot, bind in enumerate(outline.binds)}
        self._binds = [*arguments.binds, *[bind for _, binds in trace.host_calls for bind in binds]]
        self._bind_slots = [slots.get(bind) for bind in self._binds]
        self._host_calls = [function for function, _ in trace.host_calls]
        self._lineages = Lineages(
            starts, dict(zip(self._written, writes, strict=True)), fresh, given
        )
        self._fresh = [(version.dtype, version.shape) for version in fresh]
        self._shardings = list(map(Sharding.of, [*writes, *fresh])) if outline.sharded else None
        return outline

    def _weights(self, trace: Trace, given: set[int | None]) -> tuple[int, ...]:
        """The captured inputs that are likely to stay as they are. In training, none is."""
        if (
            TRAINING.value
            or trace.grads_set
            or any(self._cells[at].flags.is_parameter for at in self._written)
        ):
            return ()
        changing = given.union(self._written)
        return tuple(
            at for at, cell in enumerate(self._cells) if not (at in changing or cell.exported)
        )

    def match(self, arguments: Arguments) -> list[Cell] | None:
        """The input cells for a replay, unless the inputs differ from those that were recorded."""
        tensors = arguments.tensors
        if self._pinned and any(tensors[at] is not each for at, each in self._pinned.items()):
            return None
        if arguments.binds and not self._margins.hold(arguments.binds):
            return None
        cells: list[Cell] = []
        for (source, of_grad), position, region, requires_grad, device, axis in self._guards:
            tensor: Any = tensors[source] if type(source) is int else source  # Locator.find, inline
            tensor = tensor._grad if of_grad else tensor
            if tensor is None or position is None:
                if tensor is not None or position is not None:
                    return None
                continue
            place = tensor._place
            if region is not None and (
                place.region is not region
                or place.flags.requires_grad is not requires_grad
                or place.cell.version.device != device
                or (type(device) is tuple and place.cell.version.axis != axis)
            ):
                return None
            if position == len(cells):
                cells.append(place.cell)
            elif cells[position] is not place.cell:
                return None
        return cells if len(set(cells)) == len(cells) else None

    def _only_makes_tensors(self, arguments: Arguments) -> bool:
        """Whether it reads only its arguments, and each result is all of a new cell, in order."""
        template, count = self._template[0], len(arguments.tensors)
        results = template if type(template) in (list, tuple) else [template]
        whole = [each.cell for each in results if type(each) is Result and each.region is None]
        return (
            len(self._guards) == count
            and len(whole) == len(results)
            and whole == list(range(count, count + len(self._fresh)))
            and not (self._written or self._binds or self._host_calls or self._constants)
            and not (any(self._effects) or self._pinned or self._shardings)
        )

    def shortcut(self, cells: list[Cell], arguments: Arguments) -> Shortcut | None:
        """A quicker way to repeat a replay, for a function that is called with whole tensors."""
        if not self._is_plain or arguments.kwargs:
            return None
        if [getattr(each, "_place", None) for each in arguments.args] != cells:
            return None
        parts = self._replayer, self._scalars, self._lineages, self._fresh, self._template[0]
        return Shortcut(cells, *parts)

    def first_run(self, arguments: Arguments) -> Any:
        cells, self._cells = self._cells, []
        return self._run(cells, arguments, [bind.src[1].arg for bind in self._binds])

    def replay(self, cells: list[Cell], arguments: Arguments) -> Any:
        values = [bind.src[1].arg for bind in arguments.binds] if arguments.binds else []
        for call in self._host_calls:
            values += call()
        with engine_lock:
            return self._run(cells, arguments, values)

    def _read(self, cells: list[Cell]) -> list[Any]:
        """The inputs' buffers. Each cell is read once, since another thread may queue a write."""
        versions = [cell.version for cell in cells]
        given = [version.buffer for version in versions]
        if None in given:
            realize(versions)
            given = [version.buffer for version in versions]
        if self._replayer.executable.preparations:
            self._replayer.weights.refresh(cells, versions)
        return given

    def _run(self, cells: list[Cell], arguments: Arguments, values: list[Scalar]) -> Any:
        given = self._read(cells)
        scalars, rebind = self._scalars, None
        if values:
            scalars, rebind = list(scalars), functools.partial(self._rebound, values)
            for slot, value in zip(self._bind_slots, values, strict=True):
                if slot is not None:
                    scalars[slot] = value
        for constant in self._constants:
            given.append(constant.buffer)
        outputs, written = self._replayer.executable.outputs, len(self._written)
        buffers, results = allocate_run(self._replayer.allocate, given, outputs, self._shardings)
        changed = [cells[position] for position in self._written] if self._written else []
        for position, (dtype, shape) in enumerate(self._fresh, written):
            shape = map_sizes(shape, rebind) if rebind else shape
            changed.append(Cell(Version.holding(results[position], dtype, shape)))
        lineages = self._lineages.of(cells)
        if written:
            with Uninterrupted():
                self._run_in_place(changed[:written], results, buffers, scalars)
        else:
            self._replayer.run(buffers, scalars)
        for position, lineage in lineages:
            changed[position].version.lineage = lineage
        return self._leave_behind(cells + changed[written:], arguments.tensors, rebind)

    def _run_in_place(
        self, cells: list[Cell], homes: list[Storage], buffers: list[Buffer], scalars: list[Scalar]
    ) -> None:
        replaced = [weakref.ref(cell.version) for cell in cells]
        for cell, home in zip(cells, homes, strict=False):
            cell.advance(Version.holding(home, cell.dtype, cell.shape))
        results = [cell.version for cell in cells]
        # A second Ctrl-C leaves the step half done, and not lost: weights can still be saved.
        overwrite(replaced, results, lambda: self._replayer.run(buffers, scalars), Exception)
        for device in {cell.version.device for cell in cells if cell.exported}:
            Device[device].synchronize()

    def _rebound(self, values: list[Scalar], size: Size) -> Size:
        assert isinstance(size, UOp)
        pairs = zip(self._binds, values, strict=True)
        binds = {
            old: UOp(old.op, old.dtype, (old.src[0], old.const_like(new))) for old, new in pairs
        }
        return tidy(size.substitute(binds))

    def _leave_behind(self, cells: list[Cell], tensors: list[TensorBase], rebind: Rebind) -> Any:
        if not any(self._effects):
            return rebuild(self._template[0], cells, rebind)
        result, grads, replacements, _ = rebuild(self._template, cells, rebind)
        for locator, grad in zip(self._effects[0], grads, strict=True):
            locator.find(tensors).grad = grad  # type: ignore[union-attr]
        for locator, replacement in zip(self._effects[1], replacements, strict=True):
            locator.find(tensors).replace(replacement, allow_shape_mismatch=True)  # type: ignore[union-attr]
        return result

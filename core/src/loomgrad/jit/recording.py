"""One traced call of a function, as a schedule that can run on other tensors."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import DType, Scalar
from loomgrad.engine.executable import Replayer
from loomgrad.engine.lineage import ancestors, origins_of
from loomgrad.engine.outline import Outline
from loomgrad.engine.plans import plan
from loomgrad.engine.realize import overwrite, realize
from loomgrad.engine.storage import Cell, Flags, Version, View
from loomgrad.errors import JitError
from loomgrad.jit.arguments import Arguments, leaves_of, map_leaves, map_region, tensors_in
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.tracing import Locator, Trace, active_trace
from loomgrad.uop.args import Shape, Size
from loomgrad.uop.node import UOp
from loomgrad.uop.shapes import capacity, map_sizes, tidy


class _Guard(NamedTuple):
    """What must be found for a replay to be right. `cell` is a position among the input cells."""

    locator: Locator
    cell: int | None
    region: UOp | None  # None for an argument, whose region is in the recording's key
    requires_grad: bool | None
    device: str | None


class _Fresh(NamedTuple):
    """A cell that each replay makes."""

    slot: int
    dtype: DType
    shape: Shape


class _Result:
    """A tensor that the function left behind, as a view of an input cell or a fresh one."""

    def __init__(self, tensor: TensorBase, cell: int, region: UOp | None) -> None:
        self.kind, self.requires_grad = type(tensor), tensor.requires_grad
        self.cell, self.region = cell, region


def record(function: Callable[..., Any], arguments: Arguments) -> tuple[Recording, Any]:
    """Traces `function`, then runs the recording for this call's result."""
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
            _Guard(locator, None, None, None, None)
            if cell is None
            else _Guard(locator, positions[cell], region, flag, cell.version.device)
            for locator, cell, region, flag in trace.inputs
        ]
        self._pinned = trace.pinned
        changed = [cell for cell in self._cells if cell.version is not trace.versions[cell]]
        self._written = [positions[cell] for cell in changed]
        left = [result, [tensor._grad for tensor in trace.grads_set], list(trace.repointed)]
        self._template, fresh = _describe(left, positions)
        self._effects = list(trace.grads_set.values()), list(trace.repointed.values())
        self._compile(trace, [cell.version for cell in changed], fresh, arguments)
        for cell in changed:  # nothing has run, so the first replay starts where the trace did
            cell.advance(trace.versions[cell])
            cell.home, cell.partly_written = None, False

    def _compile(
        self, trace: Trace, writes: list[Version], fresh: list[Version], arguments: Arguments
    ) -> None:
        outline, starts = Outline(), list(trace.versions.values())
        outline.add([*starts, *writes, *fresh])
        with engine_lock:
            into: list[int | None] = [*self._written, *[None] * len(fresh)]
            executable, self._scalars = plan(outline, [*writes, *fresh], into, exact=True)
            self._replayer = Replayer(executable)
        self.kernels = [launch.kernel for launch in executable.launches]
        self._constants = outline.inputs[len(starts) :]
        slots = {bind: slot for slot, bind in enumerate(outline.binds)}
        self._binds = [*arguments.binds, *[bind for _, binds in trace.host_calls for bind in binds]]
        self._bind_slots = [slots.get(bind) for bind in self._binds]
        self._host_calls = [function for function, _ in trace.host_calls]
        position_of = {version: position for position, version in enumerate(starts)}
        self._depends_on = [
            [position_of[source] for source in sources]
            for sources in ancestors([*writes, *fresh], starts)
        ]
        self._fresh = [
            _Fresh(slot, version.dtype, version.shape)
            for slot, version in zip(executable.schedule.outputs[len(writes) :], fresh, strict=True)
        ]

    def match(self, tensors: Sequence[TensorBase]) -> list[Cell] | None:
        """The input cells for a replay, unless the inputs differ from those that were recorded."""
        if any(tensors[position] is not tensor for position, tensor in self._pinned.items()):
            return None
        cells: list[Cell] = []
        for locator, position, region, requires_grad, device in self._guards:
            tensor = locator.find(tensors)
            if tensor is None or position is None:
                if tensor is not None or position is not None:
                    return None
                continue
            place = tensor._place
            if region is not None and (
                place.region is not region
                or place.flags.requires_grad is not requires_grad
                or place.cell.version.device != device
            ):
                return None
            if position == len(cells):
                cells.append(place.cell)
            elif cells[position] is not place.cell:
                return None
        return cells if len(set(cells)) == len(cells) else None

    def first_run(self, arguments: Arguments) -> Any:
        cells, self._cells = self._cells, []
        return self._run(cells, arguments, [bind.src[1].arg for bind in self._binds])

    def replay(self, cells: list[Cell], arguments: Arguments) -> Any:
        values = [bind.src[1].arg for bind in arguments.binds]
        for call in self._host_calls:
            values += call()
        with engine_lock:
            if pending := [cell.version for cell in cells if cell.version.buffer is None]:
                realize(pending)
                del pending  # it must not count as a reader of what is written
            return self._run(cells, arguments, values)

    def _run(self, cells: list[Cell], arguments: Arguments, values: list[Scalar]) -> Any:
        scalars = list(self._scalars)
        for slot, value in zip(self._bind_slots, values, strict=True):
            if slot is not None:
                scalars[slot] = value

        def rebind(size: Size) -> Size:
            assert isinstance(size, UOp)
            pairs = zip(self._binds, values, strict=True)
            return tidy(
                size.substitute(
                    {old: old.with_src(old.src[0], old.const_like(new)) for old, new in pairs}
                )
            )

        given: list[Any] = [cell.version.buffer for cell in cells] + [
            each.buffer for each in self._constants
        ]
        buffers = self._replayer.allocate(given)
        made = [
            Cell(Version.holding(buffers[slot], dtype, map_sizes(shape, rebind)))
            for slot, dtype, shape in self._fresh
        ]
        lineages = [origins_of([cells[at].version for at in each]) for each in self._depends_on]
        written = [cells[position] for position in self._written]
        replaced = [weakref.ref(cell.version) for cell in written]
        for position, cell in zip(self._written, written, strict=True):
            cell.advance(Version.holding(buffers[position], cell.dtype, cell.shape))
        for cell, lineage in zip(written + made, lineages, strict=True):
            cell.version.lineage = lineage
        results = [cell.version for cell in written]
        overwrite(replaced, results, lambda: self._replayer.run(buffers, scalars))
        for device in {cell.version.device for cell in written if cell.exported}:
            Device[device].synchronize()
        return self._leave_behind(cells + made, arguments.tensors, rebind)

    def _leave_behind(
        self, cells: list[Cell], tensors: list[TensorBase], rebind: Callable[[Size], Size]
    ) -> Any:
        built: dict[_Result, TensorBase] = {}

        def build(leaf: Any) -> Any:
            if not isinstance(leaf, _Result):
                return leaf
            if leaf not in built:
                cell = cells[leaf.cell]
                if leaf.region is None and cell.owner is None:
                    built[leaf] = leaf.kind._at(cell)
                    cell.flags.requires_grad = leaf.requires_grad
                else:
                    region = cell.region if leaf.region is None else map_region(leaf.region, rebind)
                    built[leaf] = leaf.kind._at(view := View(cell, region))
                    if cell.flags.requires_grad is not leaf.requires_grad:
                        view.flags = Flags(leaf.requires_grad)
            return built[leaf]

        result, grads, replacements = map_leaves(self._template, build)
        for locator, grad in zip(self._effects[0], grads, strict=True):
            locator.find(tensors).grad = grad  # type: ignore[union-attr]
        for locator, replacement in zip(self._effects[1], replacements, strict=True):
            locator.find(tensors).replace(replacement, allow_shape_mismatch=True)  # type: ignore[union-attr]
        return result


def _describe(left: Any, inputs: dict[Cell, int]) -> tuple[Any, list[Version]]:
    """`left` with a _Result for each tensor, and the values of the fresh cells that those name."""
    found: dict[TensorBase, None] = dict.fromkeys(tensors_in(left))
    sharing = Counter(tensor._place.cell for tensor in found)
    fresh: dict[Version, int] = {}
    results = {}
    for tensor in found:
        place = tensor._place
        cell, region = place.cell, None if place.region is place.cell.region else place.region
        if cell in inputs:
            results[tensor] = _Result(tensor, inputs[cell], region)
            continue
        version = cell.version
        if (
            region is not None
            and sharing[cell] == 1
            and capacity(place.shape) <= capacity(cell.shape)
        ):
            version, region = place.read(), None  # no one else can see the rest of the cell
        results[tensor] = _Result(
            tensor, len(inputs) + fresh.setdefault(version, len(fresh)), region
        )
    template = map_leaves(
        left, lambda leaf: results[leaf] if isinstance(leaf, TensorBase) else leaf
    )
    return template, list(fresh)

"""One traced call of a function, as a schedule that can run on other tensors."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from loomgrad.device import engine_lock
from loomgrad.dtype import Scalar
from loomgrad.engine.buffer import Buffer
from loomgrad.engine.checks import pending_checks, raise_if_failed
from loomgrad.engine.interrupts import Uninterrupted
from loomgrad.engine.outline import Outline
from loomgrad.engine.plans import plan
from loomgrad.engine.realize import overwrite
from loomgrad.engine.replayer import Replayer
from loomgrad.engine.shards import Sharding, Storage, allocate_run
from loomgrad.engine.sharing import refuse_hidden_aliases, wait_for
from loomgrad.engine.storage import Cell, Version, View, new_version
from loomgrad.engine.value_ranges import range_of
from loomgrad.jit.arguments import Arguments, tensors_in
from loomgrad.jit.inputs import Inputs, TensorGuard
from loomgrad.jit.margins import Margins
from loomgrad.jit.results import Lineages, Rebind, Result, describe, rebuild
from loomgrad.jit.shortcut import Shortcut
from loomgrad.settings import BEAM, JITBEAM, TRAINING, Context
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import check_input
from loomgrad.tensor.tracing import Locator, Successors, Trace
from loomgrad.uop.args import Check, Size
from loomgrad.uop.node import UOp, toposort
from loomgrad.uop.shapes import map_sizes, tidy

_Guard = TensorGuard  # its name in pickles of format 1


class DisturbedError(Exception):
    """Another thread changed or computed tensors while the function used them."""


class Recording:
    """Make it and give it its first run with `engine_lock` held throughout."""

    _stamp: object = None  # of the constants that the packed weights and the lineages are for

    def __init__(
        self,
        trace: Trace,
        result: Any,
        arguments: Arguments,
        binds: dict[UOp, UOp],
        changing: Collection[TensorBase],
    ) -> None:
        """`binds` stood for the arguments' own. The `changing` tensors are new at each call."""
        left = [result, [tensor._grad for tensor in trace.grads_set], list(trace.repointed)]
        for tensor in tensors_in(left[:2]):
            trace.note_use(tensor)
        self._starts = dict(trace.versions)  # only until the first run
        positions = {cell: position for position, cell in enumerate(trace.versions)}
        self._guards = [
            TensorGuard(locator, None, None, None, None, None)
            if cell is None
            else TensorGuard(
                locator, positions[cell], region, flag, cell.version.device, cell.version.axis
            )
            for locator, cell, region, flag in trace.inputs
        ]
        self._pinned = trace.pinned
        self._written = sorted(map(positions.__getitem__, trace.writes))
        self._template, fresh = describe([*left, trace.last_call], positions)
        self._effects = list(trace.grads_set.values()), list(trace.repointed.values())
        self._binds = [*binds.values(), *[bind for _, made in trace.host_calls for bind in made]]
        self._index_ranges = [(positions[cell], each) for cell, each in trace.index_ranges]
        given = {
            guard.cell
            for guard in self._guards
            if isinstance(source := guard.locator.source, int) or source in changing
        }
        self._changing = sorted(at for at in given if at is not None)
        self._inputs = Inputs(self._guards, self._written, self._changing)
        self._ranges = [
            (len(self._written) + at, range_of(version, trace.versions))
            for at, version in enumerate(fresh)
            if version.dtype.is_int and 0 not in version.shape
        ]
        outline = self._compile(trace, fresh, given)
        regions = toposort([tensor._place.region for tensor in tensors_in(left)])
        self._margins = Margins([*outline.numbers, *regions], trace.margins, list(binds.values()))
        self._is_plain = self._only_makes_tensors(arguments)

    def __getstate__(self) -> dict[str, Any]:
        return {
            name: value for name, value in vars(self).items() if name not in ("_inputs", "_stamp")
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        lacked_by_format_1 = dict.fromkeys(("_changing", "_checks", "_index_ranges", "_ranges"), ())
        vars(self).update(lacked_by_format_1 | state)
        self._inputs = Inputs(self._guards, self._written, self._changing)

    def _compile(self, trace: Trace, fresh: list[Version], given: set[int | None]) -> Outline:
        outline, cells, starts = Outline(), list(trace.versions), list(trace.versions.values())
        writes = [cells[position].version for position in self._written]
        outline.add([*starts, *writes, *fresh])
        if _is_disturbed(trace, outline):
            raise DisturbedError
        self._checks, flags = list(outline.flags.values()), outline.add_flags()
        outputs = [*writes, *fresh, *flags]
        with Context(BEAM=JITBEAM.value or BEAM.value):
            into: list[int | None] = [*self._written, *[None] * (len(fresh) + len(flags))]
            steady = () if outline.sharded else self._weights(trace, given)
            executable, self._scalars = plan(outline, outputs, into, True, steady)
            self._replayer = Replayer(executable)
        self.kernels = [launch.kernel for launch in executable.launches]
        self._constants = outline.inputs[len(starts) :]
        slots = {bind: slot for slot, bind in enumerate(outline.binds)}
        self._bind_slots = [slots.get(bind) for bind in self._binds]
        self._host_calls = [function for function, _ in trace.host_calls]
        self._lineages = Lineages(
            starts, dict(zip(self._written, writes, strict=True)), fresh, given
        )
        self._fresh = [(version.dtype, version.shape) for version in fresh]
        self._shardings = list(map(Sharding.of, outputs)) if outline.sharded else None
        return outline

    def _weights(self, trace: Trace, given: set[int | None]) -> tuple[int, ...]:
        """The captured inputs that are likely to stay as they are. In training, none is."""
        if (
            TRAINING.value
            or trace.grads_set
            or any(each.flags.is_parameter for each in trace.writes)
        ):
            return ()
        changing = given.union(self._written)
        return tuple(
            at for at, cell in enumerate(trace.versions) if not (at in changing or cell.exported)
        )

    def captured(self) -> set[TensorBase]:
        """The tensors that it reads, beside the arguments and gradients."""
        locators = [guard.locator for guard in self._guards]
        return {source for source, of_grad in locators if not (of_grad or isinstance(source, int))}

    def capturing(self, successors: Successors) -> Recording:
        """A copy that has captured these tensors instead."""

        def moved(locator: Locator) -> Locator:
            is_given = isinstance(locator.source, int)
            return locator if is_given else locator._replace(source=locator.find((), successors))

        twin = copy.copy(self)
        twin._guards = [guard._replace(locator=moved(guard.locator)) for guard in self._guards]
        twin._effects = list(map(moved, self._effects[0])), list(map(moved, self._effects[1]))
        twin._pinned = {at: successors.get(each, each) for at, each in self._pinned.items()}
        return twin

    def match(self, arguments: Arguments, successors: Successors) -> list[Cell] | None:
        """The input cells for a replay, unless the inputs differ from those that were recorded."""
        tensors = arguments.tensors
        for at, each in self._pinned.items():
            if tensors[at] is not successors.get(each, each):
                return None
        if arguments.binds and not self._margins.hold(arguments.binds):
            return None
        return self._inputs.find(tensors, successors)

    def has_bad_index(self, cells: list[Cell]) -> bool:
        """Whether the host knows that an input has an index which is out of range."""
        for position, allowed in self._index_ranges:
            if allowed.violation(cells[position].version.value_range) is not None:
                return True
        return False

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
            and not (any(self._effects) or self._pinned or self._shardings or self._checks)
        )

    def shortcut(
        self,
        cells: list[Cell],
        arguments: Arguments,
        suspects: Callable[[], Sequence[object]] | None,
    ) -> Shortcut | None:
        """A quicker way to repeat a replay, for a function that is called with whole tensors."""
        if not self._is_plain or arguments.kwargs:
            return None
        if [getattr(each, "_place", None) for each in arguments.args] != cells:
            return None
        parts = self._replayer, self._scalars, self._lineages, self._fresh, self._template[0]
        return Shortcut(cells, *parts, self._index_ranges, suspects)

    def first_run(
        self,
        arguments: Arguments,
        made: Sequence[Any],
        aliases: dict[TensorBase, TensorBase],
        start: int,
    ) -> None:
        """Runs it instead of what was traced. The tensors `made` since `start` get the results."""
        starts, tensors = vars(self).pop("_starts"), arguments.tensors
        cells, values = list(starts), [bind.src[1].arg for bind in self._binds]
        made = [each for each in made if isinstance(each, TensorBase)]

        def release() -> None:
            """Lazy values would count as readers of what the run overwrites."""
            for locator in self._effects[0]:
                locator.find(tensors, {})._grad = None
            for tensor in made:
                if tensor._born > start:
                    tensor._place = Cell(new_version(tensor.dtype, tensor.shape, tensor.device))

        with Uninterrupted():
            for cell in map(cells.__getitem__, self._written):
                cell.advance(starts[cell])
                cell.home, cell.partly_written = None, False
            del starts
            results = tensors_in(self._run(cells, arguments, values, {}, release))
            for tensor, result in zip(made, results, strict=True):
                if tensor._born > start:
                    tensor._settle_in(result._place)
            for tensor, alias in aliases.items():
                alias._settle_in(View(tensor._place, tensor._place.region))

    def replay(self, cells: list[Cell], arguments: Arguments, successors: Successors) -> Any:
        values: list[Any] = arguments.bound_values() if arguments.binds else []
        for call in self._host_calls:
            values += call()
        with engine_lock:
            return self._run(cells, arguments, values, successors)

    def _run(
        self,
        cells: list[Cell],
        arguments: Arguments,
        values: list[Scalar],
        successors: Successors,
        before_writing: Callable[[], None] | None = None,
    ) -> Any:
        given, checked, shared, stamp = self._inputs.read(cells, successors)
        is_as_before, self._stamp = stamp is self._stamp and not self._inputs.has_gradients, None
        if self._replayer.executable.preparations and (shared or not is_as_before):
            self._replayer.weights.refresh(cells, [cell.version for cell in cells])
        flags: list[tuple[Storage, Check]] = []
        for position, allowed in self._index_ranges:
            flags += check_input(cells[position].version, allowed)
        if len(shared) > 1:
            refuse_hidden_aliases(shared, [cells[position] for position in self._written])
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
        lineages = self._lineages.of(cells, is_as_before)
        self._stamp = stamp
        if self._checks:
            flags += zip(results[len(changed) :], self._checks, strict=True)
        checks = pending_checks(flags, checked) if flags or checked else None
        del checked  # or they would count as readers of what the run overwrites
        if written:
            with Uninterrupted():
                if before_writing is not None:
                    before_writing()
                self._run_in_place(changed[:written], results, buffers, scalars)
        else:
            self._replayer.run(buffers, scalars)
        for position, lineage in lineages:
            changed[position].version.lineage = lineage
        for position, known in self._ranges:
            changed[position].version.value_range = known
        for cell in changed if checks else ():
            cell.version.checks = checks
        if shared:
            wait_for(shared)
            for cell in shared:
                raise_if_failed(cell.version)
        return self._leave_behind(cells + changed[written:], arguments.tensors, rebind, successors)

    def _run_in_place(
        self, cells: list[Cell], homes: list[Storage], buffers: list[Buffer], scalars: list[Scalar]
    ) -> None:
        replaced = [weakref.ref(cell.version) for cell in cells]
        for cell, home in zip(cells, homes, strict=False):
            cell.advance(Version.holding(home, cell.dtype, cell.shape))
        results = [cell.version for cell in cells]
        # A second Ctrl-C leaves the step half done, and not lost: weights can still be saved.
        overwrite(replaced, results, lambda: self._replayer.run(buffers, scalars), Exception)

    def _rebound(self, values: list[Scalar], size: Size) -> Size:
        assert isinstance(size, UOp)
        pairs = zip(self._binds, values, strict=True)
        binds = {
            old: UOp(old.op, old.dtype, (old.src[0], old.const_like(new))) for old, new in pairs
        }
        return tidy(size.substitute(binds))

    def _leave_behind(
        self, cells: list[Cell], tensors: list[TensorBase], rebind: Rebind, successors: Successors
    ) -> Any:
        if not any(self._effects):
            return rebuild(self._template[0], cells, rebind)
        result, grads, replacements, _ = rebuild(self._template, cells, rebind)
        for locator, grad in zip(self._effects[0], grads, strict=True):
            locator.find(tensors, successors).grad = grad
        for locator, replacement in zip(self._effects[1], replacements, strict=True):
            locator.find(tensors, successors).replace(replacement, True)  # type: ignore[attr-defined]
        return result


def _is_disturbed(trace: Trace, outline: Outline) -> bool:
    """Whether the traced graph has a value of an input that the function did not give it."""
    for cell, writes in trace.writes.items():
        is_alone = cell.generation == trace.versions[cell].generation + len(writes)
        if not is_alone or any(each.buffer is not None for each in writes):
            return True
    for version in (*outline.inputs, *outline.passed):
        if (place := None if version.place is None else version.place()) is not None:
            start = None if place.cell in trace.writes else trace.versions.get(place.cell)
            if start is not None and version.generation != start.generation:
                return True
    return trace.is_disturbed

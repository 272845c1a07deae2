"""One traced call of a function, as an executable that can run on other tensors."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from loomgrad.dtype import DType, Scalar
from loomgrad.pickling import pickled_as
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.executable import Executable
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.runtime.shards import AnyBuffer
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import check_input
from loomgrad.tensor.jit.arguments import MISMATCH, Arguments
from loomgrad.tensor.jit.inputs import Inputs, TensorGuard, read_values
from loomgrad.tensor.jit.outputs import Output, Provenances, Rebind, is_flat, rebuild
from loomgrad.tensor.jit.shape_guards import ShapeGuards
from loomgrad.tensor.jit.stages import Stage, with_values
from loomgrad.tensor.storage.checks import pending_checks
from loomgrad.tensor.storage.realize import overwrite
from loomgrad.tensor.storage.sharing import begin_sharing, end_sharing
from loomgrad.tensor.storage.versions import Storage, StorageVersion
from loomgrad.tensor.symbolic import has_variable
from loomgrad.tensor.tracing import HostCall, Locator, Successors
from loomgrad.uop.args import Check, IndexRange, Shape, Size, ValueRange
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import env_of, map_sizes, tidy


@pickled_as("recording")
@dataclass(eq=False)
class Recording:
    """Inputs are named by their positions. The outputs are the writes, `fresh` and the flags."""

    executable: Executable
    guards: Sequence[TensorGuard]
    pinned: dict[int, TensorBase]
    """Arguments that the function also reached by another way, and so must stay the same."""
    changing: Sequence[int]
    """The inputs that are other storages at each call."""
    literals: Sequence[AnyBuffer]
    """Further inputs, which the function made from host data."""
    index_ranges: Sequence[tuple[int, IndexRange]]
    """Inputs that serve as indices, which are checked before each run."""
    scalars: list[Scalar]
    binds: Sequence[UOp]
    """The arguments' variables, the symbols, and then the variables of the `host_calls`."""
    bind_slots: Sequence[int | None]
    host_calls: Sequence[HostCall]
    host_sizes: Sequence[Sequence[UOp]]
    stages: Sequence[Stage]
    shape_guards: ShapeGuards
    written: Sequence[int]
    fresh: Sequence[tuple[DType, Shape, ValueRange | None]]
    sources: Sequence[frozenset[int]]
    """For each write and fresh value, the inputs in its provenance."""
    checks: Sequence[Check]
    template: Any
    """The result, the gradients that were set and the replacements, with an Output per tensor."""
    grads_set: Sequence[Locator]
    repointed: Sequence[Locator]

    def __post_init__(self) -> None:
        self.inputs = Inputs(self.guards, self.written, self.changing)
        self.provenances = Provenances(self.sources, self.inputs.varying)
        self.miss = ""
        """Why it last gave `MISMATCH`."""
        self._slots = {bind: slot for slot, bind in enumerate(self.binds)}
        self._formulas: dict[UOp, Formulas | None] = {}
        pairs = zip(self.host_calls, self.host_sizes, strict=True)
        self._host_calls = [(call, sizes and Formulas(sizes, self._slots)) for call, sizes in pairs]
        self._is_flat = is_flat(self.template[0])
        numbers = self.provenances.numbers[len(self.written) :]
        described = zip(self.fresh, numbers, strict=True)
        self.numbered_fresh = [
            (at, *each, n) for at, (each, n) in enumerate(described, len(self.written))
        ]

    def captured(self) -> set[TensorBase]:
        """The tensors that it reads, beside the arguments and gradients."""
        locators = [guard.locator for guard in self.guards]
        return {source for source, of_grad in locators if not (of_grad or isinstance(source, int))}

    def capturing(self, successors: Successors) -> Recording:
        """A copy that has captured these tensors instead."""

        def moved(locator: Locator) -> Locator:
            is_given = isinstance(locator.source, int)
            return locator if is_given else locator._replace(source=locator.find((), successors))

        return replace(
            self,
            guards=[guard._replace(locator=moved(guard.locator)) for guard in self.guards],
            pinned={at: successors.get(each, each) for at, each in self.pinned.items()},
            grads_set=list(map(moved, self.grads_set)),
            repointed=list(map(moved, self.repointed)),
        )

    def replay(
        self, arguments: Arguments, sizes: list[int], successors: Successors, has_body: bool
    ) -> Any:
        """Replays, or gives `MISMATCH`. With `has_body`, a bad index is left to the body."""
        tensors = arguments.tensors
        if self.pinned and not self._has_pinned(tensors, successors):
            return self._missed("an argument that it also reached by another way is another tensor")
        with engine_lock:
            if (found := self.inputs.find(tensors, successors)) is None:
                return self._missed("a captured tensor or a gradient has another form, or alias")
            storages, known = found
            unproved = []
            for position, allowed in self.index_ranges:
                if not allowed.includes(value_range := storages[position].version.value_range):
                    if has_body and allowed.violation(value_range) is not None:
                        return self._missed("an index is out of range")
                    unproved.append((position, allowed))
            inputs = read_values(known, storages, self.inputs.varying)
            values: Any = [*arguments.bound_values(), *sizes] if self.binds else []
            literals = self._run_stages(inputs, values) if self.stages else self.literals
            if literals is None or (values and not (values := self.shape_guards.extended(values))):
                return self._missed("a size is outside what the recording assumed of it")
            for call, formulas in self._host_calls:
                values += call(*formulas(values)) if formulas else call()
            inputs[0].extend(literals)
            return self.run(storages, inputs, known.stamp, unproved, values, tensors, successors)

    def _missed(self, reason: str) -> Any:
        self.miss = reason
        return MISMATCH

    def _run_stages(
        self, inputs: tuple[list[Any], object, list[Storage]], values: list[Scalar]
    ) -> list[AnyBuffer] | None:
        """Adds their sizes to `values`, and gives the literals of this replay."""
        made: dict[AnyBuffer, AnyBuffer] = {}
        begin_sharing(inputs[2], [])
        for stage in self.stages:
            if (size := stage.run(inputs[0], values, made)) is None:
                return None
            values.append(size)
        return [made.get(each, each) for each in self.literals]

    def _has_pinned(self, tensors: Sequence[TensorBase], successors: Successors) -> bool:
        return all(tensors[at] is successors.get(each, each) for at, each in self.pinned.items())

    def run(
        self,
        storages: list[Storage],
        inputs: tuple[list[Any], list[StorageVersion], list[Storage]],
        stamp: object,
        index_ranges: Sequence[tuple[int, IndexRange]],
        values: list[Scalar],
        tensors: Sequence[TensorBase],
        successors: Successors,
        before_writing: Callable[[], None] | None = None,
    ) -> Any:
        """Runs on `storages`, whose `inputs` end with the literals. `values` are for `binds`."""
        given, checked, shared = inputs
        flags: list[tuple[AnyBuffer, Check]] = []
        for position, allowed in index_ranges:
            flags += check_input(storages[position].version, allowed)
        if shared:
            begin_sharing(shared, [storages[position] for position in self.written])
        scalars, rebind = self.scalars, None
        if values:
            scalars = with_values(scalars, self.bind_slots, values)
            rebind = functools.partial(self._rebound, values)
        buffers, results = self.executable.allocate(given, scalars)
        provenances = self.provenances.of(storages, stamp)
        if self.checks:
            flags += zip(results[-len(self.checks) :], self.checks, strict=True)
        checks = pending_checks(flags, checked) if flags or checked else None
        if self.written:
            checked.clear()  # or they would count as readers of what the run overwrites
            with Uninterrupted():
                if before_writing is not None:
                    before_writing()
                self._run_in_place(storages, results, buffers, scalars)
                for position, number in zip(self.written, self.provenances.numbers, strict=False):
                    version = storages[position].version
                    version.provenance = None if number is None else provenances[number]
                    version.checks = checks
        else:
            self.executable.launch(buffers, scalars)
        for position, dtype, shape, value_range, number in self.numbered_fresh:
            shape = map_sizes(shape, rebind) if rebind else shape
            version = StorageVersion.holding(results[position], dtype, shape)
            version.provenance = None if number is None else provenances[number]
            version.checks, version.value_range = checks, value_range
            storages.append(Storage(version))
        if shared:
            end_sharing(shared)
        if self.grads_set or self.repointed:
            return self._leave_behind(storages, tensors, rebind, successors)
        if type(result := self.template[0]) is Output:
            return result.over(storages, rebind)
        if not self._is_flat:
            return rebuild(result, storages, rebind)
        made = []
        for output in result:
            made.append(output.over(storages, rebind))
        return made if type(result) is list else tuple(made)

    def _run_in_place(
        self, inputs: list[Storage], homes: list[Any], buffers: list[Buffer], scalars: list[Scalar]
    ) -> None:
        storages = [inputs[position] for position in self.written]
        replaced = [weakref.ref(storage.version) for storage in storages]
        for storage, home in zip(storages, homes, strict=False):
            storage.advance(StorageVersion.holding(home, storage.dtype, storage.shape))
        results = [storage.version for storage in storages]
        # A second Ctrl-C leaves the step half done, and not lost: weights can still be saved.
        overwrite(replaced, results, lambda: self.executable.launch(buffers, scalars), Exception)

    def _rebound(self, values: list[Scalar], size: Size) -> Size:
        """Symbols become numbers, and a user's variables stay variables."""
        assert isinstance(size, UOp)
        if size not in self._formulas:
            self._formulas[size] = None if has_variable(size) else Formulas([size], self._slots)
        if (formulas := self._formulas[size]) is not None:
            return formulas(values)[0]  # type: ignore[no-any-return]
        binds = {
            old: old.const_like(new) if env_of(old) else old.src[0].bind(new)  # type: ignore[arg-type]
            for old, new in zip(self.binds, values, strict=True)
        }
        return tidy(size.substitute(binds))

    def _leave_behind(
        self,
        storages: list[Storage],
        tensors: Sequence[TensorBase],
        rebind: Rebind,
        successors: Successors,
    ) -> Any:
        result, grads, replacements, _ = rebuild(self.template, storages, rebind)
        for locator, grad in zip(self.grads_set, grads, strict=True):
            locator.find(tensors, successors).grad = grad
        for locator, replacement in zip(self.repointed, replacements, strict=True):
            locator.find(tensors, successors).replace(replacement, True)  # type: ignore[attr-defined]
        return result

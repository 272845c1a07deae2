"""A recording, with the Python state for which it holds and the Python effects that it repeats."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Any, TypeVar

from loomgrad.pickling import loader, reduction
from loomgrad.runtime.device import engine_lock
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.settings import DYNAMIC
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.checks import check_input
from loomgrad.tensor.jit.arguments import MISMATCH, Arguments, added_attributes, surroundings
from loomgrad.tensor.jit.capture import DisturbedError, capture, first_run
from loomgrad.tensor.jit.growing import Growing, Grown
from loomgrad.tensor.jit.python.guards import Guards, Replacements
from loomgrad.tensor.jit.python.observer import Observer
from loomgrad.tensor.jit.python.outcome import Difference, Outcome
from loomgrad.tensor.jit.python.snapshot import Node, Snapshot
from loomgrad.tensor.jit.recording import Recording
from loomgrad.tensor.jit.repeats import repeater
from loomgrad.tensor.jit.resizing import ResizedArguments, SizePattern
from loomgrad.tensor.storage.checks import PendingChecks
from loomgrad.tensor.storage.executables import with_executables
from loomgrad.tensor.storage.size_history import SizeHistory
from loomgrad.tensor.symbolic import with_fixed_numbers
from loomgrad.tensor.tracing import Hazard, Trace, active_trace
from loomgrad.uop.args import SymbolicNumber
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import Line, users_line
from loomgrad.uop.shape_env import ShapeEnv
from loomgrad.uop.shapes import sizes_in

T = TypeVar("T")


@loader("variant")
class Variant:
    """A recording and its guards. An unpickled one has no guards, since it has no function."""

    def __init__(
        self,
        recording: Recording,
        outcome: Outcome | None = None,
        bound_values: list[int] | None = None,
        sizes: SizePattern | None = None,
    ) -> None:
        self.sizes = sizes
        self.recording, self.outcome = recording, outcome
        self.guards: Guards | None = None
        self.growing: Growing | None = None
        self.bound_values = bound_values
        """Those of the variables among the arguments, if it is for these alone."""
        self.carries_state = False
        """Whether it rebinds a tensor that it reads, or needs its arguments' containers."""
        self.miss: tuple[str, Line | None] | None = None
        """Why it last gave `MISMATCH`, and at which line; None if its recording gave that."""

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"recording": self.recording, "outcome": self.outcome}
        return reduction("variant", **fields, bound_values=self.bound_values, sizes=self.sizes)

    def replay(self, arguments: Arguments) -> Any:
        """What the function would return; or `MISMATCH`, having done nothing."""
        if self.bound_values is not None and self.bound_values != arguments.bound_values():
            return self._missed("it takes the value of a variable, which has changed")
        sizes = [] if self.sizes is None else self.sizes.values(arguments.sizes)  # type: ignore[attr-defined]
        if sizes is None:
            return self._missed("a size has changed that was constant, or equal to another")
        guards, outcome = self.guards, self.outcome
        replaced = {} if guards is None else guards.match(arguments.objects)
        if replaced is None:
            return self._missed(f"`{guards.changed}` has changed", guards.failure.line)  # type: ignore[union-attr]
        tensors = _tensors_among(replaced) if replaced else {}
        if self.growing is not None:
            if (more := self.growing.values(tensors)) is None:
                return self._missed("a captured tensor has changed in another size")
            sizes += more
        self.miss = None
        if outcome is None:
            return self.recording.replay(arguments, sizes, tensors, guards is not None)
        with Uninterrupted():
            if (
                made := self.recording.replay(arguments, sizes, tensors, guards is not None)
            ) is MISMATCH:
                return made
            numbered = {guard.number: value for guard, value in replaced.items()}
            return outcome.repeat(made, arguments.tensors, numbered)

    def _missed(self, reason: str, line: Line | None = None) -> Any:
        self.miss = reason, line
        return MISMATCH

    def repeater(self, arguments: Arguments) -> Callable[[Sequence[Any]], Any] | None:
        """A fast path for calls like the one that it has just replayed, if there can be one."""
        suspects = tuple if self.guards is None else self.guards.suspects
        is_plain = not (self.outcome or self.sizes or self.growing or suspects())
        return repeater(self.recording, arguments, suspects) if is_plain else None

    @property
    def failure(self) -> Hazard | None:
        """The Python state that last kept it from matching."""
        return None if self.guards is None else self.guards.failure

    def frozen(self) -> Variant | None:
        """A copy to pickle, for the Python state of this moment; None if there can be none."""
        replaced = {} if self.guards is None else self.guards.match(None)
        if replaced is None or self.carries_state or self.growing:
            return None
        outcome = self.outcome and self.outcome.without_effects()
        for guard, value in replaced.items() if outcome else ():
            if guard.number in outcome.found:  # type: ignore[union-attr]
                outcome.constants[outcome.found[guard.number]] = value  # type: ignore[union-attr]
        recording = self.recording.capturing(_tensors_among(replaced))
        return Variant(recording, outcome, self.bound_values, self.sizes)


def _tensors_among(replaced: Replacements) -> dict[TensorBase, TensorBase]:
    return {guard.value: value for guard, value in replaced.items() if guard.metadata}


def record(
    function: Callable[..., Any],
    arguments: Arguments,
    history: SizeHistory | None,
    last: Variant | None,
) -> tuple[Any, Variant | Hazard | None]:
    """Calls `function`. Also gives its variant, or why it can have none; None if it may later.

    With the `history` of resized arguments, the sizes that have changed are symbolic. So are
    those of captured tensors that have changed since the `last` recording.
    """
    guards = last.guards if last is not None and DYNAMIC.value else None
    grown = Grown(guards.regions(arguments.objects) if guards else ())
    with closing(ShapeEnv()) as env:
        pattern = None
        if history is not None and isinstance(arguments, ResizedArguments):
            arguments.make_symbolic(sizes := history.symbols(env, tuple(arguments.sizes)), env)
            pattern = SizePattern.of(sizes, env)
        try:
            return _record(function, arguments, env, pattern, grown)
        finally:
            grown.leave()


def _record(
    function: Callable[..., Any],
    arguments: Arguments,
    env: ShapeEnv,
    pattern: SizePattern | None,
    grown: Grown,
) -> tuple[Any, Variant | Hazard | None]:
    snapshot, settings = Snapshot(users_line()), surroundings()
    observer, binds = Observer(snapshot), arguments.own_binds()
    flags = [each.requires_grad for each in arguments.tensors]
    trace, aliases = Trace(snapshot.refuse, list(binds.values()), env), arguments.stand_ins()
    trace.may_give_up = pattern is not None
    for tensor, alias in aliases.items():
        trace.note_argument(tensor, alias)
    growing = grown.enter(trace)

    def leave() -> None:
        observer.stop()
        active_trace.set(None)
        grown.leave()
        arguments.swap(_inverse(aliases), _inverse(binds))

    try:
        args, kwargs = arguments.for_function(aliases, binds)
        roots = snapshot.add_roots(function, arguments.objects)
        active_trace.set(trace)
        result = observer.call(function, args, kwargs)
        if surroundings() != settings:
            snapshot.refuse("changes a setting")
        for tensor, alias in aliases.items():
            if snapshot.names.intersection(added := added_attributes(alias)):
                vars(tensor).update(added)
                snapshot.refuse("uses an attribute that was added to a tensor argument")
        difference = Difference(snapshot, list(aliases.values()), flags, result)
        leave()
    except BaseException:  # unlike `finally`, this also serves a Ctrl-C that comes while leaving
        leave()
        raise
    outcome, made = difference.outcome, difference.made
    is_direct = not outcome.has_effects and _is_flat(result, made)
    carried = set(_tensors_under(difference.rebound, snapshot))
    carried.update(growing.tensors if growing else ())
    tensors = [each for each in made if isinstance(each, TensorBase)]
    template = [each.node if isinstance(each, SymbolicNumber) else each for each in made]

    def capture_and_run() -> Recording:
        recording = capture(trace, result if is_direct else template, carried)
        env.close()
        first_run(recording, trace, arguments.tensors, tensors, aliases)
        return recording

    try:
        recording: Recording | None = with_executables(capture_and_run)
    except DisturbedError:
        env.close()
        with engine_lock:
            _check_now(trace)
            trace.finish_plainly(tensors)
        recording = None
    recording = None if env.is_read_late else recording  # as by a plugin's function
    if snapshot.hazard is None:
        result = difference.with_plain_numbers(result, arguments.tensors)
    elif pattern is not None:  # the snapshot stopped at the hazard, so it cannot rebuild objects
        result = with_fixed_numbers(result)
    if recording is None or snapshot.hazard is not None or not difference.is_its_own:
        return result, snapshot.hazard
    variant = Variant(recording, None if is_direct else outcome, sizes=pattern)
    inputs = recording.captured()
    variant.guards, variant.growing = Guards(snapshot, roots, inputs), growing
    for key in variant.guards.of.keys() & map(id, growing.tensors if growing else ()):
        variant.guards.of[key].is_resized = True
    variant.carries_state = bool(carried & inputs) or any(
        node.is_keyed and node.number in outcome.found for node in roots
    )
    if _needs_values(arguments, binds, snapshot, observer):
        variant.bound_values = arguments.bound_values()
    return result, variant


def _check_now(trace: Trace) -> None:
    for storage, allowed in trace.index_ranges:
        for failure in PendingChecks(check_input(trace.versions[storage], allowed), ()).read():
            raise failure.check.error(failure.flag)


def _inverse(mapping: dict[T, T]) -> dict[T, T]:
    return {value: key for key, value in mapping.items()}


def _is_flat(result: Any, made: Sequence[object]) -> bool:
    """Whether the result is a new tensor, or a plain sequence of them, and all that was made."""
    given = result if type(result) in (list, tuple) else [result]
    return list(map(id, given)) == list(map(id, made)) and all(
        isinstance(each, TensorBase) and vars(each).keys() <= {"_impl", "_born"} for each in made
    )


def _tensors_under(nodes: Sequence[Node], snapshot: Snapshot) -> list[TensorBase]:
    seen, pending = set(nodes), list(nodes)
    while pending:
        node = pending.pop()
        held = [*[node.attributes[name] for name in node.read], *node.items]
        found = {snapshot.nodes[id(each)] for each in held if id(each) in snapshot.nodes}
        pending += [each for each in found - seen if each.is_replaceable]
        seen |= found
    return [node.value for node in seen if node.metadata]


def _needs_values(
    arguments: Arguments, binds: dict[UOp, UOp], snapshot: Snapshot, observer: Observer
) -> bool:
    """Whether the function took a variable's value, or has one that equals an untagged argument."""
    if observer.takes_values:
        return bool(binds)
    if not (untagged := {bind for bind, own in binds.items() if bind is own}):
        return False
    return not untagged.isdisjoint(
        observer.bound.union(*map(_nodes_in, snapshot.symbolic_values()))
    )


def _nodes_in(value: UOp) -> set[UOp]:
    """The nodes of a size, or of the sizes in a region."""
    sizes = [value] if value.device is None else []
    for node in toposort(sizes):
        sizes += sizes_in(node)
    return set(toposort(sizes))

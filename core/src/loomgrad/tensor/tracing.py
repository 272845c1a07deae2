"""Traces a function's inputs and side effects while TinyJit records it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeAlias

from loomgrad.errors import JitError
from loomgrad.pickling import pickled_as
from loomgrad.runtime.device import devices_of_fixed_shapes
from loomgrad.tensor.storage.disk import DiskStorage
from loomgrad.tensor.storage.graph_key import GraphKey, needed_sources
from loomgrad.tensor.storage.realize import realize
from loomgrad.tensor.storage.versions import Storage, StorageOrView, StorageVersion, View, clock
from loomgrad.uop import tensors
from loomgrad.uop.args import IndexRange, Shape, Size
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import Line
from loomgrad.uop.shape_env import ShapeEnv
from loomgrad.uop.shapes import broadcast
from loomgrad.uop.simplify import evaluate

if TYPE_CHECKING:
    from loomgrad.tensor.base import TensorBase

Successors: TypeAlias = "Mapping[TensorBase, TensorBase]"
"""For captured tensors, those that the function would now find instead."""

HostCall: TypeAlias = Callable[..., Sequence[int]]

active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


@pickled_as("locator")
class Locator(NamedTuple):
    """Finds a tensor at replay: an argument by position, or a captured one; or else its `.grad`."""

    source: int | TensorBase
    grad: bool = False

    def find(self, arguments: Sequence[TensorBase], successors: Successors) -> TensorBase:
        """The tensor, and never its `.grad`."""
        source = self.source
        return arguments[source] if isinstance(source, int) else successors.get(source, source)


class Hazard(NamedTuple):
    """Why a function is run rather than replayed."""

    action: str
    line: Line


class Input(NamedTuple):
    """A tensor from outside, as the function first found it. With no `storage`, it was absent."""

    locator: Locator
    storage: Storage | None
    region: UOp | None
    requires_grad: bool | None


class Trace:
    def __init__(self, refuse: Callable[[str], None], binds: Sequence[UOp], env: ShapeEnv) -> None:
        self.start = next(clock)
        self.binds, self.env = binds, env
        """The arguments' variables, and the symbols for the sizes that change."""
        self.shapes: dict[UOp, Shape] = {}
        """The symbolic shapes by which the function knows the storages of some arguments."""
        self.stages: list[Any] = []
        self.refuse = refuse
        """Takes what the function does that a replay would not, and has it run at each call."""
        self.arguments: dict[TensorBase, int] = {}
        """The position of each tensor that the caller passed."""
        self.originals: dict[TensorBase, TensorBase] = {}
        """The argument behind each alias that the function was given in its place."""
        self.pinned: dict[int, TensorBase] = {}
        """Arguments that the function also reached by another way, and so must stay the same."""
        self.inputs: list[Input] = []
        self.versions: dict[Storage, StorageVersion] = {}
        """What each input's storage held at the start."""
        self.writes: dict[Storage, list[StorageVersion]] = {}
        """What the function itself wrote to those storages. Other threads may write to them too."""
        self.is_disturbed = False
        """Whether it gave up, or another thread pointed an input elsewhere between two uses."""
        self.may_give_up = False
        """Whether these shapes may be new, so that it may do what only a first call can."""
        self.grads_set: dict[TensorBase, Locator] = {}
        self.repointed: dict[TensorBase, Locator] = {}
        self.host_calls: list[tuple[HostCall, Sequence[UOp], Sequence[UOp]]] = []
        """Calls to make again at each replay, the variables that they bind, and their sizes."""
        self.last_call: TensorBase | None = None
        """The result of the latest plugin's call, which comes after all those before it."""
        self.guarded_sizes: set[UOp] = set()
        """Symbolic sizes that a check found not to be negative. Each gets a shape guard."""
        self.index_ranges: dict[tuple[Storage, IndexRange], None] = {}
        """Inputs that serve whole as indices, which are checked before each run."""
        self._noted: dict[TensorBase, StorageOrView | None] = {}
        self._grads_noted: set[TensorBase] = set()

    def locator_of(self, tensor: TensorBase) -> Locator | None:
        """None for a tensor that the function made."""
        if (original := self.originals.get(tensor, tensor)) in self.arguments:
            return Locator(self.arguments[original])
        return Locator(tensor) if tensor._born < self.start else None

    def note_use(self, tensor: TensorBase) -> None:
        if tensor._born > self.start:
            return
        if tensor not in self._noted:
            self.note_input(Locator(tensor), tensor)
        elif self._noted[tensor] not in (None, tensor._impl):
            self.is_disturbed = True

    def note_input(self, locator: Locator, tensor: TensorBase) -> None:
        impl = self._noted[tensor] = tensor._impl
        self._add(Input(locator, impl.storage, impl.region, impl.flags.requires_grad))
        self.env.pin(self.shapes.get(self.versions[impl.storage], ()))  # seen without its symbols
        if isinstance(impl, View):
            impl.forget()  # a value that it has kept would be taken for a constant

    def forbid(self, action: str) -> NoReturn:
        raise JitError(
            f"cannot {action} while TinyJit is recording, since a replay could not repeat it:"
            " return the tensor and do this outside the function"
        )

    def check_write(self, storage: Storage) -> None:
        """Raises if the function may not write to it."""

    def note_write(self, storage: Storage) -> None:
        if storage in self.versions:
            self.writes.setdefault(storage, []).append(storage.version)

    def finish_plainly(self, results: Sequence[TensorBase]) -> None:
        """Computes what the function would have, had it not been traced."""
        wanted = [*results, self.last_call]
        storages = [*self.writes, *[each._impl.storage for each in wanted if each is not None]]
        realize([storage.version for storage in storages])

    def note_argument(self, tensor: TensorBase, alias: TensorBase) -> None:
        self.arguments[tensor], self.originals[alias] = len(self.arguments), tensor
        self._add(Input(Locator(self.arguments[tensor]), tensor._impl.storage, None, None))
        self._note_symbols(alias._impl)

    def note_resized(self, tensor: TensorBase) -> None:
        """A captured tensor that has symbolic sizes for now, and whose region is guarded apart."""
        impl = self._noted[tensor] = tensor._impl
        self._add(Input(Locator(tensor), impl.storage, None, None))
        self._note_symbols(impl)

    def _note_symbols(self, impl: StorageOrView) -> None:
        """Two ways to see one storage must agree, so this equates their sizes."""
        version, seen = self.versions[impl.storage], toposort([with_symbols(impl.region)])[0].shape
        if (earlier := self.shapes.setdefault(version, seen)) != seen:
            broadcast(earlier, seen)

    def draw(self, device: str, words: Size) -> list[UOp] | None:
        """The random state for the next `words`, unless the host's stream gives it."""
        return None

    def begin_stage(self) -> None:
        """Called before a size that depends on data is computed."""

    def key_of(self, outputs: Sequence[UOp], views: Sequence[UOp] = ()) -> GraphKey:
        """The key of the graph so far. Its first inputs are those of the function."""
        if self.env.symbols:
            nodes = toposort([*outputs, *views], sources=needed_sources)
            self.env.reconcile(nodes, devices_of_fixed_shapes())
        key = GraphKey(self.shapes)
        key.add([*self.versions.values(), *outputs])
        return key

    def _add(self, found: Input) -> None:
        if isinstance(found.storage, DiskStorage):
            refuse_while_recording(f"use a tensor on {found.storage.version.device}", self)
        if found.storage is not None and found.storage not in self.versions:
            self.versions[found.storage] = version = found.storage.version
            with unobserved():
                realize([version])
        self.inputs.append(found)

    def original_of(self, tensor: TensorBase) -> TensorBase:
        """The object that has the `.grad` which the function reaches through `tensor`."""
        if tensor in self.arguments:
            self.pinned[self.arguments[tensor]] = tensor
        self.note_use(tensor)
        return self.originals.get(tensor, tensor)

    def alias_of(self, tensor: TensorBase) -> TensorBase:
        """What stands for `tensor` in the function: itself, unless it is an argument."""
        return list(self.originals)[self.arguments[tensor]] if tensor in self.arguments else tensor

    def note_grad_read(self, tensor: TensorBase) -> None:
        locator = self.locator_of(tensor)
        if locator is None or tensor in self.grads_set or tensor in self._grads_noted:
            return
        self._grads_noted.add(tensor)
        if tensor._grad is None:
            self.inputs.append(Input(Locator(locator.source, True), None, None, None))
        else:
            self.note_input(Locator(locator.source, True), tensor._grad)

    def note_grad_set(self, tensor: TensorBase) -> None:
        if (locator := self.locator_of(tensor)) is not None:
            self.grads_set[tensor] = locator

    def note_repointed(self, tensor: TensorBase) -> None:
        if (locator := self.locator_of(tensor)) is not None:
            if tensor in self.arguments:
                self.pinned[self.arguments[tensor]] = tensor
            self._noted[tensor] = None
            self.repointed[tensor] = locator


def with_symbols(region: UOp) -> UOp:
    """A view of an argument, as one of a storage that has the argument's symbolic shape."""
    marks = [move for move in toposort([region]) if move.tag is not None]
    return region.substitute({each: tensors.empty(each.shape, each.dtype) for each in marks})


@contextmanager
def unobserved() -> Iterator[None]:
    """A backend's code, which may compile in this block, is not the recorded function's."""
    hook = sys.gettrace()
    sys.settrace(None)
    try:
        yield
    finally:
        sys.settrace(hook)


def call_on_host(
    function: HostCall, variables: Sequence[UOp] = (), sizes: Sequence[UOp] = ()
) -> list[UOp]:
    """Binds `variables` to `function(*sizes)`. A recording calls it again at each replay."""
    pairs = zip(variables, function(*map(evaluate, sizes)), strict=True)
    binds = [variable.bind(value).replace(tag=next(clock)) for variable, value in pairs]
    if (trace := active_trace.get()) is not None:
        trace.host_calls.append((function, binds, sizes))
    return binds


def exceeds(size: Size, limit: Size) -> bool:
    """Compares sizes at their bound values. A recording replays only while this stays false."""
    if not isinstance(margin := limit - size, UOp):
        return margin < 0
    if margin.vmin >= 0:
        return False
    if evaluate(margin) < 0:
        return True
    if (trace := active_trace.get()) is not None:
        trace.guarded_sizes.add(margin)
    return False


def refuse_while_recording(action: str, trace: Trace | None = None) -> None:
    if trace is None and (trace := active_trace.get()) is not None and trace.may_give_up:
        trace.is_disturbed = True
        trace.env.close()
    elif trace is not None:
        trace.forbid(action)

"""What a function returned and what it changed, as steps that a replay can repeat."""

from __future__ import annotations

import copy
import types
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from loomgrad.pickling import loader, reduction
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import TENSOR_FIELDS
from loomgrad.tensor.jit.python.bytecode import MUTATION, Access
from loomgrad.tensor.jit.python.objects import (
    MISSING,
    attributes_of,
    can_change_items,
    container_kind,
    delete_attribute,
    entries_of,
    get_attribute,
    is_atom,
    is_native,
    items_of,
    refill,
    same_atom,
    set_attribute,
)
from loomgrad.tensor.jit.python.purity import is_trusted, module_of
from loomgrad.tensor.jit.python.snapshot import Node, Snapshot, metadata_of
from loomgrad.tensor.jit.tiny_jit import TinyJit
from loomgrad.uop.args import SymbolicNumber
from loomgrad.uop.graph import UOp

_WRITES = {Access.WRITE, Access.INCREMENT}


class _Step(NamedTuple):
    """`values[result] = function(*values[operands])`."""

    result: int
    function: Callable[..., Any]
    operands: tuple[int, ...]


class Outcome:
    """A straight-line program over a list of values, which starts out as `constants`."""

    def __init__(self) -> None:
        self.constants: list[Any] = []
        self.made: list[int] = []
        """The slots of the tensors and sizes that the recording gives."""
        self.arguments: list[tuple[int, int]] = []
        """The slots of the call's tensors, each with its position among them."""
        self.found: dict[int, int] = {}
        """The slots of objects that were there before, by their number in the snapshot."""
        self.steps: list[_Step] = []
        self.result = self.result_steps = 0

    def __copy__(self) -> Outcome:
        vars(twin := Outcome()).update(vars(self))
        return twin

    def __reduce__(self) -> tuple[Any, ...]:
        """Only the steps that build a result can be pickled."""
        names = {function: name for name, function in _BUILDERS.items()}
        steps = [(result, names[function], operands) for result, function, operands in self.steps]
        return reduction("outcome", **vars(self) | {"steps": steps})

    def repeat(
        self, made: Sequence[Any], tensors: Sequence[TensorBase], replaced: Mapping[int, Any]
    ) -> Any:
        values = self.constants.copy()
        for slot, value in zip(self.made, made, strict=True):
            values[slot] = value
        for slot, position in self.arguments:
            values[slot] = tensors[position]
        for number in self.found.keys() & replaced.keys():
            values[self.found[number]] = replaced[number]
        for result, function, operands in self.steps:
            values[result] = function(*map(values.__getitem__, operands))
        return values[self.result]

    @property
    def has_effects(self) -> bool:
        return len(self.steps) > self.result_steps

    def without_effects(self) -> Outcome:
        twin = copy.copy(self)
        twin.steps = self.steps[: self.result_steps]
        needed = {self.result, *[slot for step in twin.steps for slot in step.operands]}
        twin.constants = [each if at in needed else None for at, each in enumerate(self.constants)]
        return twin


class Difference:
    """Compares a snapshot with what is there after the function has run, and writes its outcome."""

    def __init__(
        self,
        snapshot: Snapshot,
        aliases: Sequence[TensorBase],
        flags: Sequence[bool | None],
        result: object,
    ) -> None:
        """The `aliases` stood for the tensor arguments, whose `requires_grad` were the `flags`."""
        self.outcome = Outcome()
        self.made: list[TensorBase | UOp | SymbolicNumber] = []
        self.rebound: list[Node] = []
        """The old values of what the function changed."""
        self.is_its_own = True
        """False if something else changed what it read, or it changed what a replay cannot."""
        self._snapshot = snapshot
        self._aliases = {id(alias): position for position, alias in enumerate(aliases)}
        self._slots: dict[int, int] = {}
        self._found: dict[int, object] = {}
        self._kept: list[object] = []  # so that no id is used again
        self._unfilled: deque[object] = deque()
        self.outcome.result = self._slot_of(result)
        self._fill()
        self.outcome.result_steps = len(self.outcome.steps)
        for alias, flag in zip(aliases, flags, strict=True):
            if alias.requires_grad is not flag:
                self._step(setattr, alias, "requires_grad", alias.requires_grad)
        for node in list(snapshot.nodes.values()):
            self._compare(node)
        self._fill()

    def with_plain_numbers(self, result: object, tensors: Sequence[TensorBase]) -> Any:
        """Replaces the symbolic numbers that the function left, by making its changes again."""
        if not any(isinstance(each, SymbolicNumber) for each in self.made):
            return result
        again = copy.copy(self.outcome)
        again.steps = [x._replace(function=_AGAIN.get(x.function, x.function)) for x in again.steps]
        again.constants = again.constants.copy()
        for number, slot in again.found.items():
            again.constants[slot] = self._found[number]
        made = [each.fixed() if isinstance(each, SymbolicNumber) else each for each in self.made]
        return again.repeat(made, tensors, {})

    def _compare(self, node: Node) -> None:
        value, items = node.value, node.items
        if isinstance(value, TensorBase) and node.metadata:
            self.is_its_own &= metadata_of(value)[-1] is node.metadata[-1]
        if node.entries is not None:  # a result that it has just cached has no guard yet
            self.is_its_own &= entries_of(value).keys() == node.entries.keys()
        is_whole = node.items_read or node.is_keyed
        if (
            node.has_attributes
            or node.kind is types.CellType
            or (node.kind is dict and not is_whole)
        ):
            self._compare_attributes(node)
        if not (is_whole or node.is_appended_to) or (node.kind is dict and node.has_attributes):
            return
        if not (can_change_items(value) or (isinstance(value, np.ndarray | bytearray) and items)):
            return
        present = items_of(value)
        if len(present) == len(items) and all(map(_same, items, present)):
            return
        if container_kind(value) is None:
            self._snapshot.refuse(f"writes to the {node.kind.__name__} `{node.name}`", node.line)
        elif not self._snapshot.has(MUTATION):
            self.is_its_own = False
        elif is_whole:
            self.rebound += self._nodes(set(map(id, items)) - set(map(id, present)))
            self._step(refill, value, *present)
        else:
            self._step(list.extend, value, tuple(present[len(items) :]))

    def _compare_attributes(self, node: Node) -> None:
        present = attributes_of(node.value)
        sets_any = node.is_reflected_on
        for name in {**node.attributes, **present}:
            old, new = node.attributes.get(name, MISSING), present.get(name, MISSING)
            if node.metadata and name in TENSOR_FIELDS:
                continue
            accesses = self._snapshot.accesses(node, name)
            if old is new:
                if accesses & _WRITES:  # it may have been set to what it was
                    self._snapshot.guard(node, name)
            elif not (accesses & _WRITES or (sets_any and not isinstance(new, TinyJit))):
                self.is_its_own &= name not in node.read or _same(old, new)
            elif (
                accesses - {Access.CALL} == {Access.INCREMENT}
                and name not in node.read
                and not sets_any
            ):
                self.is_its_own &= type(old) is new.__class__ is int
                self._step(_increment, node.value, name, new - old if self.is_its_own else 0)
            else:
                self.rebound += self._nodes([id(old)] if name in node.read else [])
                if new is MISSING:
                    self._step(delete_attribute, node.value, name)
                else:
                    self._step(set_attribute, node.value, name, new)

    def _nodes(self, keys: Any) -> Iterator[Node]:
        return filter(None, map(self._snapshot.nodes.get, keys))

    def _step(self, function: Callable[..., Any], *operands: object) -> int:
        slots = tuple(map(self._slot_of, operands))
        self.outcome.steps.append(_Step(slot := self._constant(None), function, slots))
        return slot

    def _constant(self, value: object) -> int:
        self.outcome.constants.append(value)
        return len(self.outcome.constants) - 1

    def _slot_of(self, value: Any) -> int:
        if is_atom(value):
            return self._constant(value)
        if id(value) not in self._slots:
            self._kept.append(value)
            self._slots[id(value)] = self._new_slot(value)
        return self._slots[id(value)]

    def _new_slot(self, value: Any) -> int:
        outcome, kind = self.outcome, container_kind(value)
        if (position := self._aliases.get(id(value))) is not None:
            outcome.arguments.append((slot := self._constant(None), position))
        elif (node := self._snapshot.nodes.get(id(value))) is not None:
            self._found[node.number] = value
            outcome.found[node.number] = slot = self._constant(None if node.is_keyed else value)
        elif isinstance(value, TensorBase | SymbolicNumber) or (
            type(value) is UOp and value.device is None
        ):
            self.made.append(value)
            outcome.made.append(slot := self._constant(None))
            self._unfilled += [value] * isinstance(value, TensorBase)
        elif (
            isinstance(value, np.ndarray) and not value.dtype.hasobject and not self._is_view(value)
        ):
            slot = self._step(copy.copy, _Constant(value.copy()))
        elif isinstance(value, _Constant):
            slot = self._constant(value.value)
        elif isinstance(value, type) or (
            is_trusted(module_of(value)) and not isinstance(value, UOp | np.ndarray | tuple)
        ):
            slot = self._constant(value)
        elif kind in (tuple, frozenset):
            slot = self._step(_immutable, type(value), *items_of(value))
            self._unfilled.append(value)
        elif (base := _allocator_of(type(value))) is not None:
            slot = self._step(_empty, base, type(value), value.maxlen if base is deque else None)
            self._unfilled.append(value)
        else:
            self._snapshot.refuse(f"leaves a new {type(value).__name__}, which cannot be rebuilt")
            slot = self._constant(None)
        return slot

    def _is_view(self, array: np.ndarray[Any, Any]) -> bool:
        """Whether it shares memory with an array that was there before."""
        older = (node.value for node in self._snapshot.nodes.values())
        return any(
            np.may_share_memory(array, each) for each in older if isinstance(each, np.ndarray)
        )

    def _fill(self) -> None:
        """New objects get their contents once they all exist, since they may hold each other."""
        while self._unfilled:
            value = self._unfilled.popleft()
            if container_kind(value) not in (None, tuple, frozenset):
                self._step(refill, value, *items_of(value))
            for name, each in {} if type(value) is dict else attributes_of(value).items():
                if each is not MISSING and not _is_made_by_replay(value, name):
                    self._step(set_attribute, value, name, each)


class _Constant(NamedTuple):
    value: object


def _is_made_by_replay(value: object, name: str) -> bool:
    """Of a new tensor's fields, only a leaf's gradient is kept: others would cost memory."""
    if not isinstance(value, TensorBase) or name not in TENSOR_FIELDS:
        return False
    return name != "_grad" or not value._impl.flags.is_leaf


def _same(old: object, new: object) -> bool:
    return old is new or (is_atom(old) and same_atom(old, new))


def _allocator_of(kind: type) -> type | None:
    """The native class whose `__new__` gives an empty instance, if that hides no state."""
    base = next(each for each in kind.__mro__ if is_native(each) and each.__module__ != "typing")
    known = base in (object, types.SimpleNamespace) or base.__module__ == "collections"
    return base if known or base in (dict, list, set) else None


def _empty(base: Any, kind: type, maxlen: int | None) -> object:
    value = base.__new__(kind)
    if maxlen is not None:
        deque.__init__(value, (), maxlen)
    return value


def _immutable(kind: type, *items: object) -> object:
    base: Any = tuple if issubclass(kind, tuple) else frozenset
    return base.__new__(kind, items)


def _increment(holder: object, name: str, amount: int) -> None:
    old = get_attribute(holder, name)
    set_attribute(holder, name, (getattr(holder, name) if old is MISSING else old) + amount)


def _replace_tail(value: list[Any], items: Sequence[Any]) -> None:
    value[len(value) - len(items) :] = items


_AGAIN: dict[Any, Callable[..., None]] = {
    _increment: lambda holder, name, _: _increment(holder, name, 0),
    list.extend: _replace_tail,
}
_BUILDERS: dict[str, Callable[..., Any]] = {
    "copy": copy.copy,
    "immutable": _immutable,
    "empty": _empty,
    "refill": refill,
    "set attribute": set_attribute,
}


@loader("outcome")
def _restored(steps: Sequence[Any], **fields: Any) -> Outcome:
    vars(outcome := Outcome()).update(fields)
    outcome.steps = [_Step(result, _BUILDERS[name], operands) for result, name, operands in steps]
    return outcome

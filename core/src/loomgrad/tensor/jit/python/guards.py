"""Checks that the Python state which a recording read is still as it was."""

from __future__ import annotations

import itertools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from operator import attrgetter, is_not
from typing import Any, TypeAlias, cast

import numpy as np

from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import TENSOR_FIELDS
from loomgrad.tensor.jit.python.bytecode import MISSING_ATTRIBUTE, Scope
from loomgrad.tensor.jit.python.objects import (
    MISSING,
    can_change_items,
    entries_of,
    get_attribute,
    holds_entries,
    holds_items,
    is_native,
    items_of,
    members_of,
    namespace_of,
    same_atom,
)
from loomgrad.tensor.jit.python.snapshot import Node, Snapshot, metadata_of
from loomgrad.tensor.tracing import Hazard
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Line

Replacements: TypeAlias = "dict[Guard, Any]"
"""The objects that now stand where others of the same contents stood at the recording."""
_Probe: TypeAlias = tuple[Callable[..., object], tuple[Any, ...], object]

_METADATA = [
    attrgetter(f"_impl.{path}")
    for path in ("region", "storage.version.device", "flags.requires_grad")
]


class Guard:
    """What one object must hold. Each expected value is an atom, or the guard of an object."""

    def __init__(self, node: Node) -> None:
        self.value, self.kind, self.number = node.value, node.kind, node.number
        self.name, self.line, self.lines = node.name, node.line, node.read
        self.metadata, self.references = node.metadata, node.references
        self.is_replaceable = node.is_replaceable and not (node.is_keyed and node.references > 1)
        self.is_resized = False
        """Whether it is of a tensor whose region the recording guards."""
        self.attributes: dict[Any, Any] = {}
        self.items: list[Any] | None = None
        self.keys = list(node.entries or ())
        """Those of the `items`, for a cached function."""
        self.absent: Any = ()
        """Attributes that it must not gain."""


class _Anything:
    def __init__(self, but: Collection[Any]) -> None:
        self._but = {*but, "__slotnames__", "__annotations__"}  # which Python adds on demand

    def __contains__(self, name: object) -> bool:
        return name not in self._but


class _ChangedError(Exception):
    def __init__(self, name: object, line: Line) -> None:
        self.name = name
        self.hazard = Hazard(f"reads `{name}`, which keeps changing", line)


class Guards:
    """Probes in C find the few objects that may differ, and only those are compared in Python.

    An object may be replaced by one with the same contents, if all references to it are.
    """

    def __init__(self, snapshot: Snapshot, roots: list[Node], inputs: Collection[object]) -> None:
        """The recording itself guards its `inputs`. `roots` are the objects in the arguments."""
        self.of = {key: Guard(node) for key, node in snapshot.nodes.items()}
        """By the `id` of its object."""
        self._roots = [self.of[id(node.value)] for node in roots]
        rows: dict[Callable[..., object], list[tuple[Any, ...]]] = defaultdict(list)
        self._unprobed: list[Guard] = []
        for key, node in snapshot.nodes.items():
            self._expect(guard := self.of[key], node, snapshot)
            if node.is_keyed and node.references == 1:
                guard.value = MISSING  # or it would keep a batch alive
                continue
            for probe in _probes(node, guard, node.metadata is not None and node.value in inputs):
                if probe is None:
                    self._unprobed.append(guard)
                else:
                    rows[probe[0]].append((guard, probe[2], *probe[1]))
        columns = {read: list(zip(*each, strict=True)) for read, each in rows.items()}
        self._probes = [(read, each[0], each[1], each[2:]) for read, each in columns.items()]
        self._known = {key: guard for key, guard in self.of.items() if guard.value is not MISSING}
        self.failure: Hazard | None = None
        """Why the latest match failed."""
        self.changed: object = None
        """The name of what differed then."""

    def _expect(self, guard: Guard, node: Node, snapshot: Snapshot) -> None:
        def expected(value: object) -> object:
            return self.of.get(id(value), value)

        guard.attributes = {name: expected(node.attributes[name]) for name in node.read}
        if node.items_read and (node.items or node.is_replaceable):
            guard.items = list(map(expected, node.items))
        if not node.is_keyed:
            guard.absent = _absent(node, snapshot)

    def suspects(self) -> list[Guard]:
        """The guards that may fail. Mostly there are none, and a replay checks nothing more."""
        found = self._unprobed
        try:
            for read, guards, expected, arguments in self._probes:
                if any(map(is_not, map(read, *arguments), expected)):
                    differ = map(is_not, map(read, *arguments), expected)
                    found = [*found, *itertools.compress(guards, differ)]
        except ValueError:  # a closure's variable has been deleted
            return list(self._known.values())
        return found

    def match(
        self, objects: Sequence[object] | None, any_shape: bool = False
    ) -> Replacements | None:
        """None if the state differs. `objects` are those in the arguments of a call, if any."""
        suspects = self.suspects()
        if not suspects and not objects:
            return {}
        comparison = _Comparison(any_shape)
        try:
            for guard, value in zip(self._roots, objects or (), strict=False):
                comparison.meet(guard, value, guard.name, guard.line)
            for guard in sorted(
                set(suspects), key=attrgetter("number")
            ):  # holders before what they hold
                if guard not in comparison.replaced:
                    comparison.compare(guard, guard.value)
            comparison.check_aliasing(self._known)
        except _ChangedError as changed:
            self.failure, self.changed = changed.hazard, changed.name
            return None
        return comparison.replaced

    def regions(self, objects: Sequence[object]) -> list[tuple[UOp, TensorBase]]:
        """If nothing else differs: each tensor's region, and the tensor now in its place."""
        if (replaced := self.match(objects, any_shape=True)) is None:
            return []
        found = [(each.metadata, replaced.get(each, each.value)) for each in self._known.values()]
        return [(cast(UOp, metadata[0]), tensor) for metadata, tensor in found if metadata]


class _Comparison:
    def __init__(self, any_shape: bool) -> None:
        self._any_shape = any_shape
        self.replaced: Replacements = {}
        self._references: Counter[Guard] = Counter()

    def meet(self, expected: Any, value: object, name: object, line: Line) -> None:
        if type(expected) is not Guard:
            if not same_atom(expected, value):
                raise _ChangedError(name, line)
        elif value is not expected.value:
            self._references[expected] += 1
            is_first = expected not in self.replaced
            if (
                not expected.is_replaceable
                or self.replaced.setdefault(expected, value) is not value
            ):
                raise _ChangedError(name, line)
            if is_first:
                self.compare(expected, value)

    def compare(self, guard: Guard, value: Any) -> None:
        first = int(self._any_shape or guard.is_resized)  # the region comes first
        if type(value) is not guard.kind or (
            guard.metadata and guard.metadata[first:] != metadata_of(value)[first:]
        ):
            raise _ChangedError(guard.name, guard.line)
        for name, expected in guard.attributes.items():
            label = guard.name if guard.kind is types.CellType else name
            self.meet(expected, get_attribute(value, name), label, guard.lines[name])
        if guard.items is not None:
            items = items_of(value)
            if guard.keys:
                items = list(map(entries_of(value).get, guard.keys, itertools.repeat(MISSING)))
            if len(items) != len(guard.items):
                raise _ChangedError(guard.name, guard.line)
            for expected, item in zip(guard.items, items, strict=True):
                self.meet(expected, item, guard.name, guard.line)
        for name in filter(
            guard.absent.__contains__, list(namespace_of(value) if guard.absent else ())
        ):
            raise _ChangedError(name, guard.line)

    def check_aliasing(self, known: dict[int, Guard]) -> None:
        """Checks that objects alias each other exactly as they did when recorded."""
        seen = set()
        for guard, value in self.replaced.items():
            rival = known.get(id(value))
            is_taken = id(value) in seen or (rival is not None and rival not in self.replaced)
            if is_taken or self._references[guard] != guard.references:
                raise _ChangedError(guard.name, guard.line)
            seen.add(id(value))


def _absent(node: Node, snapshot: Snapshot) -> Any:
    """The names whose absence the function may have relied on."""
    names = set(node.accesses)
    if node.has_attributes and node.metadata is None:
        if isinstance(node.value, type) or (node.is_reflected_on and node.kind is not dict):
            return _Anything(but=node.attributes)
        inherited = set[str]().union(*map(vars, node.kind.__mro__[:-1]))
        asks = snapshot.has(MISSING_ATTRIBUTE) or "__getattr__" in inherited
        used = {name for scope, name in snapshot.uses if scope is Scope.ATTRIBUTE}
        names |= used if asks else used & inherited
    return frozenset(names - node.attributes.keys())


def _probes(node: Node, guard: Guard, is_input: bool) -> Iterator[_Probe | None]:
    """Calls whose results stay the same objects while `guard` holds; None if there are none."""
    value, kind = node.value, node.kind
    for name in node.read:
        if kind is dict or isinstance(value, type):
            namespace = namespace_of(value)
            yield type(namespace).get, (namespace, name, MISSING), node.attributes[name]
        elif _is_plain_attribute(value, name):
            yield getattr, (value, name, MISSING), node.attributes[name]
        else:
            yield get_attribute, (value, name), node.attributes[name]
    if kind is dict and not node.has_attributes:  # globals come and go all the time
        yield from ((dict.get, (value, name, MISSING), MISSING) for name in guard.absent)
    elif guard.absent and (kind is dict or kind.__dictoffset__):
        size, namespace = len(node.attributes.keys() - members_of(value)), namespace_of(value)
        if node.metadata is not None:  # the snapshot leaves a tensor's own fields out
            size += len(namespace.keys() & TENSOR_FIELDS)
        # Python has one object for each small integer.
        yield (len, (namespace,), size) if size <= 256 else (_has_size, (namespace, size), True)
    if isinstance(value, TensorBase):
        for read, expected in zip(_METADATA, () if is_input else node.metadata or (), strict=False):
            yield read, (value,), expected
    elif node.entries and value.cache_info().maxsize is None:
        cache = entries_of(value)
        yield from ((dict.get, (cache, key, MISSING), each) for key, each in node.entries.items())
    elif node.entries:
        yield holds_entries, (value, node.entries), True
    elif guard.items is not None and isinstance(value, np.ndarray | bytearray):
        yield None
    elif guard.items is not None and can_change_items(value):
        yield holds_items, (value, node.items), True
    if node.has_attributes and node.metadata is None and not is_native(kind):
        yield type, (value,), kind


def _has_size(namespace: Collection[Any], size: int) -> bool:
    return len(namespace) == size


def _is_plain_attribute(value: object, name: str) -> bool:
    """Whether `getattr` finds what the object itself holds, and runs no code of the user's."""
    inherited = [vars(base) for base in type(value).__mro__[:-1]]
    if any(isinstance(each.get("__getattribute__"), types.FunctionType) for each in inherited):
        return False
    return name in members_of(value) or not any(
        hasattr(each.get(name), "__set__") for each in inherited
    )

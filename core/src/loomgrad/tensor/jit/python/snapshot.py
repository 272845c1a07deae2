"""The initial state of the objects that a function can reach by the names it has used so far."""

from __future__ import annotations

import enum
import operator
import sys
import types
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from loomgrad.settings import Setting
from loomgrad.tensor import Tensor
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import TENSOR_FIELDS, is_keyed
from loomgrad.tensor.jit.python.bytecode import ANY_ATTRIBUTE, Access, Scope, Use
from loomgrad.tensor.jit.python.objects import (
    CACHED_FUNCTION,
    CONTAINERS,
    MISSING,
    WRAPPERS,
    attributes_of,
    entries_of,
    is_atom,
    is_native,
    is_native_record,
    items_of,
    members_of,
)
from loomgrad.tensor.jit.python.purity import (
    hazard_of,
    is_inert,
    is_standard,
    is_trusted,
    module_of,
    reads_attributes,
)
from loomgrad.tensor.jit.tiny_jit import TinyJit
from loomgrad.tensor.partitions import Partitioned
from loomgrad.tensor.tile_kernels import Kernel
from loomgrad.tensor.tracing import Hazard
from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import Line

# Past these, checking the guards would take longer than the function's own Python.
_MOST_VALUES = 200_000
_MOST_ARRAY_BYTES = 16 << 20

# The core's objects are trusted, but for these attributes.
_GUARDED = {TinyJit: ["fxn"], Setting: ["value"], Kernel: ["function", "vjp"]}


class Node:
    """One object. `name` is that of the attribute or variable by which it was first reached."""

    def __init__(self, value: Any, number: int, name: object, line: Line) -> None:
        self.value, self.kind, self.number, self.name = value, type(value), number, name
        self.line = line
        self.attributes: dict[Any, Any] = {}
        self.items: Sequence[Any] = ()
        self.entries: dict[Any, Any] | None = None
        """Those of a cached function, whose results are its `items`."""
        self.metadata = metadata_of(value) if isinstance(value, TensorBase) else None
        self.read: dict[Any, Line] = {}
        """The attributes that were followed."""
        self.items_read = self.is_appended_to = False
        self.accesses: dict[Any, set[Access]] = defaultdict(set)
        """Those that are known to be of this object, unlike the uses of attributes."""
        self.references = 0
        self.has_attributes = self.is_reflected_on = self.is_inspected = False
        self.is_replaceable = False
        """Whether another object with the same contents would do as well."""
        self.is_keyed = False
        """Whether it is an argument whose contents are in the recording's key."""


def metadata_of(tensor: TensorBase) -> tuple[object, ...]:
    """All that Python can learn of a tensor without reading it."""
    impl = tensor._impl
    return impl.region, impl.storage.version.device, impl.flags.requires_grad


def _is_watched(kind: type) -> bool:
    """Whether a class is guarded. `Tensor` is: programs add to it, and it inherits its methods."""
    return kind is Tensor or not (is_trusted(kind.__module__) or is_native(kind))


class Snapshot:
    """It grows with each use of a name, before the line that has it runs."""

    def __init__(self, line: Line) -> None:
        self.line = line
        """The latest line of the user's own."""
        self.nodes: dict[int, Node] = {}
        self.uses: dict[tuple[Scope, str], set[Use]] = defaultdict(set)
        self.names: set[str] = set()
        """Those of all uses, whether or not their owners were known."""
        self.codes: set[types.CodeType] = set()
        """Those of the functions among the nodes."""
        self.hazard: Hazard | None = None
        self._holders: dict[tuple[Scope, str], list[Node]] = defaultdict(list)
        self._work: deque[tuple[Any, ...]] = deque()  # since chains of objects can be long
        self._values = self._array_bytes = 0
        self._has_records = False

    def refuse(self, action: str, line: Line | None = None) -> None:
        self.hazard = self.hazard or Hazard(action, line or self.line)

    def has(self, use: Use) -> bool:
        return use in self.uses.get(use[:2], ())

    def accesses(self, node: Node, name: Any) -> set[Access]:
        """How the function may have used an attribute of `node`."""
        found = set(node.accesses.get(name, ()))
        if node.has_attributes:
            uses = self.uses.get((Scope.ATTRIBUTE, name), ())
            found.update(use.access for use in uses if use.key is None)
        return found

    def add_roots(self, function: object, objects: Sequence[object]) -> list[Node]:
        """Gives the nodes of the `objects`, which are those in the arguments."""
        roots = [self._node(each, "an argument", is_keyed(each)) for each in objects]
        self._work += [(self._open, node) for node in roots]
        self._follow(function, "the function")
        self._finish()
        return roots

    def guard(self, node: Node, name: Any) -> None:
        """Guards which object an attribute holds, but nothing in that object."""
        value = node.attributes[name]
        if name in node.read or self._is_in_key(node) or value is MISSING:
            return
        node.read[name] = self.line
        if not is_atom(value):
            bare = Node(value, len(self.nodes), name, self.line)
            bare.is_replaceable = bare.metadata is not None
            self.nodes.setdefault(id(value), bare).references += 1

    def note(self, use: Use, frame: types.FrameType) -> None:
        if use.scope is Scope.GLOBAL:
            self._use(self._node(frame.f_globals, "the globals"), use.name, use)
            if use.name not in frame.f_globals and use.name in frame.f_builtins:
                self._check(frame.f_builtins[use.name])
        elif use.scope is Scope.MODULE:
            package = frame.f_globals.get("__package__")
            for name in (use.name, use.name.partition(".")[0], f"{package}.{use.name}".rstrip(".")):
                self._follow(sys.modules.get(name), name)
        else:
            self._note_by_name(use)
        self._finish()

    def note_attribute(self, owner: object, use: Use) -> None:
        """The use is known to be of this object, and so of its classes, and of no other."""
        self.names.add(use.name)
        if isinstance(owner, types.ModuleType):
            owner = vars(owner)
        elif type(owner) is dict:
            return
        classes = [*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__]
        for holder in (owner, *filter(_is_watched, classes)):
            if holder is not owner and id(holder) not in self.nodes:
                self._follow(holder, cast(type, holder).__name__)
            if (node := self.nodes.get(id(holder))) is not None and node.has_attributes:
                self._use_by_name(node, use)
        self._finish()

    def note_inspected(self, value: object) -> None:
        """A line may compare or format this value of a local variable or of a call."""
        if self._has_records:
            self._inspect(value, set())
            self._finish()

    def _inspect(self, value: object, seen: set[int]) -> None:
        """Reads every attribute of the native records that `value` is or holds."""
        is_record, node = is_native_record(value), self.nodes.get(id(value))
        if not (is_record or isinstance(value, CONTAINERS + WRAPPERS)):
            return
        if id(value) in seen or (node is not None and node.is_inspected):
            return
        seen.add(id(value))
        if node is not None:
            node.is_inspected = True
            self._open(node)
            if is_record and not node.is_keyed:
                self._use_by_name(node, ANY_ATTRIBUTE)
        held = attributes_of(value).values() if is_record else items_of(value)
        self._work += [(self._inspect, each, seen) for each in held if not is_atom(each)]

    def _note_by_name(self, use: Use) -> None:
        if not self.has(use):
            self.names.add(use.name)
            self.uses[use[:2]].add(use)
            for node in list(self._holders[use[:2]]):
                self._use_by_name(node, use)
            if use.scope is Scope.ATTRIBUTE and id(Tensor) not in self.nodes:
                self._follow(Tensor, "Tensor")

    def _finish(self) -> None:
        while self._work and self.hazard is None:
            step, *arguments = self._work.popleft()
            step(*arguments)
            if self._values > _MOST_VALUES:
                self.refuse(f"reaches over {_MOST_VALUES:,} Python values")

    def _check(self, value: object) -> None:
        if (action := hazard_of(value)) is not None:
            self.refuse(action)

    def _use_by_name(self, node: Node, use: Use) -> None:
        if use.name != ANY_ATTRIBUTE.name:
            self._use(node, "cell_contents" if use.scope is Scope.CELL else use.name, use)
        elif not node.is_reflected_on:
            node.is_reflected_on = True
            for name, value in node.attributes.items():
                is_code = callable(value) or isinstance(value, types.ModuleType)
                is_special = str(name).startswith("__") and str(name).endswith("__")
                if not (is_special or (is_code and node.kind is dict)):
                    self._use(node, name, Use(Scope.ATTRIBUTE, name))

    def _use(self, node: Node, name: Any, use: Use) -> None:
        value = node.attributes.get(name, MISSING)
        access = Access.READ if use.key is not None else use.access
        node.accesses[name].add(access)
        if (
            access is Access.WRITE
            or (access is Access.INCREMENT and type(value) is int)
            or (access is Access.CALL and is_atom(value))
            or (child := self._read(node, name)) is None
        ):
            return
        if use.key is not None and child.kind is dict:
            self._work.append((self._use, child, use.key, use._replace(key=None)))
        elif access in (Access.APPEND, Access.INCREMENT) and child.kind is list:
            child.is_appended_to = True
        else:
            self._work.append((self._open, child))
            if use.access is Access.INSPECT:
                self._work.append((self._inspect, child.value, set()))
            if reads_attributes(child.value):
                self._note_by_name(ANY_ATTRIBUTE)

    def _is_in_key(self, node: Node) -> bool:
        """Whether its attributes are in the recording's key. Of a container, only the items are."""
        return node.is_keyed and (node.kind is dict or not isinstance(node.value, CONTAINERS))

    def _read(self, node: Node, name: Any) -> Node | None:
        """Makes an attribute's value part of what is guarded, but not yet that value's items."""
        if name not in node.attributes or self._is_in_key(node):
            return None
        value = node.attributes[name]
        if name in node.read:
            return self.nodes.get(id(value))
        node.read[name] = self.line
        self._values += 1
        label = node.name if node.kind is types.CellType else name
        return None if value is MISSING or is_atom(value) else self._node(value, label)

    def _follow(self, value: object, name: object) -> None:
        if not is_atom(value):
            self._work.append((self._open, self._node(value, name)))

    def _open(self, node: Node) -> None:
        if node.items_read or node.is_keyed:
            return
        node.items_read = True
        self._values += len(node.items)
        for item in node.items if self._values <= _MOST_VALUES else ():
            self._follow(item, node.name)

    def _node(self, value: Any, name: object, is_keyed: bool = False) -> Node:
        if (node := self.nodes.get(id(value))) is None:
            node = self.nodes[id(value)] = Node(value, len(self.nodes), name, self.line)
            node.is_keyed = is_keyed
            self._check(value)
            self._describe(node)
            node.is_replaceable |= is_keyed
        node.references += 1
        return node

    def _describe(self, node: Node) -> None:
        value, kind = node.value, node.kind
        if isinstance(value, types.ModuleType):
            self._describe_module(value)
        elif isinstance(value, types.FunctionType):
            self._describe_function(node)
        elif isinstance(value, types.BuiltinFunctionType | types.MethodWrapperType):
            if not isinstance(value.__self__, types.ModuleType):
                self._follow(value.__self__, node.name)
        elif kind is CACHED_FUNCTION:
            self._describe_cached_function(node)
        elif isinstance(value, np.ndarray | bytearray):
            self._describe_array(node)
        elif names := next((x for ours, x in _GUARDED.items() if isinstance(value, ours)), None):
            node.attributes = {name: getattr(value, name) for name in names}
            self._read_at_once(node, names)
        elif isinstance(value, type):
            self._describe_class(node)
        elif kind is dict or kind is types.CellType:
            node.attributes, node.items = attributes_of(value), items_of(value)
            node.is_replaceable = kind is dict
        elif isinstance(value, operator.attrgetter | operator.methodcaller):
            self._note_by_name(ANY_ATTRIBUTE)
        elif isinstance(value, TensorBase) or not is_inert(value):
            self._describe_instance(node)
        elif kind.__module__.startswith("numpy") and not is_native(kind):  # such as `vectorize`
            self._describe_instance(node)
            self._use_by_name(node, ANY_ATTRIBUTE)

    def _describe_instance(self, node: Node) -> None:
        value = node.value
        natives = [base for base in node.kind.__mro__[:-1] if is_native(base)]
        is_known = isinstance(value, (*CONTAINERS, *WRAPPERS, types.SimpleNamespace))
        is_unique = node.kind is object or isinstance(value, enum.Enum | Partitioned)
        node.is_replaceable = not is_unique and (
            is_known or all(is_trusted(base.__module__) for base in natives)
        )
        if not isinstance(value, types.MethodType):  # whose `__dict__` is its function's
            node.attributes = attributes_of(value)
            for name in TENSOR_FIELDS if isinstance(value, TensorBase) else ():
                node.attributes.pop(name, None)
            self._await_names(node)
        node.items = items_of(value)
        self._has_records |= is_native_record(value)
        if _is_watched(node.kind):
            self._follow(node.kind, node.kind.__name__)

    def _describe_class(self, node: Node) -> None:
        if not _is_watched(node.value):
            return
        node.attributes = attributes_of(node.value)
        self._await_names(node)
        # Python calls special methods without a line that names them.
        special = [
            name
            for name, each in node.attributes.items()
            if name.startswith("__") and isinstance(each, (types.FunctionType, *WRAPPERS))
        ]
        self._read_at_once(node, special)
        for base in (*node.value.__bases__, type(node.value)):
            if _is_watched(base):
                self._follow(base, base.__name__)

    def _describe_function(self, node: Node) -> None:
        function, module = node.value, module_of(node.value)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        if is_trusted(module):  # its lines are not seen, but it may wrap a function of the user's
            for name, cell in cells if str(module).startswith("loomgrad") else ():
                self._follow(attributes_of(cell)["cell_contents"], name)
            return
        self.codes.add(function.__code__)
        node.attributes = attributes_of(function)
        self._await_names(node)
        self._read_at_once(node, [each for each in members_of(function) if node.attributes[each]])
        for name, cell in cells:
            self._await(self._node(cell, name), Scope.CELL, name)

    def _describe_cached_function(self, node: Node) -> None:
        """No line shows which entry a call finds, so all are guarded."""
        if not is_trusted(node.value.__module__):
            self._describe_instance(node)
            node.entries = dict(entries_of(node.value))
            node.items = list(node.entries.values())
            self._open(node)
            self._follow(node.value.__wrapped__, node.name)

    def _describe_module(self, module: types.ModuleType) -> None:
        node = self._node(vars(module), module.__name__)
        if not node.has_attributes:
            is_library = is_standard(module.__name__) or is_trusted(module.__name__)
            self._await_names(node, any_name=not is_library)

    def _describe_array(self, node: Node) -> None:
        owner = array = node.value
        while isinstance(owner, np.ndarray) and owner.base is not None:
            owner = owner.base
        if isinstance(owner, bytes):
            return
        self._array_bytes += 0 if node.is_keyed else getattr(array, "nbytes", None) or len(array)
        if self._array_bytes > _MOST_ARRAY_BYTES:
            self.refuse(f"reaches arrays of over {_MOST_ARRAY_BYTES >> 20} MiB")
        elif isinstance(array, np.ndarray) and array.dtype.hasobject:
            self.refuse("uses an array of objects")
        else:
            node.items, node.is_replaceable = items_of(array), True

    def _read_at_once(self, node: Node, names: Sequence[str]) -> None:
        self._work += [(self._use, node, name, Use(Scope.ATTRIBUTE, name)) for name in names]

    def _await_names(self, node: Node, any_name: bool = True) -> None:
        node.has_attributes = True
        for name in [*node.attributes, *[ANY_ATTRIBUTE.name] * any_name]:
            self._await(node, Scope.ATTRIBUTE, name)

    def _await(self, node: Node, scope: Scope, name: str) -> None:
        self._holders[scope, name].append(node)
        self._work += [(self._use_by_name, node, use) for use in self.uses.get((scope, name), ())]

    def symbolic_values(self) -> list[UOp]:
        """The sizes and shapes among the nodes, which may hold bound variables."""
        found = [node.metadata[0] if node.metadata else node.value for node in self.nodes.values()]
        return [each for each in found if type(each) is UOp]

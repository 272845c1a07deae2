"""Splits a call's arguments into the inputs of a replay and the key of its recording."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from collections import UserDict, UserList, deque
from collections.abc import Callable, Hashable
from types import SimpleNamespace
from typing import Any

import numpy as np

from loomgrad import settings
from loomgrad.dtype import DType, dtypes
from loomgrad.pickling import loader, reduction
from loomgrad.runtime.device import Device
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.storage.graph_key import start_bounds
from loomgrad.tensor.storage.versions import Storage, StorageOrView, View, clock
from loomgrad.uop.args import Size, Slice, SymbolicNumber
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import SIZED, Ops
from loomgrad.uop.shapes import env_of, map_sizes, tidy

KEYED_SETTINGS = (settings.TRAINING, settings.DEFAULT_FLOAT, *settings.COMPILATION)
TENSOR_FIELDS = ("_impl", "_born", "_grad")
MISMATCH = object()  # a replay's result, with no side effects, when the call does not match
REPEATED = "repeated"  # in a key, marks a tensor that was passed before
_ATOMS = frozenset({type(None), bool, int, str, bytes})


@settings.cached
def call_settings() -> tuple[object, ...]:
    """Whether the JIT is on, the default device, and the values of the keyed settings."""
    keyed = [each.value for each in KEYED_SETTINGS]
    # Autocast is in the key only if it is on, so that the keys in older pickles still match.
    narrow = filter(None, [settings.AUTOCAST.value])
    jit = 0 if settings.DEBUG_NANS.value else settings.JIT.value
    return jit, Device.canonicalize(None), *keyed, *narrow


def surroundings() -> tuple[object, ...]:
    """The settings that change what a function computes."""
    _, device, *others = call_settings()
    return device, dtypes.default_int, *others


def added_attributes(tensor: TensorBase) -> dict[str, object]:
    return {name: value for name, value in vars(tensor).items() if name not in TENSOR_FIELDS}


def _is_record(value: object) -> bool:
    return isinstance(value, SimpleNamespace | UserDict | UserList) or (
        hasattr(type(value), "__dataclass_fields__") and not isinstance(value, DType)
    )


def is_keyed(value: object) -> bool:
    """Whether an argument's contents are in the key, rather than the argument itself."""
    return isinstance(
        value, list | tuple | deque | dict | set | bytearray | np.ndarray
    ) or _is_record(value)


def _fields(record: Any) -> dict[str, Any]:
    """A record's fields, with any attributes that `__post_init__` or a user added."""
    declared = getattr(record, "__dataclass_fields__", ()) and dataclasses.fields(record)
    slots = {
        each.name: getattr(record, each.name) for each in declared if hasattr(record, each.name)
    }
    return slots | getattr(record, "__dict__", {})


def map_leaves(tree: Any, change: Callable[[Any], Any]) -> Any:
    """Sequences, dicts and dataclasses of the same structure, with `change` applied to all else."""
    if type(tree) in (list, tuple):
        return type(tree)([map_leaves(value, change) for value in tree])
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make([map_leaves(value, change) for value in tree])
    if isinstance(tree, dict):
        twin = copy.copy(tree)
        for key, value in tree.items():
            twin[key] = map_leaves(value, change)
        return twin
    if _is_record(tree):
        old = _fields(tree)
        if changed := [
            item for item in map_leaves(old, change).items() if item[1] is not old[item[0]]
        ]:
            tree = copy.copy(tree)
        for name, value in changed:
            object.__setattr__(tree, name, value)  # it may be frozen
        return tree
    return change(tree)


def _swap_leaves(tree: Any, change: Callable[[Any], Any], seen: set[int]) -> Any:
    """As `map_leaves`, but in place: the function may change a container, or also capture it."""
    if isinstance(tree, tuple):
        items = [_swap_leaves(each, change, seen) for each in tree]
        return tree if all(map(operator.is_, items, tree)) else tuple.__new__(type(tree), items)
    put: Callable[..., None]
    if isinstance(tree, list | deque | dict):
        put = tree.__setitem__
        pairs = list(tree.items() if isinstance(tree, dict) else enumerate(tree))
    elif _is_record(tree):
        pairs, put = list(_fields(tree).items()), functools.partial(object.__setattr__, tree)
    else:
        return change(tree)
    if id(tree) not in seen:
        seen.add(id(tree))
        for name, old in pairs:
            if (new := _swap_leaves(old, change, seen)) is not old:
                put(name, new)
    return tree


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(tree, found.append)
    return found


def tensors_in(tree: Any) -> list[Any]:
    return [leaf for leaf in leaves_of(tree) if isinstance(leaf, TensorBase)]


def map_region(region: UOp, change: Callable[[Size], Size], slices_move: int | None = None) -> UOp:
    """`region` with `change` applied to its symbolic sizes.

    With `slices_move`, a number that tells arguments apart, the starts of slices become symbolic.
    """
    rebuilt: tuple[UOp, ...] = ()
    for depth, move in enumerate(toposort([region])):
        arg = move.arg
        if move.op is Ops.SHRINK and slices_move is not None:
            pairs = enumerate(zip(arg, move.src[0].shape, strict=True))
            arg = tuple(
                _movable(*pair, f"start{slices_move}_{depth}_{axis}") for axis, pair in pairs
            )
        rebuilt = (
            UOp(move.op, move.dtype, rebuilt, map_sizes(arg, change) if move.op in SIZED else arg),
        )
    return rebuilt[0]


def _movable(part: Slice, whole: Size, name: str) -> Slice:
    if (bounds := start_bounds(part, whole)) is None:
        return part
    return part._replace(start=UOp.variable(name, *bounds).bind(part.start))  # type: ignore[arg-type]


@loader("identity")
class Identity:
    """Keys a recording by an object that cannot be hashed."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("identity", value=self.value)

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


class Arguments:
    """A view is passed as its whole storage, with the starts of its slices as bound variables."""

    __slots__ = ("_positions", "args", "binds", "key", "kwargs", "objects", "tensors")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tensors: list[TensorBase] = []
        self.binds: dict[UOp, UOp] = {}
        """Each bound variable, and the one that stands for it in the key."""
        self.objects: list[object] = []
        """All else that they hold and that could change."""
        self._positions: dict[int, int] = {}
        parts = []
        for value in args:
            parts.append(self._key_of(value))
        parts.append(self._key_of_items(kwargs) if kwargs else None)
        self.key = tuple(parts)

    def _key_of(self, value: Any) -> object:
        if not isinstance(value, TensorBase) or value._part is not None:  # its part is captured
            return self._key_of_python(value)
        count, impl = len(self.tensors), value._impl
        if (position := self._positions.setdefault(id(value), count)) < count:
            return REPEATED, position
        self.tensors.append(value)
        storage, flags = impl if type(impl) is Storage else impl.storage, impl.flags
        version = storage.version
        axis = version.axis if type(version.device) is tuple else None
        gradients = flags.requires_grad, flags.is_leaf and flags.is_parameter, impl.is_detached
        return self._layout_of(impl, count), value.dtype, version.device, axis, gradients

    def _layout_of(self, impl: StorageOrView, position: int) -> object:
        storage = impl.storage
        is_whole = impl is storage or impl.region is storage.region
        for size in (shape := storage.version.shape):
            is_whole = is_whole and type(size) is not UOp
        return shape if is_whole else map_region(impl.region, self._unbound, position)

    def _key_of_python(self, value: Any) -> object:
        if isinstance(value, SymbolicNumber):  # that outlived a recording
            value = value.fixed()
        if type(value) in _ATOMS or isinstance(value, DType):
            return type(value), value
        if isinstance(value, UOp):
            return self._unbound(value)
        if isinstance(value, float):
            return type(value), value.hex()
        if isinstance(value, slice):
            return slice, self._key_of((value.start, value.stop, value.step))
        if not isinstance(value, tuple | np.generic):
            self.objects.append(value)
        elif type(value) is not tuple:
            self.objects.append(type(value))  # for its methods
        if isinstance(value, (list, tuple, deque)):
            return type(value), *map(self._key_of, value)
        if isinstance(value, dict):
            return self._key_of_items(value)
        if isinstance(value, np.ndarray | np.generic):
            return value.dtype, value.shape, value.tobytes()
        if isinstance(value, set | bytearray):
            return type(value), frozenset(value) if isinstance(value, set) else bytes(value)
        if _is_record(value):
            return type(value), self._key_of_items(_fields(value))
        return (type(value), value) if isinstance(value, Hashable) else Identity(value)

    def _key_of_items(self, items: dict[Any, Any]) -> object:
        return dict, *[(key, self._key_of(each)) for key, each in items.items()]

    def _unbound(self, size: Size) -> Size:
        assert isinstance(size, UOp)
        if (env := env_of(size)) is not None:  # of a tensor that outlived a recording
            return map_sizes(env.resolved(size), self._unbound)  # type: ignore[no-any-return]
        if size.op is Ops.BIND:
            variable = size.src[0]
            return self.binds.setdefault(size, variable.replace(tag=len(self.binds)))
        named = {node: self._unbound(node) for node in size.toposort() if node.op is Ops.BIND}
        return tidy(size.substitute(named))  # type: ignore[arg-type]

    def bound_values(self) -> list[int]:
        return [bind.src[1].arg for bind in self.binds]

    def own_binds(self) -> dict[UOp, UOp]:
        """Tags the arguments' bound variables, to tell them from equal ones that are captured.

        Those in the shape of a tensor argument stay as they are, so that they still match it.
        """
        in_shapes = Arguments(tuple(self.tensors), {}).binds
        return {
            bind: bind if bind in in_shapes else bind.replace(tag=next(clock))
            for bind in self.binds
        }

    def swap(
        self, tensors: dict[TensorBase, TensorBase], binds: dict[UOp, UOp]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments with these replacements. Mutable containers are changed in place."""

        def change(leaf: Any) -> Any:
            if isinstance(leaf, slice) and binds:
                return slice(*map(change, (leaf.start, leaf.stop, leaf.step)))
            if isinstance(leaf, UOp):
                return leaf.substitute(binds)
            return tensors.get(leaf, leaf) if isinstance(leaf, TensorBase) else leaf

        return _swap_leaves((self.args, dict(self.kwargs)), change, set())  # type: ignore[no-any-return]

    for_function = swap

    def _region_for(self, impl: StorageOrView, position: int) -> UOp:
        return map_region(impl.region, lambda size: size, position)

    def stand_ins(self) -> dict[TensorBase, TensorBase]:
        """An alias of each tensor argument, to tell it from a capture of the same tensor."""
        aliases = {}
        for position, tensor in enumerate(self.tensors):
            impl = parent = tensor._impl
            detached = False
            while isinstance(parent, View) and parent.region is not impl.storage.region:
                detached |= parent.detached
                parent = parent.parent
            view = View(parent, self._region_for(impl, position), detached)
            view.flags = impl.flags
            aliases[tensor] = tensor._at(view)
            vars(aliases[tensor]).update(added_attributes(tensor))
        return aliases

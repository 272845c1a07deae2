"""Reads and writes what any Python object holds, without running code of the object's own."""

from __future__ import annotations

import functools
import gc
import itertools
import operator
import types
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import Any, Final

import numpy as np

from loomgrad.dtype import DType
from loomgrad.settings import Setting

MISSING: Final = object()

CONTAINERS: Final = (OrderedDict, dict, list, deque, set, frozenset, tuple)
WRAPPERS: Final[tuple[type, ...]] = (
    functools.partial, types.MethodType, property, classmethod, staticmethod, slice,
    types.MappingProxyType, type({}.keys()), type({}.values()), type({}.items()),
    operator.itemgetter, weakref.ref,
)  # fmt: skip
"""They pass calls or lookups on to what they were made with, which never changes."""

CACHED_FUNCTION: Final[type] = type(functools.cache(len))

_PLAIN = frozenset({type(None), type(...), bool, int, float, complex, str, bytes, range})
_DESCRIBED: dict[type, tuple[str, ...]] = {
    types.CellType: ("cell_contents",),
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__"),
    defaultdict: ("default_factory",),
    Setting: ("value",),
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8


def is_atom(value: object) -> bool:
    """Whether it is deeply immutable."""
    if type(value) is tuple:
        return all(map(is_atom, value))
    if type(value) is slice:
        return is_atom((value.start, value.stop, value.step))
    kinds = (np.number, np.bool_, np.dtype, DType, types.CodeType)
    return type(value) in _PLAIN or isinstance(value, kinds)


def same_atom(a: Any, b: Any) -> bool:
    """Unlike `==`, it tells 1 from 1.0 and 0.0 from -0.0, and equates NaNs."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_atom, a, b))
    if type(a) is slice:
        return same_atom((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if isinstance(a, float | complex | np.number):
        return repr(a) == repr(b)
    return not isinstance(a, types.CodeType) and bool(a == b)


def is_native(kind: type) -> bool:
    """Whether it is written in C, so that its instances may have state which cannot be seen."""
    has_constructor = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return has_constructor or kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) != _HEAP_TYPE


def is_native_record(value: object) -> bool:
    """Whether its `==` and `repr` read all its attributes in C, where no line shows it."""
    return isinstance(value, types.SimpleNamespace) or hasattr(type(value), "__struct_fields__")


def members_of(value: object) -> dict[str, Any]:
    """The descriptors of the attributes that it keeps outside its `__dict__`."""
    kind: Any = type(value)
    return _members(kind)


@functools.lru_cache(maxsize=1024)
def _members(kind: type) -> dict[str, Any]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        for name, member in vars(base).items()
        if name in _DESCRIBED.get(base, ())
        or (isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(base))
    }


def namespace_of(value: Any) -> Any:
    """A live mapping of attributes. A plain dict is its own: it may be a module's."""
    if type(value) is dict:
        return value
    if isinstance(value, type):
        return vars(value)
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else {}


def get_attribute(value: object, name: Any) -> Any:
    if (member := members_of(value).get(name)) is None:
        return namespace_of(value).get(name, MISSING)
    try:
        return member.__get__(value)
    except (AttributeError, ValueError):  # an empty slot or cell
        return MISSING


def attributes_of(value: object) -> dict[Any, Any]:
    members = {name: get_attribute(value, name) for name in members_of(value)}
    return {**namespace_of(value), **members}


def set_attribute(value: object, name: Any, new: object) -> None:
    if isinstance(value, type):
        type.__setattr__(value, name, new)
    elif (member := members_of(value).get(name)) is not None:
        member.__set__(value, new)
    else:
        namespace_of(value)[name] = new


def delete_attribute(value: object, name: Any) -> None:
    if isinstance(value, type):
        type.__delattr__(value, name)
    elif (member := members_of(value).get(name)) is not None:
        member.__delete__(value)
    else:
        del namespace_of(value)[name]


def container_kind(value: object) -> Any:
    return next((kind for kind in CONTAINERS if issubclass(type(value), kind)), None)


def items_of(value: Any) -> Sequence[Any]:
    """What it holds other than by name. A dict gives each key and then its value."""
    if (kind := type(value)) is list or kind is tuple:
        return value[:]  # type: ignore[no-any-return]
    if (kind := container_kind(value)) is not None:
        pairs = issubclass(kind, dict)
        return list(itertools.chain(*kind.items(value)) if pairs else kind.__iter__(value))
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, bytearray):
        return (bytes(value),)
    if isinstance(value, weakref.ref):
        return (value(),)
    return gc.get_referents(value) if isinstance(value, WRAPPERS) else ()


def can_change_items(value: object) -> bool:
    return isinstance(value, OrderedDict | dict | list | deque | set | weakref.ref)


def holds_items(value: object, items: Sequence[Any]) -> bool:
    present = items_of(value)
    return len(present) == len(items) and all(map(operator.is_, present, items))


def entries_of(cached: Any) -> dict[Any, Any]:
    """A cached function's results by their keys: the cache itself, if it has no size limit."""
    parts, (*_, limit, size) = gc.get_referents(cached), cached.cache_info()
    if limit is None:
        return next(each for each in parts if type(each) is dict and each is not vars(cached))
    # After the function's class come the key, the result and the class of each entry.
    return dict(zip(parts[1 : 3 * size : 3], parts[2 : 3 * size : 3], strict=True))


def holds_entries(cached: object, entries: dict[Any, Any]) -> bool:
    """It may have gained others."""
    present = map(entries_of(cached).get, entries, itertools.repeat(MISSING))
    return all(map(operator.is_, present, entries.values()))


def refill(value: Any, *items: Any) -> None:
    """The reverse of `items_of`, for a container that can change."""
    kind = container_kind(value)
    kind.clear(value)
    if issubclass(kind, dict):
        for key, each in zip(items[::2], items[1::2], strict=True):
            kind.__setitem__(value, key, each)
    else:
        (kind.update if kind is set else kind.extend)(value, items)

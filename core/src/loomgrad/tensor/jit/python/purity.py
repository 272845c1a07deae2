"""Which code need not be traced, and which objects make a function unsafe to replay."""

from __future__ import annotations

import functools
import operator
import sys
import types
from typing import Any

from loomgrad.tensor.jit.python.objects import is_native
from loomgrad.tensor.tracing import active_trace

_TRUSTED = frozenset({
    "loomgrad", "numpy", "ml_dtypes", "abc", "typing", "importlib", "_frozen_importlib",
    "logging", "warnings", "_warnings",  # like `print`, they are not repeated at a replay
})  # fmt: skip
_WATCHED = ("loomgrad.nn", "loomgrad.helpers", "numpy.random")
_PURE = frozenset({
    "builtins", "abc", "bisect", "cmath", "collections", "decimal", "functools", "heapq",
    "itertools", "json", "math", "msgspec", "operator", "re", "sre", "statistics", "struct",
    "types", "unicodedata", "weakref",
})  # fmt: skip
_IMPURE_BUILTINS = frozenset({
    "breakpoint", "eval", "exec", "globals", "input", "locals", "__import__", "memoryview",
    "ProxyType", "CallableProxyType",
})  # fmt: skip
_INSPECTORS = frozenset(map(id, (ascii, format, repr, str, operator.eq, operator.ne)))
_NUMPY_FILES = frozenset({
    "fromfile", "genfromtxt", "load", "loadtxt", "memmap", "save", "savetxt", "savez",
    "savez_compressed",
})  # fmt: skip


@functools.lru_cache(maxsize=1024)
def is_trusted(module: str | None) -> bool:
    """Whether all that its code does depends on its arguments, or is known to the recording."""
    name = module or ""
    return name.partition(".")[0] in _TRUSTED and not name.startswith(_WATCHED)


def is_standard(module: str | None) -> bool:
    return (module or "").partition(".")[0] in sys.stdlib_module_names


def module_of(value: Any) -> str | None:
    """Where a function or a class was written, or else where the value's class was."""
    if isinstance(value, types.FunctionType):
        return value.__globals__.get("__name__")  # `__module__` may be that of what it wraps
    named = isinstance(value, type | types.BuiltinFunctionType) or "cython" in type(value).__name__
    return getattr(value if named else type(value), "__module__", None)


def is_inert(value: object) -> bool:
    """Whether nothing in it needs a guard."""
    known = id(sys.stdout), id(sys.stderr), id(active_trace)
    return id(value) in known or is_trusted(module_of(value))


def reads_attributes(value: object) -> bool:
    """Whether it is a native function that may read any attribute of its arguments."""
    is_builtin = isinstance(value, types.BuiltinFunctionType)
    return id(value) in _INSPECTORS or (is_builtin and str(module_of(value)).startswith("msgspec"))


def hazard_of(value: Any) -> str | None:
    """What a function that uses `value` may do that a replay would not."""
    kind, module = type(value), module_of(value) or ""
    if module.startswith("numpy.random") or "_random" in [each.__module__ for each in kind.__mro__]:
        return "draws random numbers outside loomgrad"
    if module.startswith("numpy") and callable(value):
        name = getattr(value, "__name__", "")
        return f"calls numpy.{name}" if name in _NUMPY_FILES else None
    if isinstance(value, types.BuiltinFunctionType):
        is_method = not isinstance(value.__self__, types.ModuleType | None)
        return None if is_method or _is_pure(value) else f"calls {module}.{value.__name__}"
    if is_inert(value) and not module.startswith("numpy"):  # which has iterators
        return None
    is_class = isinstance(value, type)
    for base in filter(is_native, (value if is_class else kind).__mro__):
        if not _is_pure(base):
            return f"uses {base.__module__}.{base.__qualname__}, whose state cannot be seen"
        if not is_class and "__next__" in vars(base):
            return "advances an iterator"
    return None


def _is_pure(native: Any) -> bool:
    module = native.__module__ or "builtins"
    is_known = is_trusted(module) or module.lstrip("_").partition(".")[0] in _PURE
    return is_known and native.__name__ not in _IMPURE_BUILTINS

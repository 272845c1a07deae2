"""The text of a key on disk: plain data, and whatever code it holds or could reach.

Code of the core and of a backend is known by its name, since the key also has their packages'
fingerprints. Any other function is known by its bytecode and by the values of all that it names.
"""

from __future__ import annotations

import builtins
import dataclasses
import dis
import sys
from collections.abc import Iterator
from enum import Enum
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from loomgrad.ops.registry import OPERATIONS, Loop, Operation
from loomgrad.runtime.packages import CORE
from loomgrad.runtime.plain_data import Encoder, NotPlainError
from loomgrad.settings import Setting
from loomgrad.uop.args import PluginCall

_PURE_MODULES = frozenset({"builtins", "math", "_operator", "itertools", "_functools"})
_IMPURE_NAMES = frozenset({"open", "input", "eval", "exec", "globals", "__import__", "getenv"})
_READS_OF_NAMES = ("LOAD_GLOBAL", "LOAD_NAME")
_READS_OF_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")


class KeyEncoder(Encoder):
    """Its text is only hashed. `met` lists the objects that a stored result may refer to."""

    def __init__(self, plugins: frozenset[str]) -> None:
        super().__init__()
        self.met: list[object] = []
        self._packages = {CORE, *plugins}
        self._entered: dict[int, int] = {}

    def added_rules(self) -> list[object]:
        """What others have registered on the operations that any decomposition may bring in."""
        return [
            (name, rules)
            for name, operation in sorted(OPERATIONS.items())
            if self._is_known(operation.decomposition)
            and (rules := [x for x in _rules_of(operation) if self._is_added(x[1])])
        ]

    def _is_added(self, rule: object) -> bool:
        if isinstance(rule, FunctionType):
            return not self._is_known(rule) or not rule.__module__.startswith(f"{CORE}.")
        return (callable(rule) or isinstance(rule, Loop)) and not self._is_known(rule)

    def other(self, value: Any) -> str:
        if type(value) is PluginCall:  # the function is only ever called by the schedule's step
            self.met.append(value.function)
            return self.row("call", map(self.item, value._replace(function=len(self.met))))  # type: ignore[arg-type]
        if id(value) in self._entered:  # a function or an operation that names itself
            return self.row("again", [str(self._entered[id(value)])])
        self._entered[id(value)] = len(self.met)
        self.met.append(value)
        return self.row("other", map(self.item, self._parts_of(value)))

    def _parts_of(self, value: Any) -> list[object]:
        kind = type(value)
        if kind is Operation:
            return ["operation", value.name, _rules_of(value)]
        if isinstance(value, type | FunctionType | BuiltinFunctionType) and self._is_known(value):
            code = getattr(value, "__code__", None)  # which tells a module's lambdas apart
            place = code and (code.co_firstlineno, code.co_code)
            return ["named", value.__module__, value.__qualname__, place]
        if kind is FunctionType:
            cells = [_contents_of(cell) for cell in value.__closure__ or ()]
            reached = list(_globals_of(value.__code__, value.__globals__))
            defaults = value.__defaults__, value.__kwdefaults__
            return ["function", value.__code__, defaults, cells, reached, vars(value)]
        if kind is CodeType:
            names = value.co_names, value.co_varnames, value.co_freevars, value.co_cellvars
            counts = value.co_argcount, value.co_kwonlyargcount, value.co_flags
            return ["code", value.co_code, value.co_exceptiontable, value.co_consts, names, counts]
        if kind is dict:
            return ["dict", *value.items()]
        if kind in (bytes, complex, range, type(...)):
            return [kind.__name__, repr(value)]
        if isinstance(value, np.number | np.bool_):
            return [kind.__name__, value.tobytes()]
        if kind is Setting:
            return ["setting", value.name, value.value]
        if kind.__module__ != "builtins" and self._is_known(kind):
            if isinstance(value, Enum):
                return [kind, value.name]
            if isinstance(value, tuple):
                return [kind, *value]
            if dataclasses.is_dataclass(value):
                return [kind, *[getattr(value, each.name) for each in dataclasses.fields(value)]]
            if isinstance(value, Loop):
                return [kind, vars(value)]
        raise NotPlainError(f"the behaviour of a {kind.__name__} cannot be identified")

    def _is_known(self, value: Any) -> bool:
        """Whether its name, given the packages, says all that it does."""
        if isinstance(value, Loop):
            value = type(value)
        module, name = getattr(value, "__module__", None) or "", getattr(value, "__qualname__", "")
        if isinstance(value, FunctionType):  # `functools.wraps` gives it another's names
            module, name = value.__globals__.get("__name__", ""), value.__code__.co_qualname
        if module in _PURE_MODULES or module.partition(".")[0] in self._packages:
            is_bound = not isinstance(getattr(value, "__self__", sys), ModuleType)
            is_plain = "<locals>" not in name and not is_bound
            return bool(name) and is_plain and name not in _IMPURE_NAMES
        return False


def _rules_of(operation: Operation) -> list[tuple[str, object]]:
    """All that it holds, less its own methods, which stand in for missing rules."""
    held = {**vars(operation), **{f"on {name}": rule for name, rule in operation.kernels.items()}}
    return [
        (name, rule)
        for name, rule in sorted(held.items())
        if name not in ("name", "__doc__", "kernels")
        and rule is not None
        and getattr(rule, "__self__", None) is not operation
    ]


def _contents_of(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        raise NotPlainError("a function uses a variable that has no value yet") from None


def _globals_of(code: CodeType, scope: dict[str, Any]) -> Iterator[object]:
    """The values of the global names that `code` reads. Those of modules stand for an attribute."""
    value: object = None
    for instruction in dis.get_instructions(code):
        action, name = instruction.opname, instruction.argval
        if action == "EXTENDED_ARG":
            continue
        if action == "IMPORT_NAME":
            raise NotPlainError(f"{code.co_name} imports {name} as it runs")
        if isinstance(value, ModuleType) and action in _READS_OF_ATTRIBUTES:
            value = getattr(value, name, None)
            continue
        if value is not None:
            yield value
        is_read = action in _READS_OF_NAMES
        value = scope.get(name, getattr(builtins, name, None)) if is_read else None
        if is_read:
            yield name
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant, scope)

"""The names that each line of a function uses, and how."""

from __future__ import annotations

import dis
import functools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import NamedTuple


class Scope(Enum):
    ATTRIBUTE = auto()
    GLOBAL = auto()
    CELL = auto()
    LOCAL = auto()
    MODULE = auto()


class Access(Enum):
    """The last three need only part of the value, so the rest is not guarded."""

    READ = auto()
    INSPECT = auto()  # a read on a line that may compare or format the value
    WRITE = auto()
    CALL = auto()  # x.name(...), which was not of an object where that is a number
    INCREMENT = auto()  # name += ...
    APPEND = auto()  # name.append(...)


class Use(NamedTuple):
    """With a `key`, the access is to `name[key]`. `owner` names an attribute's holder."""

    scope: Scope
    name: str
    access: Access = Access.READ
    key: int | str | None = None
    owner: tuple[Scope, str] | None = None


ANY_ATTRIBUTE = Use(Scope.ATTRIBUTE, "*")
"""The line reaches attributes whose names it computes."""
MISSING_ATTRIBUTE = Use(Scope.ATTRIBUTE, "?")
"""The line goes on if an attribute is absent."""
MUTATION = Use(Scope.ATTRIBUTE, "!")
"""The line may change a container."""
INSPECTION = Use(Scope.LOCAL, "=")
"""The line may compare or format values."""

_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_LOADS = {
    **dict.fromkeys((*_ATTRIBUTES, "LOAD_SUPER_ATTR", "IMPORT_FROM"), Scope.ATTRIBUTE),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), Scope.GLOBAL),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), Scope.CELL),
    "IMPORT_NAME": Scope.MODULE,
}
_STORES = {
    f"{verb}_{kind}": scope
    for verb in ("STORE", "DELETE")
    for kind, scope in (("ATTR", Scope.ATTRIBUTE), ("GLOBAL", Scope.GLOBAL), ("DEREF", Scope.CELL))
}
_VARIABLES = {"LOAD_GLOBAL": Scope.GLOBAL} | dict.fromkeys(
    ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_FAST_CHECK", "LOAD_DEREF"), Scope.LOCAL
)
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL")
_REFLECTS_ON_ARGUMENT = {"getattr", "hasattr", "setattr", "delattr", "vars", "dir"}
_REFLECTS_ON_OWNER = {"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"}
_REFLECTS_ON_EITHER = {"__getattribute__", "__setattr__", "__delattr__"}
_FORMAT_WITH_ATTRIBUTE = re.compile(r"\{\w*\.[^\W\d]")
_INSPECTING_OPERATORS = ("==", "!=", "%", "%=")
_INSPECTING_STEPS = ("CONTAINS_OP", "CONVERT_VALUE", "FORMAT_")
_INSPECTING_NAMES = frozenset({
    "__contains__", "__eq__", "__format__", "__ne__", "__repr__", "__str__", "ascii", "contains",
    "count", "countOf", "format", "format_map", "index", "indexOf", "remove", "repr", "str",
})  # fmt: skip
_MUTATORS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert",
    "move_to_end", "pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort",
    "update",
})  # fmt: skip


@functools.lru_cache(maxsize=4096)
def uses_by_line(code: CodeType) -> dict[int | None, list[Use]]:
    reader, found = _Reader(code), defaultdict[int | None, list[Use]](list)
    for at, step in enumerate(reader.steps):
        found[_line_of(step)] += reader.uses(at)
    for line in reader.inspecting.intersection(found):
        found[line].append(INSPECTION)
    return dict(found)


def _line_of(step: dis.Instruction) -> int | None:
    return None if step.positions is None else step.positions.lineno


def _is_subscript(step: dis.Instruction) -> bool:
    return step.opname == "BINARY_SUBSCR" or (step.opname, step.argrepr) == ("BINARY_OP", "[]")


def _is_constant(step: dis.Instruction, *kinds: type) -> bool:
    return step.opname in _CONSTANTS and type(step.argval) in kinds


def _inspecting_lines(steps: Sequence[dis.Instruction]) -> set[int]:
    """The lines of the comparisons, formatted strings and calls such as `str(...)`."""
    named = {
        _line_of(step)
        for step in steps
        if step.opname in _LOADS and step.argval in _INSPECTING_NAMES
    }
    lines: set[int] = set()
    for step in steps:
        operator = step.argrepr.removeprefix("bool(").removesuffix(")")
        if (
            step.opname.startswith(_INSPECTING_STEPS)
            or (step.opname.endswith("_OP") and operator in _INSPECTING_OPERATORS)
            or (step.opname.startswith("CALL") and _line_of(step) in named)
        ) and (span := step.positions):
            lines.update(range(span.lineno or 0, (span.end_lineno or 0) + 1))
    return lines


def _is_method(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_METHOD" or "NULL|self" in step.argrepr


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
        self._assigned = {
            (_line_of(step), name)
            for step in self.steps
            if "STORE" in step.opname and step.opname != "STORE_ATTR"
            for name in (step.argval if type(step.argval) is tuple else [step.argval])
        }
        self._increments = {at for store in range(len(self.steps)) for at in self._increment(store)}
        self.inspecting = _inspecting_lines(self.steps)

    def _increment(self, store: int) -> tuple[int, ...]:
        """The load and the store of `x += ...` or `x.n = x.n + 1`, if one ends at `store`."""
        step = self.steps[store]
        if (
            not step.opname.startswith("STORE")
            or not step.positions
            or not step.positions.col_offset
        ):
            return ()
        earlier = [at for at in range(max(store - 40, 0), store) if self.steps[at].opname != "SWAP"]
        if earlier and self.steps[earlier[-1]].argrepr in ("+=", "-="):
            loads = [at for at in earlier if self.steps[at].positions == step.positions]
            loads = [
                at
                for at in loads
                if self.steps[at].opname in _LOADS or _is_subscript(self.steps[at])
            ]
            return (loads[-1], store) if loads else ()
        load = store - 3 - (step.opname == "STORE_ATTR")
        if step.opname not in _STORES or load < 1:
            return ()
        first, amount, addition = self.steps[load : load + 3]
        is_same = (_LOADS.get(first.opname), first.argval) == (_STORES[step.opname], step.argval)
        if step.opname == "STORE_ATTR":
            is_same &= self._owner(load) is not None and self._owner(load) == self._owner(store)
        adds = _is_constant(amount, int) and (addition.opname, addition.argrepr) == (
            "BINARY_OP",
            "+",
        )
        return (load, store) if is_same and adds else ()

    def _variable(self, at: int, line: int | None) -> tuple[Scope, str] | None:
        """The variable that a step loads, if it holds the same when `line` starts."""
        step = self.steps[at]
        is_steady = step.opname in _VARIABLES and (line, step.argval) not in self._assigned
        return (_VARIABLES[step.opname], step.argval) if is_steady else None

    def _owner(self, at: int) -> tuple[Scope, str] | None:
        """The variable whose attribute a step uses."""
        step, before = self.steps[at], at - 1 - (self.steps[at - 1].opname == "COPY")
        is_direct = step.opname in (*_ATTRIBUTES, "STORE_ATTR", "DELETE_ATTR")
        if not is_direct or any(each.is_jump_target for each in self.steps[before + 1 : at + 1]):
            return None
        return self._variable(before, _line_of(step))

    def _first_argument(self, at: int) -> tuple[Scope, str] | None:
        """The variable that is all of the first argument of the function which a step loads."""
        if len(after := self.steps[at + 2 : at + 3]) < 1:
            return None
        is_whole = after[0].opname in (*_VARIABLES, "CALL") or _is_constant(after[0], str)
        is_indexed = any(map(_is_subscript, self.steps[at + 3 : at + 5]))
        return (
            self._variable(at + 1, _line_of(self.steps[at]))
            if is_whole and not is_indexed
            else None
        )

    def uses(self, at: int) -> Iterator[Use]:
        step = self.steps[at]
        if (
            step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE")
            or at in self._increments
        ):
            yield MUTATION
        if step.opname == "MATCH_CLASS" or (
            _is_constant(step, str) and _FORMAT_WITH_ATTRIBUTE.search(step.argval)
        ):
            yield ANY_ATTRIBUTE
        elif step.opname in _STORES and at not in self._increments:
            yield Use(_STORES[step.opname], step.argval, Access.WRITE, None, self._owner(at))
        elif step.opname in _LOADS:
            yield Use(_LOADS[step.opname], step.argval, *self._access(at), self._owner(at))
            yield from [MUTATION] * (step.argval in _MUTATORS)
            yield from self._reflection(at)
        elif "LOAD_FAST" in step.opname:  # one step may load two variables
            *others, last = step.argval if type(step.argval) is tuple else [step.argval]
            names = others * (_line_of(step) in self.inspecting) + [last] * self._is_inspected(at)
            yield from (Use(Scope.LOCAL, name, Access.INSPECT) for name in names)

    def _is_inspected(self, at: int) -> bool:
        """Whether the value that a step loads may itself be compared or formatted."""
        after = self.steps[at + 1]
        is_whole = after.opname not in (*_ATTRIBUTES, "STORE_ATTR") or _is_method(after)
        return is_whole and _line_of(self.steps[at]) in self.inspecting

    def _access(self, at: int) -> tuple[Access, int | str | None]:
        step, rest = self.steps[at], self.steps[at + 1 : at + 6]
        if _is_method(step):
            return Access.CALL, None
        key = None
        if len(rest) > 2 and _is_constant(rest[0], int, str):
            if rest[1].opname == "STORE_SUBSCR":
                return Access.WRITE, rest[0].argval
            if [each.opname for each in rest[1:3]] == ["COPY"] * 2 and at + 4 in self._increments:
                return Access.INCREMENT, rest[0].argval
            if _is_subscript(rest[1]):
                key, rest = rest[0].argval, rest[2:]
        if at in self._increments:
            return Access.INCREMENT, None
        if rest[0].opname in _ATTRIBUTES and rest[0].argval == "append":
            return Access.APPEND, key
        return Access.INSPECT if self._is_inspected(
            at + 2 * (key is not None)
        ) else Access.READ, key

    def _reflection(self, at: int) -> Iterator[Use]:
        name, following = self.steps[at].argval, self.steps[at + 1 : at + 8]
        if name in ("getattr", "hasattr") and (named := _named_attribute(following)):
            yield MISSING_ATTRIBUTE
            use = ANY_ATTRIBUTE if named in _REFLECTS_ON_OWNER else Use(Scope.ATTRIBUTE, named)
            yield use._replace(owner=self._first_argument(at))
        elif name in _REFLECTS_ON_ARGUMENT:
            yield ANY_ATTRIBUTE._replace(owner=self._first_argument(at))
        elif name in _REFLECTS_ON_OWNER:
            yield ANY_ATTRIBUTE._replace(owner=self._owner(at))
        elif name in _REFLECTS_ON_EITHER:
            yield ANY_ATTRIBUTE._replace(owner=self._owner(at))
            yield ANY_ATTRIBUTE._replace(owner=self._first_argument(at))
        elif name in ("attrgetter", "methodcaller"):
            yield ANY_ATTRIBUTE
        elif name in ("ascii", "repr", "str") and "STORE" in following[0].opname:
            yield ANY_ATTRIBUTE  # it may be called by another name
        elif name in ("format", "format_map") and not _is_constant(self.steps[at - 1], str):
            yield ANY_ATTRIBUTE  # the template may name some


def _named_attribute(arguments: Sequence[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", constant)`."""
    rest = list(arguments[1:])
    while rest and rest[0].opname == "LOAD_ATTR":
        rest.pop(0)
    if len(rest) < 3 or not _is_constant(rest[0], str):
        return None
    has_default = rest[1].opname in _CONSTANTS and rest[2].opname == "CALL"
    return rest[0].argval if has_default or rest[1].opname == "CALL" else None

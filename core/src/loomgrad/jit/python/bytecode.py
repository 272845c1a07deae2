"""The names that each line of a function uses, and how."""

from __future__ import annotations

import dis
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from types import CodeType
from typing import Any, NamedTuple


class Scope(Enum):
    ATTRIBUTE = auto()
    GLOBAL = auto()
    CELL = auto()
    MODULE = auto()


class Access(Enum):
    """All but the first two say that only part of the value matters, so the rest is not guarded."""

    READ = auto()
    WRITE = auto()
    INCREMENT = auto()  # name += 1
    APPEND = auto()  # name.append(...)
    READ_ITEM = auto()  # name["key"]
    WRITE_ITEM = auto()  # name["key"] = ...


class Use(NamedTuple):
    scope: Scope
    name: str
    access: Access = Access.READ
    key: Any = None


ANY_ATTRIBUTE = Use(Scope.ATTRIBUTE, "*")
"""The line reaches attributes whose names it computes."""
MISSING_ATTRIBUTE = Use(Scope.ATTRIBUTE, "?")
"""The line goes on if an attribute is absent."""
MUTATION = Use(Scope.ATTRIBUTE, "!")
"""The line may change a container."""

_LOADS = {
    **dict.fromkeys(
        ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"), Scope.ATTRIBUTE
    ),
    **dict.fromkeys(("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"), Scope.GLOBAL),
    **dict.fromkeys(("LOAD_DEREF", "LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF"), Scope.CELL),
    "IMPORT_NAME": Scope.MODULE,
}
_STORES = {
    f"{verb}_{kind}": scope
    for verb in ("STORE", "DELETE")
    for kind, scope in (("ATTR", Scope.ATTRIBUTE), ("GLOBAL", Scope.GLOBAL), ("DEREF", Scope.CELL))
}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")
_PADDING = ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL")
_REFLECTION = frozenset({
    "getattr", "hasattr", "setattr", "delattr", "vars", "dir", "attrgetter", "methodcaller",
    "__dict__", "__getattribute__", "__setattr__", "__delattr__", "__getstate__", "__reduce__",
    "__reduce_ex__",
})  # fmt: skip
_MUTATORS = frozenset({
    "add", "append", "appendleft", "clear", "discard", "extend", "extendleft", "insert",
    "move_to_end", "pop", "popitem", "popleft", "remove", "reverse", "rotate", "setdefault", "sort",
    "update",
})  # fmt: skip


@functools.lru_cache(maxsize=4096)
def uses_by_line(code: CodeType) -> dict[int | None, list[Use]]:
    steps = [each for each in dis.get_instructions(code) if each.opname not in _PADDING]
    found: dict[int | None, list[Use]] = defaultdict(list)
    for at, step in enumerate(steps):
        found[step.positions and step.positions.lineno] += _uses(steps, at)
    return dict(found)


def _uses(steps: Sequence[dis.Instruction], at: int) -> Iterator[Use]:
    step, following = steps[at], steps[at + 1 : at + 8]
    if step.opname in ("STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"):
        yield MUTATION
    elif step.opname == "MATCH_CLASS":
        yield ANY_ATTRIBUTE
    elif step.opname in _STORES:
        load = at - 3 - (step.opname == "STORE_ATTR")
        if load < 0 or not _is_increment(steps[load], steps[load + 1 : at + 1]):
            yield Use(_STORES[step.opname], step.argval, Access.WRITE)
    elif step.opname in _LOADS:
        yield Use(_LOADS[step.opname], step.argval, *_access(step, following))
        if step.argval in _MUTATORS:
            yield MUTATION
        elif step.argval in ("getattr", "hasattr") and (name := _named_attribute(following)):
            yield from (MISSING_ATTRIBUTE, Use(Scope.ATTRIBUTE, name))
            yield from [ANY_ATTRIBUTE] * (name in _REFLECTION)
        elif step.argval in _REFLECTION:
            yield ANY_ATTRIBUTE


def _access(load: dis.Instruction, following: Sequence[dis.Instruction]) -> tuple[Access, Any]:
    first, second = following[0], following[:2][-1]
    if _is_increment(load, following):
        return Access.INCREMENT, None
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD") and first.argval == "append":
        return Access.APPEND, None
    if first.opname in _CONSTANTS and type(first.argval) in (int, str):
        if second.opname == "BINARY_SUBSCR" or (second.opname, second.argrepr) == (
            "BINARY_OP",
            "[]",
        ):
            return Access.READ_ITEM, first.argval
        if second.opname == "STORE_SUBSCR":
            return Access.WRITE_ITEM, first.argval
    return Access.READ, None


def _is_increment(load: dis.Instruction, following: Sequence[dis.Instruction]) -> bool:
    rest = [each for each in following[:4] if each.opname != "SWAP"]
    return (
        len(rest) >= 3
        and load.opname in _LOADS
        and (rest[0].opname in _CONSTANTS and type(rest[0].argval) is int)
        and (rest[1].opname == "BINARY_OP" and rest[1].argrepr in ("+=", "-="))
        and (_STORES.get(rest[2].opname), rest[2].argval) == (_LOADS[load.opname], load.argval)
    )


def _named_attribute(arguments: Sequence[dis.Instruction]) -> str | None:
    """The name in `getattr(a.b, "name")` or `getattr(a.b, "name", constant)`."""
    rest = list(arguments[1:])
    while rest and rest[0].opname == "LOAD_ATTR":
        rest.pop(0)
    if len(rest) < 3 or rest[0].opname != "LOAD_CONST" or type(rest[0].argval) is not str:
        return None
    is_whole = rest[1].opname == "CALL" or (
        rest[1].opname in _CONSTANTS and rest[2].opname == "CALL"
    )
    return rest[0].argval if is_whole else None

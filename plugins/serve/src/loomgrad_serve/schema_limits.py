"""Refuses the schemas that llguidance would round, or on which it would overflow the stack.

It recurses for each level of a schema, through references too, and for each property of an object.
An overflow ends the whole process. With 8 MiB, it takes about twice these limits.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from loomgrad_serve.errors import ApiError

_MOST_LEVELS, _MOST_NAMES = 1000, 5000
_MOST_PATTERNS = 100  # each is compared with every other


def check_schema(schema: Mapping[str, Any], parameter: str) -> None:
    if problem := _problem(schema):
        raise ApiError(f"cannot follow the schema in {parameter}: {problem}", parameter)


def _problem(schema: Mapping[str, Any]) -> str | None:
    names, patterns = set[str](), set[str]()
    # A chain of references has each target once, so it is no deeper than the sum of these.
    levels: dict[tuple[int, str], int] = {}
    for each, level, base in _objects(schema, 1, 0):
        if isinstance(target := each.get("$ref"), str):
            levels[base, target] = max(level, levels.get((base, target), 0))
        names.update(each)  # of any object, since a constant's keys become properties too
        if isinstance(required := each.get("required"), list):
            names.update(name for name in required if isinstance(name, str))
        if isinstance(patterned := each.get("patternProperties"), dict):
            patterns.update(patterned)
        if number := next(_rounded([each.get("const"), each.get("enum")]), None):
            return f"the integer {number!s:.40} is past 2**53, and might be rounded"
    if sum(levels.values()) > _MOST_LEVELS:
        return f"its {len(levels)} different $refs could nest it over {_MOST_LEVELS} deep"
    if len(names) > _MOST_NAMES:
        return f"it has {len(names)} different names, and the most is {_MOST_NAMES}"
    if len(patterns) > _MOST_PATTERNS:
        return f"it has {len(patterns)} patternProperties, and the most is {_MOST_PATTERNS}"
    return None


def _objects(value: object, level: int, base: int) -> Iterator[tuple[Mapping[str, Any], int, int]]:
    """Each with its level, and the identity of the object whose `$id` its references start from."""
    if isinstance(value, dict):
        base = id(value) if isinstance(value.get("$id", value.get("id")), str) else base
        yield value, level, base
        for each in value.values():
            yield from _objects(each, level + 1, base)
    elif isinstance(value, list):
        for each in value:
            yield from _objects(each, level, base)


def _rounded(value: object) -> Iterator[int]:
    if isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _rounded(each)
    elif isinstance(value, int) and abs(value) > 2**53:
        yield value

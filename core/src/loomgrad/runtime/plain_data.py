"""Graphs and records as JSON, from which nothing can be made but a closed set of kinds.

The text is a list of rows, of which the last holds the whole value. A row is its kind and then its
items. An item is a JSON scalar, or `[n]` for the value of row n, which comes earlier. Equal values
share a row, so the text depends on no object's identity.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loomgrad.dtype import DType, to_dtype
from loomgrad.ops.registry import OPERATIONS, Operation
from loomgrad.pickling import RECORDS, fields_of
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops

_COLLECTIONS = {"tuple": tuple, "list": list, "frozenset": frozenset}
# Rows share values, so a short text can hold one that overflows the stack or takes years to hash.
_DEEPEST, _MOST_ITEMS = 64, 1 << 26


class NotPlainError(Exception):
    """A value is not of a kind that can be written, or its code cannot be identified."""


class Encoder:
    """`given` are objects that the reader has too, which are written as their positions."""

    def __init__(self, given: Sequence[object] = (), records: Mapping[str, type] = RECORDS) -> None:
        self._rows: dict[str, int] = {}
        self._nodes: dict[UOp, str] = {}
        self._items: dict[int, str] = {}
        self._alive: list[object] = []  # so that no other object gets the `id` of an item
        self._given = {id(each): position for position, each in enumerate(given)}
        self._kinds = {record: kind for kind, record in records.items()}

    def text(self, value: object) -> str:
        self.row("whole", [self.item(value)])
        return f"[{','.join(self._rows)}]"

    def row(self, kind: str, items: Iterable[str]) -> str:
        row = f"[{','.join([json.dumps(kind), *items])}]"
        return f"[{self._rows.setdefault(row, len(self._rows))}]"

    def item(self, value: Any) -> str:
        kind = type(value)
        if kind is int:
            return str(value)
        if value is None:
            return "null"
        if kind is UOp:
            return self._nodes.get(value) or self._graph(value)
        if (item := self._items.get(id(value))) is None:
            item = self._items[id(value)] = self._new_item(value)
            self._alive.append(value)
        return item

    def _graph(self, root: UOp) -> str:
        nodes, rows, item = self._nodes, self._rows, self.item
        for node in toposort([root], lambda each: each not in nodes):
            fields = f"{item(node.op)},{item(node.dtype)},{item(node.arg)},{item(node.tag)}"
            row = f'["node",{",".join([fields, *map(nodes.__getitem__, node.src)])}]'
            nodes[node] = f"[{rows.setdefault(row, len(rows))}]"
        return nodes[root]

    def _new_item(self, value: Any) -> str:
        kind: Any = type(value)
        if kind is tuple or kind is list:
            return self.row(kind.__name__, map(self.item, value))
        if kind is str or kind is bool or kind is float:
            return json.dumps(value)
        if kind in self._kinds:
            fields = [self.item(getattr(value, name)) for name in fields_of(kind)]
            return self.row("record", [json.dumps(self._kinds[kind]), *fields])
        if kind is Ops or kind is DType:
            return self.row("op" if kind is Ops else "dtype", [json.dumps(value.name)])
        if kind is frozenset:
            # Ops and dtypes hash by address, so their order must not number the rows.
            return self.row("frozenset", sorted(map(self.item, sorted(value, key=_name_of))))
        return self.other(value)

    def other(self, value: Any) -> str:
        """The item of a value that is not plain data."""
        if id(value) in self._given:
            return self.row("given", [str(self._given[id(value)])])
        if type(value) is Operation and OPERATIONS.get(value.name) is value:
            return self.row("operation", [json.dumps(value.name)])
        raise NotPlainError(f"{type(value).__name__} is not plain data")


def _name_of(value: object) -> str:
    return "" if isinstance(value, UOp) else repr(value)


def decode(text: bytes, given: Sequence[object] = (), records: Mapping[str, type] = RECORDS) -> Any:
    """Raises NotPlainError for a text that no `Encoder` of this process could have written.

    The text need not be trusted: it only chooses among `records`, ops, dtypes and operations.
    """
    values: list[Any] = []
    extents: dict[int, tuple[int, int]] = {}
    try:
        for kind, *items in json.loads(text, object_pairs_hook=_refuse_object):
            parts = [values[item[0]] if type(item) is list else item for item in items]
            if kind != "node":  # which is hashed and compared by its identity
                extents[len(values)] = _extent_of(items, extents)
            values.append(_value_of(kind, parts, given, records))
        return values[-1]
    except MemoryError:
        raise
    except Exception as error:  # the rules for a node's shape raise errors of any kind
        raise NotPlainError(f"a value cannot be read ({error!r})") from error


def _refuse_object(_: object) -> None:
    raise ValueError("a JSON object is not an item")


def _extent_of(items: list[Any], extents: Mapping[int, tuple[int, int]]) -> tuple[int, int]:
    """The depth of a row's value, and its number of items if nothing in it were shared."""
    depth, count = 1, len(items)
    for item in items:
        if type(item) is list:
            if item[0] < 0:
                raise ValueError("a row's number is negative")
            if inner := extents.get(item[0]):
                depth, count = max(depth, inner[0] + 1), count + inner[1]
    if depth > _DEEPEST or count > _MOST_ITEMS:
        raise ValueError("a value is too deep or too large")
    return depth, count


def _value_of(
    kind: str, parts: list[Any], given: Sequence[object], records: Mapping[str, type]
) -> object:
    match kind:
        case "node":
            return UOp(parts[0], parts[1], tuple(parts[4:]), parts[2], parts[3])
        case "record":
            record = records[parts[0]]
            return record(**dict(zip(fields_of(record), parts[1:], strict=True)))
        case "op":
            return Ops[parts[0]]
        case "dtype":
            return to_dtype(parts[0])
        case "operation":
            return OPERATIONS[parts[0]]
        case "given":
            return given[parts[0]]
        case "whole":
            return parts[0]
    return _COLLECTIONS[kind](parts)

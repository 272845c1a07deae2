"""Turns the compiler's objects into the numbered rows of a trace's tables."""

from __future__ import annotations

import inspect
import linecache
import textwrap
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from loomgrad.backend import Ops, UOp, dtypes, toposort
from loomgrad.extend import Line, line_of, render_node
from loomgrad_viz.records import Kind, Node, Rule, SourceLine, Tables
from loomgrad_viz.tiles import tile_listing

_OPERAND = "\0"
_LONGEST_PIECE = 300


def printable(text: object) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return str(text).encode(errors="backslashreplace").decode()


def operation_of(node: UOp) -> str:
    """The name of a named operation's node, and nothing for any other."""
    if node.op is not Ops.NAMED:
        return ""
    program = _tile_program(node)
    return printable(node.arg.operation.name if program is None else f"tile kernel {program.name}")


def _tile_program(node: UOp) -> Any:
    is_tiled = node.op is Ops.NAMED and node.arg.operation.name == "tile_kernel"
    return node.arg.keywords["program"] if is_tiled else None


class Numbering:
    def __init__(self) -> None:
        self._new = Tables()
        self._nodes: WeakKeyDictionary[UOp, int] = WeakKeyDictionary()
        self._node_count = 0
        self._kinds: dict[Kind, int] = {}
        self._lines: dict[Line, int] = {}
        self._rules: dict[Callable[..., Any], int] = {}

    def take_new_rows(self) -> Tables | None:
        new, self._new = self._new, Tables()
        return new if new.nodes or new.lines or new.rules else None

    def forget_nodes(self) -> None:
        """A node of the next graph gets a row of its own, since other lines may have made it."""
        self._nodes.clear()

    def node(self, root: UOp) -> int:
        nodes = self._nodes
        if (number := nodes.get(root)) is not None:
            return number
        for node in toposort([root], lambda node: node not in nodes):
            sources = tuple(nodes[source] for source in node.src)
            line = None if node.device is None else line_of(node)
            self._new.nodes.append(Node(self._kind(node), sources, line and self.line(line)))
            nodes[node] = self._node_count
            self._node_count += 1
        return nodes[root]

    def _kind(self, node: UOp) -> int:
        dtype = "" if node.dtype is dtypes.void else node.dtype.name
        pieces = render_node(node, [_OPERAND] * len(node.src)).split(_OPERAND)
        kind = Kind(
            node.op.name,
            printable(f"{dtype}{list(node.shape) or ''}"),
            "" if node.arg is None else repr(node.arg)[:_LONGEST_PIECE],
            tuple(printable(piece[:_LONGEST_PIECE]) for piece in pieces),
            operation_of(node),
            printable(tile_listing(tiled.instructions)) if (tiled := _tile_program(node)) else "",
        )
        if kind not in self._kinds:
            self._kinds[kind] = len(self._kinds)
            self._new.kinds.append(kind)
        return self._kinds[kind]

    def line(self, line: Line) -> int:
        if line not in self._lines:
            self._lines[line] = len(self._lines)
            file, number, function, gradient = line
            text = linecache.getline(file, number).strip()
            file, function, text = map(printable, (file, function, text))
            self._new.lines.append(SourceLine(file, number, function, text, gradient))
        return self._lines[line]

    def rule(self, function: Callable[..., Any]) -> int:
        if function not in self._rules:
            self._rules[function] = len(self._rules)
            try:
                file, (lines, number) = inspect.getfile(function), inspect.getsourcelines(function)
            except (OSError, TypeError):  # typed at a prompt, or not a function
                file, lines, number = "", [], 0
            name, doc = getattr(function, "__name__", repr(function)), function.__doc__ or ""
            source = textwrap.dedent("".join(lines))
            self._new.rules.append(Rule(name, printable(file), number, doc, source))
        return self._rules[function]

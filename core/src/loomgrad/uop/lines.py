"""The line of the user's program that made each tensor node. It is kept only for debugging.

Equal graphs share their nodes and one executable, whichever lines wrote them. So a node of the
graph that is being compiled has a *position* instead, in a list of lines that each run brings.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from loomgrad.settings import DEBUG_NANS, VIZ, scoped
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp


class Line(NamedTuple):
    """With `gradient`, the node is part of the gradient of what this line computed."""

    file: str
    number: int
    function: str
    gradient: bool = False


Lines: TypeAlias = tuple[Line | None, ...]


class _Compiled(NamedTuple):
    lines: Lines
    positions: WeakKeyDictionary[UOp, int]


_NOTHING = _Compiled((), WeakKeyDictionary())
_libraries = [os.path.dirname(os.path.dirname(__file__)) + os.sep]
_lines: WeakKeyDictionary[UOp, Line] = WeakKeyDictionary()
_versions: WeakKeyDictionary[UOp, Line] = WeakKeyDictionary()
_compiled = ContextVar("compiled", default=_NOTHING)
_credited: ContextVar[Line | None] = ContextVar("credited", default=None)


def keeps_lines() -> bool:
    return bool(VIZ.value or DEBUG_NANS.value)


def line_of(node: UOp) -> Line | None:
    """None for a node that a pass made from nothing."""
    lines, positions = _compiled.get()
    return lines[positions[node]] if node in positions else _lines.get(node)


def position_of(node: UOp) -> int | None:
    """Where a `Run` has the line of this node, which is of the graph that is being compiled."""
    return _compiled.get().positions.get(node)


def _prevails(line: Line | None, known: Line | None) -> bool:
    """Where equal nodes meet, a forward line wins over a gradient's, and else the first."""
    return line is not None and (known is None or known.gradient > line.gradient)


def inherit_line(new: UOp, old: UOp) -> None:
    lines, positions = _compiled.get()
    if old in positions:
        if _prevails(lines[positions[old]], lines[positions[new]] if new in positions else None):
            positions[new] = positions[old]
    elif _prevails(_lines.get(old), _lines.get(new)):
        _lines[new] = _lines[old]


def listed_lines(positions: Mapping[UOp, int], count: int) -> Lines:
    """The lines of these tensor nodes, each at its position. Sources come first."""
    lines: list[Line | None] = [None] * count
    for node, line in _lines_in_this_graph(list(positions)).items():
        lines[positions[node]] = lines[positions[node]] or line  # not that of a DETACH over it
    return tuple(lines)


def _lines_in_this_graph(nodes: list[UOp]) -> dict[UOp, Line]:
    """A node has the line that first made it, which need not be the one that wrote it here.

    So an expression takes the line of its version, and what is made of constants alone, as any
    graph may make it, takes that of its consumer.
    """
    varying: set[UOp] = set()
    for node in nodes:
        if node.op in (Ops.BUFFER, Ops.PARAM) or not varying.isdisjoint(node.src):
            varying.add(node)
    found: dict[UOp, Line] = {}
    for node in reversed(nodes):
        if node.op is Ops.BUFFER:
            line, first = _versions.get(node), _lines.get(node.src[0]) if node.src else None
            if line and node.src and node.src[0] in varying:  # which is all that a copy has
                found[node] = line
        else:
            line, first = found.get(node) or _lines.get(node), _lines.get(node)
            found |= {node: line} if line else {}
        for source in filter(_lines.__contains__, node.src):
            is_same_expression = _lines[source] == first and not _lines[source].gradient
            if line and (is_same_expression or source not in varying):
                found.setdefault(source, line)
    return {node: found[node] for node in nodes if node in found}


def begin_compiling(nodes: Iterable[UOp], lines: Lines) -> None:
    """Gives these nodes their positions, and forgets those of the graph before."""
    positions: WeakKeyDictionary[UOp, int] = WeakKeyDictionary()
    for position, (node, line) in enumerate(zip(nodes, lines, strict=True)):
        if _prevails(line, lines[positions[node]] if node in positions else None):
            positions[node] = position
    _compiled.set(_Compiled(lines, positions))


def note_line(root: UOp) -> None:
    """Gives the running line to the new nodes under `root`. Constants are shared, and get none."""
    line = _credited.get() or users_line()
    pending = [root]
    while pending:
        node = pending.pop()
        if node.device is not None and node.op is not Ops.BUFFER and node not in _lines:
            _lines[node] = line
            pending += node.src


def note_version(version: UOp) -> None:
    """As `note_line`, for the expression of a new storage version."""
    with crediting(line := _credited.get() or users_line()):
        note_line(version.src[0])
    _versions[version] = line


def crediting(line: Line | None) -> AbstractContextManager[None]:
    """The block's tensors are put down to `line`, rather than to the running one."""
    return scoped(_credited, line)


def differentiating(node: UOp) -> AbstractContextManager[None]:
    """What the block notes is the gradient of the line of `node`."""
    line = _lines.get(node.src[0] if node.op is Ops.BUFFER else node)
    return crediting(line and line._replace(gradient=True))


def skip_lines_under(folder: str) -> None:
    """Marks a library's code, whose tensors are put down to the line that called it."""
    _libraries.append(os.path.join(folder, ""))


def users_line() -> Line:
    """The innermost running line outside the core and such libraries."""
    frame, libraries = sys._getframe(), tuple(_libraries)
    while frame.f_back and frame.f_code.co_filename.startswith(libraries):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname)

"""The line of the user's program that made each tensor node. It is kept only under `VIZ=1`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from loomgrad.uop.op import Ops

if TYPE_CHECKING:
    from loomgrad.uop.node import UOp

_OUR_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Line(NamedTuple):
    """With `gradient`, the node is part of the gradient of what this line computed."""

    file: str
    number: int
    function: str
    gradient: bool = False


_lines: WeakKeyDictionary[UOp, Line] = WeakKeyDictionary()


def line_of(node: UOp) -> Line | None:
    """None for a node that a pass made from nothing."""
    return _lines.get(node)


def inherit_line(new: UOp, old: UOp) -> None:
    if (line := _lines.get(old)) is not None:
        _lines[new] = line


def note_users_line(root: UOp) -> None:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame = frame.f_back
    _spread(Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname), root)


def note_gradient(gradient: UOp, of: UOp) -> None:
    if (line := _lines.get(of)) is not None:
        _spread(line._replace(gradient=True), gradient)


def _spread(line: Line, root: UOp) -> None:
    """Gives `line` to the new nodes under `root`. Constants are shared, and so get none."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node.device is not None and node.op is not Ops.BUFFER and node not in _lines:
            _lines[node] = line
            pending += node.src

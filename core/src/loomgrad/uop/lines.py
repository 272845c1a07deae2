"""The line of the user's program that made each tensor node. It is kept only for debugging."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

from loomgrad.settings import DEBUG_NANS, VIZ
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp

_OUR_FILES = os.path.dirname(os.path.dirname(__file__)) + os.sep


class Line(NamedTuple):
    """With `gradient`, the node is part of the gradient of what this line computed."""

    file: str
    number: int
    function: str
    gradient: bool = False


_lines: WeakKeyDictionary[UOp, Line] = WeakKeyDictionary()
_differentiated: ContextVar[Line | None] = ContextVar("differentiated", default=None)


def keeps_lines() -> bool:
    return bool(VIZ.value or DEBUG_NANS.value)


def line_of(node: UOp) -> Line | None:
    """None for a node that a pass made from nothing."""
    return _lines.get(node)


def inherit_line(new: UOp, old: UOp) -> None:
    """Where equal nodes meet, a forward line wins over a gradient's, and else the first."""
    line, known = _lines.get(old), _lines.get(new)
    if line is not None and (known is None or known.gradient > line.gradient):
        _lines[new] = line


def note_line(root: UOp) -> None:
    """Gives the running line to the new nodes under `root`. Constants are shared, and get none."""
    line = _differentiated.get() or users_line()
    pending = [root]
    while pending:
        node = pending.pop()
        if node.device is not None and node.op is not Ops.BUFFER and node not in _lines:
            _lines[node] = line
            pending += node.src


@contextmanager
def differentiating(node: UOp) -> Iterator[None]:
    """What the block notes is the gradient of the line of `node`."""
    line = _lines.get(node.src[0] if node.op is Ops.BUFFER else node)
    token = _differentiated.set(line and line._replace(gradient=True))
    try:
        yield
    finally:
        _differentiated.reset(token)


def users_line() -> Line:
    """The innermost running line outside the core."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OUR_FILES):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_qualname)

"""Puts tensors down to the lines of the user's PyTorch program, for the viewer."""

from __future__ import annotations

import os
import re
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

from torch.fx import Interpreter, Node

from loomgrad.extend import VIZ, Line, crediting, skip_lines_under

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)$', re.MULTILINE)
_LIBRARIES = tuple(
    os.path.join(folder, "")
    for name in ("torch", "loomgrad_aten", "loomgrad_dynamo", "loomgrad_torch")
    for folder in getattr(find_spec(name), "submodule_search_locations", ())
)
for _folder in _LIBRARIES:
    skip_lines_under(_folder)


def at_line_of(node: Node) -> AbstractContextManager[None]:
    """The block's tensors are of the innermost line of the user's that Dynamo saw for `node`."""
    frames = _FRAME.findall(node.stack_trace or "") if VIZ.value else []
    if not frames:
        return nullcontext()
    file, number, function = ([x for x in frames if not x[0].startswith(_LIBRARIES)] or frames)[-1]
    is_gradient = node.meta.get("partitioner_tag") == "is_backward"
    return crediting(Line(file, int(number), function, is_gradient))


class LineKeeper(Interpreter):
    """Runs a graph as its generated code does, which has no lines of the user's."""

    def run_node(self, n: Node) -> Any:
        with at_line_of(n):
            return super().run_node(n)

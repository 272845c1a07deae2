"""Writes the backend guide's table of `Target`'s fields from their docstrings."""

from __future__ import annotations

import ast
import inspect
import itertools
import re
from pathlib import Path

from loomgrad.backend import Target

GUIDE = Path(__file__).resolve().parents[1] / "docs" / "backend-guide.md"
_HEAD = "| Field | Default | Meaning |\n|---|---|---|\n"


def table() -> str:
    rows = []
    (definition,) = ast.parse(inspect.getsource(Target)).body
    for field, following in itertools.pairwise(ast.iter_child_nodes(definition)):
        if isinstance(field, ast.AnnAssign):
            default = f"`{ast.unparse(field.value)}`" if field.value else ""
            meaning = " ".join(ast.literal_eval(ast.unparse(following)).split())
            rows.append(f"| `{ast.unparse(field.target)}` | {default} | {meaning} |\n")
    return _HEAD + "".join(rows)


def current_guide() -> str:
    return re.sub(re.escape(_HEAD) + r"(\|.*\n)*", lambda _: table(), GUIDE.read_text("utf-8"))


if __name__ == "__main__":
    GUIDE.write_text(current_guide(), "utf-8")

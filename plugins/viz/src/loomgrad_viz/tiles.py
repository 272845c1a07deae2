"""A tile kernel's instructions as text."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from loomgrad.backend import UOp, dtypes


def tile_listing(instructions: Iterable[tuple[Any, ...]]) -> str:
    """Each value is `%n`. An axis is a size, or the loop whose block it is."""
    lines, depth = [], 0
    for number, (kind, dtype, shape, inputs, arg) in enumerate(instructions):
        depth -= kind == "end"
        axes = ", ".join(str(axis) if isinstance(axis, int) else f"%{axis[0]}" for axis in shape)
        result = "" if dtype is dtypes.void else f"%{number}: {dtype.name}[{axes}] = "
        operands = ", ".join(f"%{each}" for each in inputs)
        lines.append(f"{'  ' * depth}{result}{kind}({operands})  {_detail(kind, arg)}".rstrip())
        depth += kind == "loop"
    return "\n".join(lines)


def _detail(kind: str, arg: Any) -> str:
    if kind == "loop":
        blocks = "that the compiler chooses" if arg.size is None else f"of {arg.size}"
        return f"# {'grid' if arg.is_grid else 'range'}, in blocks {blocks}"
    if kind in ("load", "store"):
        return f"# array {arg.array}, of {list(arg.shape)}"
    return "" if arg is None else f"# {arg.render() if isinstance(arg, UOp) else arg}"

"""Inclusive bounds on a node's value, from the bounds of its sources."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from loomgrad.dtype import Scalar, dtypes
from loomgrad.uop.opcodes import COMPARISON, Ops
from loomgrad.uop.scalar import truncating_divide
from loomgrad.uop.shapes import upper

if TYPE_CHECKING:
    from loomgrad.uop.graph import UOp

Interval: TypeAlias = tuple[int, int]


def bounds_of(node: UOp) -> tuple[Scalar, Scalar]:
    if node.op is Ops.CONST:
        return node.arg, node.arg
    if node.op is Ops.DEFINE_VAR:
        return node.arg.low, node.arg.high
    dtype = node.dtype
    found = None if dtype.is_float else _exact_interval(node)
    if found and (dtype is dtypes.index or dtype.min <= found[0] <= found[1] <= dtype.max):
        return found
    return dtype.min, dtype.max  # nothing is known, or the value may wrap


def _exact_interval(node: UOp) -> Interval | None:
    if node.op is Ops.IOTA:
        return 0, max(upper(node.arg[0]) - 1, 0)
    if node.op in (Ops.GROUP_ID, Ops.THREAD_ID):
        return 0, node.arg - 1
    rule = _RULES.get(node.op)
    if rule is None or any(source.dtype.is_float for source in node.src):
        return None
    if node.dtype is dtypes.bool and node.op not in _LOGICAL:
        return None
    return rule(*((int(source.vmin), int(source.vmax)) for source in node.src))


def _corners(function: Callable[[int, int], int], a: Interval, b: Interval) -> Interval:
    values = [function(x, y) for x in a for y in b]
    return min(values), max(values)


def _quotient(a: Interval, b: Interval) -> Interval:
    if b[0] > 0 or b[1] < 0:
        return _corners(truncating_divide, a, b)
    largest = max(abs(a[0]), abs(a[1]))
    return (0 if a[0] >= 0 and b[0] >= 0 else -largest), largest


def _remainder(a: Interval, b: Interval) -> Interval:
    largest = max(abs(b[0]), abs(b[1]), 1) - 1
    return max(min(a[0], 0), -largest), min(max(a[1], 0), largest)


def _floor_quotient(a: Interval, b: Interval) -> Interval:
    return _corners(int.__floordiv__, a, (max(b[0], 1), max(b[1], 1)))


def _floor_remainder(a: Interval, b: Interval) -> Interval:
    largest = max(b[1] - 1, 0)
    return 0, min(largest, a[1]) if a[0] >= 0 else largest


def _and(a: Interval, b: Interval) -> Interval | None:
    highs = [high for low, high in (a, b) if low >= 0]
    return (0, min(highs)) if highs else None


def _or(a: Interval, b: Interval) -> Interval | None:
    return (0, (1 << max(a[1], b[1]).bit_length()) - 1) if min(a[0], b[0]) >= 0 else None


def _shift_right(a: Interval, b: Interval) -> Interval | None:
    return _corners(int.__rshift__, a, b) if 0 <= b[0] <= b[1] < 64 else None


def _equal(a: Interval, b: Interval) -> Interval:
    return a[0] == a[1] == b[0] == b[1], a[0] <= b[1] and b[0] <= a[1]


def _unequal(a: Interval, b: Interval) -> Interval:
    always, ever = _equal(a, b)
    return not ever, not always


_LOGICAL = COMPARISON | {Ops.AND, Ops.OR, Ops.WHERE}
_RULES: dict[Ops, Callable[..., Interval | None]] = {
    Ops.RANGE: lambda size: (0, max(size[1] - 1, 0)),
    Ops.BIND: lambda variable, _: variable,
    Ops.CAST: lambda a: a,
    Ops.NEG: lambda a: (-a[1], -a[0]),
    Ops.ADD: lambda a, b: (a[0] + b[0], a[1] + b[1]),
    Ops.SUB: lambda a, b: (a[0] - b[1], a[1] - b[0]),
    Ops.MUL: lambda a, b: _corners(int.__mul__, a, b),
    Ops.MAX: lambda a, b: _corners(max, a, b),
    Ops.MIN: lambda a, b: _corners(min, a, b),
    Ops.IDIV: _quotient,
    Ops.QUOTIENT: _quotient,
    Ops.MOD: _remainder,
    Ops.REMAINDER: _remainder,
    Ops.FLOORDIV: _floor_quotient,
    Ops.FLOORMOD: _floor_remainder,
    Ops.AND: _and,
    Ops.OR: _or,
    Ops.XOR: _or,
    Ops.SHR: _shift_right,
    Ops.CMPLT: lambda a, b: (a[1] < b[0], a[0] < b[1]),
    Ops.CMPLE: lambda a, b: (a[1] <= b[0], a[0] <= b[1]),
    Ops.CMPEQ: _equal,
    Ops.CMPNE: _unequal,
    Ops.WHERE: lambda _, a, b: (min(a[0], b[0]), max(a[1], b[1])),
}

"""Asks z3 about integer and boolean expressions. z3 is an optional dependency."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import z3

from loomgrad.dtype import dtypes
from loomgrad.errors import SpecError
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops

Term: TypeAlias = Any  # a z3 integer: a bool is 0 or 1

_EXACT_BITS = 16  # wider bitwise results, and wider values that have wrapped, count as unknown
_MOST_EFFORT = 100_000_000  # in z3's own steps, so that a busy machine gives the same answer


def _truncated(a: Term, b: Term) -> Term:
    return z3.If(b == 0, 0, z3.If(a >= 0, a / b, -(-a / b)))  # z3's remainder is never negative


_MEANINGS: dict[Ops, Callable[..., Term]] = {
    Ops.CAST: lambda a: a,
    Ops.NEG: operator.neg,
    Ops.ABS: z3.Abs,
    Ops.ADD: operator.add,
    Ops.SUB: operator.sub,
    Ops.MUL: operator.mul,
    Ops.MAX: lambda a, b: z3.If(a > b, a, b),
    Ops.MIN: lambda a, b: z3.If(a < b, a, b),
    Ops.FLOORDIV: operator.truediv,
    Ops.FLOORMOD: operator.mod,
    **dict.fromkeys((Ops.IDIV, Ops.QUOTIENT), _truncated),
    **dict.fromkeys(
        (Ops.MOD, Ops.REMAINDER), lambda a, b: z3.If(b == 0, 0, z3.If(a >= 0, a % b, -(-a % b)))
    ),
    Ops.CMPLT: operator.lt,
    Ops.CMPLE: operator.le,
    Ops.CMPEQ: operator.eq,
    Ops.CMPNE: operator.ne,
    Ops.WHERE: lambda condition, a, b: z3.If(condition == 1, a, b),
}
_BITWISE = {Ops.AND: operator.and_, Ops.OR: operator.or_, Ops.XOR: operator.xor}
_LOGIC = {Ops.AND: z3.And, Ops.OR: z3.Or, Ops.XOR: z3.Xor}
_UNDERSTOOD = {*_MEANINGS, *_BITWISE, Ops.SHL, Ops.SHR}


class Solver:
    """What it has no formula for, such as a load, may be anything within the node's bounds.

    A vector stands for any one of its lanes, so that all IOTAs of one width agree.
    """

    def __init__(self) -> None:
        self._terms: dict[UOp, Term] = {}
        self._unknowns: dict[UOp, tuple[Term, Term]] = {}  # each with the fact of its bounds

    def example(self, conditions: Iterable[UOp], of: UOp) -> dict[UOp, int] | None:
        """Values of the unknowns, and last of `of`, that make all `conditions` true, if any do."""
        conditions = list(conditions)
        nodes = toposort([of, *conditions], sources=_operands)
        for node in nodes:
            if node not in self._terms:
                self._terms[node] = self._translate(node)
        unknowns = [node for node in nodes if node in self._unknowns]
        solver = z3.SimpleSolver()
        solver.set(rlimit=_MOST_EFFORT)
        solver.add(*[self._unknowns[node][1] for node in unknowns])
        solver.add(*[self._terms[condition] == 1 for condition in conditions])
        if (answer := solver.check()) == z3.unknown:
            raise SpecError(f"z3 cannot decide {conditions[-1].render()}", conditions[-1])
        if answer == z3.unsat:
            return None
        model = solver.model()
        return {node: model.eval(self._terms[node], True).as_long() for node in (*unknowns, of)}

    def _translate(self, node: UOp) -> Term:
        if node.op is Ops.CONST:
            return z3.IntVal(int(node.arg))
        operands = [self._terms[source] for source in _operands(node)]
        value = _meaning(node, *operands) if operands else None
        if value is None:
            return self._unknown(node)
        if node.dtype is dtypes.bool:
            return z3.If(value if z3.is_bool(value) else value != 0, 1, 0)
        low, high = node.dtype.min, node.dtype.max
        if node.dtype is dtypes.index or (node.vmin, node.vmax) != (low, high):
            return value
        if 8 * node.dtype.itemsize <= _EXACT_BITS:
            return (value - low) % (high - low + 1) + low
        return z3.If(z3.And(low <= value, value <= high), value, self._unknown(node))

    def _unknown(self, node: UOp) -> Term:
        unknown = z3.Int(f"u{len(self._unknowns)}")
        self._unknowns[node] = unknown, z3.And(int(node.vmin) <= unknown, unknown <= int(node.vmax))
        return unknown


def _operands(node: UOp) -> tuple[UOp, ...]:
    """The sources that a node's formula is written with: none if it is an unknown."""
    if node.op not in _UNDERSTOOD or any(each.dtype.is_float for each in (node, *node.src)):
        return ()
    return node.src


def _meaning(node: UOp, *operands: Term) -> Term | None:
    op, last = node.op, node.src[-1]
    if op in (Ops.QUOTIENT, Ops.REMAINDER) and node.src[0].vmin >= 0 and last.vmin > 0:
        op = Ops.FLOORDIV if op is Ops.QUOTIENT else Ops.FLOORMOD
    if op in _MEANINGS:
        return _MEANINGS[op](*operands)
    a, b = operands
    constant = int(last.arg) if last.op is Ops.CONST else -1
    if op in (Ops.SHL, Ops.SHR):
        return None if constant < 0 else a * 2**constant if op is Ops.SHL else a / 2**constant
    if node.dtype is dtypes.bool:
        return _LOGIC[op](a == 1, b == 1)
    if op is Ops.AND and constant >= 0 and (constant + 1).bit_count() == 1:
        return a % (constant + 1)
    bits = 1 + max(int(end).bit_length() for each in node.src for end in (each.vmin, each.vmax))
    if bits > _EXACT_BITS:
        return None
    return z3.BV2Int(_BITWISE[op](z3.Int2BV(a, bits), z3.Int2BV(b, bits)), is_signed=True)

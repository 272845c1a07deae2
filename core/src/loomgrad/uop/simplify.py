"""Rules that hold for every dtype. Those on floats keep IEEE results, signed zeros included."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable

from loomgrad.dtype import dtypes
from loomgrad.uop.algebra import index_rules
from loomgrad.uop.args import Size
from loomgrad.uop.graph import FALSE, TRUE, UOp
from loomgrad.uop.opcodes import ALU, COMPARISON, ELEMENTWISE, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.rewrite import Rewriter, graph_rewrite
from loomgrad.uop.scalar import apply_op, reinterpret

value_rules = PatternMatcher()
_x, _y = UPat.var("x"), UPat.var("y")
_int, _flag = UPat.var("x", dtypes.ints), UPat.var("x", dtypes.bool)
_INTEGERS = (*dtypes.ints, dtypes.index)


@value_rules.rule(UPat(ELEMENTWISE, name="x"))
def fold_constants(x: UOp) -> UOp | None:
    """An op on constants is a constant."""
    for source in x.src:
        if source.op is not Ops.CONST:
            return None
    if x.op is Ops.BITCAST:
        value = reinterpret(x.src[0].arg, x.src[0].dtype, x.dtype)
        return x.const_like(value) if value == value else None  # a constant has no NaN payload
    return x.const_like(apply_op(x.op, x.dtype, *[source.arg for source in x.src]))


@value_rules.rule(
    UPat(COMPARISON, name="x"), UPat(ALU - {Ops.ADD, Ops.MUL}, dtypes.index, name="x")
)
def fold_bounds(x: UOp) -> UOp | None:
    """An integer with one possible value is that value."""
    return x.const_like(x.vmin) if x.vmin == x.vmax else None


@value_rules.rule(
    UPat(Ops.MUL, dtypes.all, [_x, UPat.const(None, 1)]),
    UPat(Ops.ADD, dtypes.ints, [_x, UPat.const(None, 0)]),
    _x / 1, _int - 0, _int // 1, _x | 0, _x ^ 0, _x << 0, _x >> 0, _x & _x, _x | _x,
    _flag & True, _flag.ne(True).ne(True), UPat.var().where(_x, _x),
)  # fmt: skip
def drop_identity(x: UOp) -> UOp:
    """An op with its identity, or an idempotent one, changes nothing."""
    return x


@value_rules.rule(
    UPat(Ops.AND, src=[UPat(), UPat.const(None, 0).named("x")]),
    UPat(Ops.OR, src=[UPat(), UPat.const(dtypes.bool, True).named("x")]),
    UPat(Ops.MUL, dtypes.ints, [UPat(), UPat.const(None, 0).named("x")]),
)
def keep_absorbing(x: UOp) -> UOp:
    """An op with its absorbing element gives that element. Floats have none: inf * 0 is NaN."""
    return x


@value_rules.rule(UPat(Ops.FDIV, src=(_x, UPat.cvar("c"))))
def multiply_by_exact_reciprocal(x: UOp, c: UOp) -> UOp | None:
    """x / c is x * (1 / c) when c is a power of two."""
    if abs(math.frexp(c.arg)[0]) == 0.5 and x.dtype.convert(1 / c.arg) * c.arg == 1:
        return x * (1 / float(c.arg))
    return None


@value_rules.rule(UPat.cvar("c").where(_x, _y))
def choose_known_branch(c: UOp, x: UOp, y: UOp) -> UOp:
    """A constant condition picks its branch."""
    return x if c.arg else y


@value_rules.rule(UPat((Ops.MAX, Ops.MIN), _INTEGERS, [_x, _y], name="node"))
def choose_known_extreme(node: UOp, x: UOp, y: UOp) -> UOp | None:
    """Of two integers whose bounds do not overlap, the larger is known."""
    return (y if node.op is Ops.MAX else x) if x.vmax <= y.vmin else None


@value_rules.rule(UPat(Ops.CAST, src=(UPat(Ops.CAST, src=(_x,), name="middle"),), name="node"))
def skip_lossless_cast(node: UOp, middle: UOp, x: UOp) -> UOp | None:
    """A cast that keeps every value need not come before another."""
    if x.dtype.is_float:
        exact = middle.dtype.is_float and middle.dtype.itemsize >= max(4, x.dtype.itemsize)
    else:
        exact = middle.dtype.is_int and middle.dtype.min <= x.vmin and x.vmax <= middle.dtype.max
    return x.cast(node.dtype) if exact else None


@value_rules.rule(UPat((Ops.CAST, Ops.BITCAST), src=(_x,), name="node"))
def drop_idle_cast(node: UOp, x: UOp) -> UOp | None:
    """A cast to the same dtype does nothing, and two bitcasts are one."""
    if node.op is x.op is Ops.BITCAST:
        return x.src[0].bitcast(node.dtype)
    return x if x.dtype is node.dtype else None


@value_rules.rule(UPat(Ops.LOAD, name="load"))
def skip_closed_load(load: UOp) -> UOp | None:
    """A load whose gate is always false gives zero."""
    return load.const_like(0) if load.src[2] is FALSE else None


@value_rules.rule(UPat.var("gate").where(UPat(Ops.LOAD, name="load"), UPat.cvar("other")))
def trust_gate(gate: UOp, load: UOp, other: UOp) -> UOp | None:
    """A load is already zero where its gate is false."""
    if other is load.const_like(0) and conjuncts(gate) <= conjuncts(load.src[2]):
        return load
    return None


def conjunction(conditions: Iterable[UOp]) -> UOp:
    return functools.reduce(operator.and_, conditions, TRUE)


def conjuncts(gate: UOp) -> set[UOp]:
    """The conditions that must all hold for `gate` to."""
    found, pending = set(), [gate]
    while pending:
        part = pending.pop()
        if part.op is Ops.AND:
            pending += part.src
        elif part is not TRUE:
            found.add(part)
    return found


simplifying_rules = value_rules + index_rules


_MOST_REMEMBERED = 30_000
_remembering = Rewriter(simplifying_rules, name="simplify")


def simplify(root: UOp) -> UOp:
    """`root` after constant folding and index algebra.

    Kernels repeat their indices, so results are remembered, but not those that hold a tensor.
    """
    global _remembering
    if root.device is not None:
        return graph_rewrite(root, simplifying_rules, name="simplify")
    if len(_remembering.done) > _MOST_REMEMBERED:
        _remembering = Rewriter(simplifying_rules, name="simplify")
    return _remembering(root)


def evaluate(node: UOp, values: dict[UOp, int] | None = None) -> int:
    """The value of an integer expression, given those of its unbound variables."""
    known: dict[UOp, int] = dict(values or {})
    for part in node.toposort():
        if part.op is Ops.CONST:
            known[part] = part.arg
        elif part.op is Ops.BIND:
            known[part] = part.val
        elif part.op is not Ops.DEFINE_VAR:
            known[part] = int(apply_op(part.op, part.dtype, *[known[s] for s in part.src]))
    return known[node]


def bound_value(size: Size) -> int:
    return size if isinstance(size, int) else evaluate(size)


def resolve(condition: UOp | bool, default: bool = True) -> bool:
    """The truth of `condition`, or `default` if that depends on its variables.

    >>> n = UOp.variable("n", 1, 9)
    >>> resolve(n < 10, False), resolve(n < 5, False)
    (True, False)
    """
    if not isinstance(condition, UOp):
        return bool(condition)
    simple = simplify(condition.ne(0))
    return bool(simple.vmin) if simple.vmin == simple.vmax else default

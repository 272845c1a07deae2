"""Integer division that never traps, and arithmetic on bools."""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat

integer_rules = PatternMatcher()
_a, _b = UPat.var("a"), UPat.var("b")
_ON_BOOLS = {Ops.ADD: Ops.OR, Ops.MAX: Ops.OR, Ops.MUL: Ops.AND, Ops.MIN: Ops.AND, Ops.SUB: Ops.XOR}


@integer_rules.rule(UPat((Ops.IDIV, Ops.MOD), src=(_a, _b), name="node"))
def guard_division(node: UOp, a: UOp, b: UOp) -> UOp:
    """Machines trap on a zero divisor, and on the lowest integer over -1."""
    op = Ops.QUOTIENT if node.op is Ops.IDIV else Ops.REMAINDER
    if b.vmin > 0 or b.vmax < -1:
        return a.alu(op, b)
    if b.vmin >= 0:
        return b.eq(0).where(0, a.alu(op, b.maximum(1)))
    result = a.alu(op, (b.eq(0) | b.eq(-1)).where(1, b))
    return b.eq(0).where(0, b.eq(-1).where(-result, result))


@integer_rules.rule(UPat((Ops.FLOORDIV, Ops.FLOORMOD), src=(_a, _b), name="node"))
def truncate_instead(node: UOp, a: UOp, b: UOp) -> UOp:
    """Floor division is truncating division of a dividend that is first made positive."""
    if b.op is Ops.CONST and (divisor := int(b.arg)).bit_count() == 1:
        return a >> divisor.bit_length() - 1 if node.op is Ops.FLOORDIV else a & divisor - 1
    b = b if b.vmin > 0 else b.maximum(1)  # a symbolic size may be 0, where nothing is used
    lift = max(0, -(int(a.vmin) // int(b.vmin)))
    if lift and max(a.vmax, 0) + lift * b.vmax >= 1 << 31:  # lifting would need wider indices
        remainder = a.alu(Ops.REMAINDER, b)
        below = (remainder < 0).cast(a.dtype)
        return remainder + below * b if node.op is Ops.FLOORMOD else a.alu(Ops.QUOTIENT, b) - below
    a = a + b * lift if lift else a
    if node.op is Ops.FLOORMOD:
        return a.alu(Ops.REMAINDER, b)
    return a.alu(Ops.QUOTIENT, b) - lift if lift else a.alu(Ops.QUOTIENT, b)


@integer_rules.rule(UPat(_ON_BOOLS, dtypes.bool, name="node"))
def use_logic(node: UOp) -> UOp:
    """Arithmetic on bools is logic."""
    return node.replace(op=_ON_BOOLS[node.op])


@integer_rules.rule(UPat((Ops.CMPLT, Ops.CMPLE), src=(UPat.var("a", dtypes.bool), _b), name="node"))
def order_bools(node: UOp, a: UOp, b: UOp) -> UOp:
    """False is less than true."""
    return a.logical_not().alu(Ops.AND if node.op is Ops.CMPLT else Ops.OR, b)


@integer_rules.rule(UPat(Ops.ABS, (*dtypes.ints, dtypes.index, dtypes.bool), (_a,)))
def negate_if_negative(a: UOp) -> UOp:
    """An integer's ABS is a select between x and -x. Only floats keep the op."""
    return a if a.vmin >= 0 else (a < 0).where(-a, a)


@integer_rules.rule(UPat(Ops.CAST, dtypes.bool, (_a,)), UPat(Ops.BITCAST, dtypes.bool, (_a,)))
def compare_with_zero(a: UOp) -> UOp:
    """Anything but zero is true."""
    return a.ne(0)


@integer_rules.rule(UPat(Ops.BITCAST, src=(UPat.var("a", dtypes.bool),), name="node"))
def bool_as_byte(node: UOp, a: UOp) -> UOp:
    """A bool is stored as the byte 0 or 1."""
    return a.cast(dtypes.uint8).bitcast(node.dtype)

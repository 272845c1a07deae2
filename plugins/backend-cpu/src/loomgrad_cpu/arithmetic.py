"""Elementwise ops as LLVM instructions."""

from __future__ import annotations

import math

from loomgrad.backend import COMPARISON, DType, Ops, UOp, dtypes
from loomgrad_cpu.ir import Function, Type, Value, constant, zeros

SELDOM_NEEDED = "seldom needed"
"""The `arg` of a call of libm whose result is not used where its operand is zero."""

# For floats, for signed integers, and for unsigned ones and bools.
_OPCODES = {
    Ops.ADD: ("fadd", "add", "add"),
    Ops.SUB: ("fsub", "sub", "sub"),
    Ops.MUL: ("fmul", "mul", "mul"),
    Ops.FDIV: ("fdiv", "", ""),
    Ops.FMOD: ("frem", "", ""),
    Ops.QUOTIENT: ("", "sdiv", "udiv"),
    Ops.REMAINDER: ("", "srem", "urem"),
    Ops.AND: ("", "and", "and"),
    Ops.OR: ("", "or", "or"),
    Ops.XOR: ("", "xor", "xor"),
    Ops.SHL: ("", "shl", "shl"),
    Ops.SHR: ("", "ashr", "lshr"),
    Ops.CMPLT: ("fcmp olt", "icmp slt", "icmp ult"),
    Ops.CMPLE: ("fcmp ole", "icmp sle", "icmp ule"),
    Ops.CMPEQ: ("fcmp oeq", "icmp eq", "icmp eq"),
    Ops.CMPNE: ("fcmp une", "icmp ne", "icmp ne"),
    Ops.MAX: ("fcmp ogt", "icmp sgt", "icmp ugt"),
    Ops.MIN: ("fcmp olt", "icmp slt", "icmp ult"),
}
_INTRINSICS = {
    Ops.ABS: "fabs", Ops.SQRT: "sqrt", Ops.TRUNC: "trunc", Ops.FLOOR: "floor", Ops.ROUND: "rint",
    Ops.MULACC: "fmuladd",
}  # fmt: skip


def elementwise(f: Function, node: UOp, kind: Type, operands: list[Value]) -> Value:
    """The operands have as many lanes as the result, whose type is `kind`."""
    op, dtype, a = node.op, node.src[0].dtype, operands[0]
    if op is Ops.CAST:
        return _cast(f, a, dtype, node.dtype, kind.element)
    if op is Ops.BITCAST:
        return f.convert("bitcast", a, kind.element)
    if op is Ops.WHERE:
        return f.select(*operands)
    if op is Ops.NEG:
        return f.let(kind, f"fneg {a}" if dtype.is_float else f"sub {zeros(kind)}, {a.name}")
    if op in _INTRINSICS:
        return f.call(kind, f"llvm.{_INTRINSICS[op]}.{kind.mangled}", *operands)
    if op is Ops.FMOD and dtype is dtypes.float32 and kind.lanes:
        return _remainder(f, *operands)
    if node.arg == SELDOM_NEEDED:
        used = f.let(kind.of("i1"), f"fcmp une {a}, {zeros(kind).name}")
        if kind.lanes:
            used = f.call(Type("i1"), f"llvm.vector.reduce.or.{used.type.mangled}", used)
        return f.either(used, lambda: _call_libm(f, op.name.lower(), operands), lambda: a)
    if op not in _OPCODES:
        return _call_libm(f, op.name.lower() + "f" * (dtype is dtypes.float32), operands)
    signed = dtype.kind == "signed"
    if op in (Ops.QUOTIENT, Ops.REMAINDER) and all(source.vmin >= 0 for source in node.src):
        signed = False  # cheaper
    instruction = (
        f"{_OPCODES[op][0 if dtype.is_float else 1 if signed else 2]} {a}, {operands[1].name}"
    )
    if op not in (Ops.MAX, Ops.MIN):
        return f.let(kind.of("i1") if op in COMPARISON else kind, instruction)
    extreme = f.select(f.let(kind.of("i1"), instruction), *operands)
    return (
        f.select(f.let(kind.of("i1"), f"fcmp uno {a}, {a.name}"), a, extreme)
        if dtype.is_float
        else extreme
    )


def _remainder(f: Function, a: Value, b: Value) -> Value:
    """Doubles give a quotient below 2²⁸ and its product exactly. libm takes any other vector."""
    x, y = (f.convert("fpext", each, "double") for each in (a, b))
    wide, flags = x.type, x.type.of("i1")

    def is_below(value: Value, limit: float) -> Value:
        size = f.call(wide, f"llvm.fabs.{wide.mangled}", value)
        return f.let(flags, f"fcmp olt {size}, splat ({constant(limit, dtypes.float64)})")

    def exactly() -> Value:
        whole = f.call(wide, f"llvm.trunc.{wide.mangled}", quotient)
        product = f.let(wide, f"fmul {whole}, {y.name}")
        rest = f.convert("fptrunc", f.let(wide, f"fsub {x}, {product.name}"), "float")
        return f.call(a.type, f"llvm.copysign.{a.type.mangled}", rest, a)

    quotient = f.let(wide, f"fdiv {x}, {y.name}")
    is_exact = f.let(flags, f"and {is_below(quotient, 2**28)}, {is_below(y, math.inf).name}")
    are_exact = f.call(Type("i1"), f"llvm.vector.reduce.and.{flags.mangled}", is_exact)
    return f.either(are_exact, exactly, lambda: f.let(a.type, f"frem {a}, {b.name}"))


def _cast(f: Function, x: Value, source: DType, target: DType, element: str) -> Value:
    if source.is_float and target.is_float:
        return f.convert("fpext" if target.itemsize > source.itemsize else "fptrunc", x, element)
    if target.is_float:
        return f.convert("sitofp" if source.kind == "signed" else "uitofp", x, element)
    if source.is_float:
        # By way of a wider signed integer, negative values wrap as in NumPy.
        through = "i32" if target.max <= dtypes.int32.max else "i64"
        x = f.convert("fptoui" if target is dtypes.uint64 else "fptosi", x, through)
        x = f.let(x.type, f"freeze {x}")  # out of range, an arbitrary value instead of poison
    if int(element[1:]) < int(x.type.element[1:]):
        return f.convert("trunc", x, element)
    return f.convert("sext" if source.kind == "signed" or source.is_float else "zext", x, element)


def _call_libm(f: Function, name: str, operands: list[Value]) -> Value:
    kind = operands[0].type
    if not kind.lanes:
        return f.call(kind, name, *operands)
    result = zeros(kind)
    for lane in range(kind.lanes):
        value = _call_libm(f, name, [f.lane(operand, lane) for operand in operands])
        result = f.let(kind, f"insertelement {result}, {value}, i32 {lane}")
    return result

"""Dot instructions and their helpers as LLVM IR."""

from __future__ import annotations

import struct

from loomgrad.backend import dtypes
from loomgrad_cpu.dot_instructions import UNITS
from loomgrad_cpu.ir import Function, Type, Value, element_type, vector

WORDS = "words"  # (vector): its bits, as 32-bit words
_VECTOR_UNITS = {unit.intrinsic: unit for unit in UNITS if unit.side == 1}
# AMX's first palette: the bytes in a row of each matrix register, and then its rows.
_SHAPES = vector("i8", struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8))


def intrinsic(f: Function, name: str, kind: Type, operands: list[Value]) -> Value:
    """One that has a result."""
    if name == WORDS:
        return _reinterpret(f, operands[0], kind)
    unit, (total, *words) = _VECTOR_UNITS[name], operands
    element = "bfloat" if unit.a is dtypes.bfloat16 else element_type(unit.a)
    parts = Type(element, kind.lanes * unit.group)
    a, b = (_reinterpret(f, f.splat(word, kind.lanes), parts) for word in words)
    if unit.accumulates:
        return f.call(kind, f"llvm.{name}", total, a, b)
    return f.let(kind, f"add {total}, {f.call(kind, f'llvm.{name}', a, b).name}")


def _reinterpret(f: Function, value: Value, kind: Type) -> Value:
    return f.let(kind, f"bitcast {value} to {kind}")


def claim_matrix_registers(f: Function) -> None:
    f.declarations[f"@shapes = private constant {_SHAPES}"] = None
    f.call(None, "llvm.x86.ldtilecfg", Value(Type("ptr"), "@shapes"))


def release_matrix_registers(f: Function) -> None:
    """Or the system would save their 8 KiB whenever it switches threads."""
    f.call(None, "llvm.x86.tilerelease")

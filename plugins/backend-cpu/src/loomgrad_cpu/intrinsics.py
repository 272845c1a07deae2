"""Dot-product instructions as LLVM intrinsics, and AMX's tile configuration."""

from __future__ import annotations

import struct

from loomgrad.backend import dtypes
from loomgrad_cpu.dot_instructions import INSTRUCTIONS
from loomgrad_cpu.ir import Function, Type, Value, element_type, vector

REINTERPRET = "reinterpret"  # a pseudo-intrinsic that bitcasts a vector to lanes of another size
_VECTOR_INSTRUCTIONS = {
    instruction.intrinsic: instruction for instruction in INSTRUCTIONS if instruction.amx_size == 1
}
# AMX's palette 1: each of the eight tile registers has 16 rows of 64 bytes.
_TILE_CONFIG = vector("i8", struct.pack("<B15x8H16x8B8x", 1, *[64] * 8, *[16] * 8))


def intrinsic(f: Function, name: str, kind: Type, operands: list[Value]) -> Value:
    """Renders an intrinsic that has a result. AMX's have none, and the renderer calls them."""
    if name == REINTERPRET:
        return _reinterpret(f, operands[0], kind)
    if len(operands) == 2:  # with no sum to add to, each lane is just two neighbours' products
        return f.call(kind, f"llvm.{name}", *[f.splat(each, 2 * kind.lanes) for each in operands])
    instruction, (total, *words) = _VECTOR_INSTRUCTIONS[name], operands
    element = "bfloat" if instruction.a is dtypes.bfloat16 else element_type(instruction.a)
    parts = Type(element, kind.lanes * instruction.vnni_factor)
    a, b = (_reinterpret(f, f.splat(word, kind.lanes), parts) for word in words)
    if instruction.widened_by:
        a = f.call(Type("i16", 2 * kind.lanes), f"llvm.{name}", a, b)
        name, b = instruction.widened_by, vector("i16", [1] * a.type.lanes)
    elif instruction.accumulates:
        return f.call(kind, f"llvm.{name}", total, a, b)
    return f.let(kind, f"add {total}, {f.call(kind, f'llvm.{name}', a, b).name}")


def _reinterpret(f: Function, value: Value, kind: Type) -> Value:
    return f.let(kind, f"bitcast {value} to {kind}")


def configure_amx_tiles(f: Function) -> None:
    f.declarations[f"@shapes = private constant {_TILE_CONFIG}"] = None
    f.call(None, "llvm.x86.ldtilecfg", Value(Type("ptr"), "@shapes"))


def release_amx_tiles(f: Function) -> None:
    """Without this, the operating system would save the tiles' 8 KiB at each context switch."""
    f.call(None, "llvm.x86.tilerelease")

"""Typed LLVM values, and a function that instructions are appended to."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable
from typing import NamedTuple

from loomgrad.backend import DType, Scalar, bits_of, dtypes

_FLOAT_TYPES = {dtypes.float16: "half", dtypes.float32: "float", dtypes.float64: "double"}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0 for a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def mangled(self) -> str:
        """The type as it is spelled in an overloaded intrinsic's name."""
        return f"v{self.lanes}" * bool(self.lanes) + _MANGLED.get(self.element, self.element)

    def of(self, element: str) -> Type:
        return Type(element, self.lanes)


class Value(NamedTuple):
    type: Type
    name: str

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def element_type(dtype: DType) -> str:
    return _FLOAT_TYPES.get(dtype) or ("i1" if dtype is dtypes.bool else f"i{8 * dtype.itemsize}")


def constant(value: Scalar, dtype: DType) -> Value:
    if dtype is dtypes.float16:
        text = f"0xH{bits_of(value, dtype):04X}"
    else:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.is_float else str(int(value))
    return Value(Type(element_type(dtype)), text)


def vector(element: str, items: Iterable[object]) -> Value:
    parts = [f"{element} {item}" for item in items]
    return Value(Type(element, len(parts)), f"<{', '.join(parts)}>")


def zeros(kind: Type) -> Value:
    return Value(kind, "zeroinitializer")


class Function:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self.block = "entry"

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{len(self.lines)}"

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def let(self, kind: Type, instruction: str) -> Value:
        value = Value(kind, self.fresh("%t"))
        self.do(f"{value.name} = {instruction}")
        return value

    def start(self, block: str) -> None:
        self.block = block
        self.lines.append(f"{block}:")

    def branch(
        self,
        condition: Value,
        then: Callable[[], None],
        otherwise: Callable[[], None] | None = None,
    ) -> None:
        block = self.fresh("branch")
        self.do(f"br {condition}, label %{block}, label %{block}.{'else' if otherwise else 'end'}")
        for name, write in ((block, then), (f"{block}.else", otherwise)):
            if write is not None:
                self.start(name)
                write()
                self.do(f"br label %{block}.end")
        self.start(f"{block}.end")

    def either(
        self, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]
    ) -> Value:
        """Like `select`, but only the chosen side is computed."""
        sides: list[tuple[Value, str]] = []
        self.branch(
            condition,
            lambda: sides.append((then(), self.block)),
            lambda: sides.append((otherwise(), self.block)),
        )
        kind = sides[0][0].type
        return self.let(kind, f"phi {kind} " + ", ".join(f"[ {v.name}, %{at} ]" for v, at in sides))

    def call(self, result: Type | None, name: str, *arguments: Value) -> Value:
        types = ", ".join(str(argument.type) for argument in arguments)
        self.declarations[f"declare {result or 'void'} @{name}({types})"] = None
        instruction = f"call {result or 'void'} @{name}({', '.join(map(str, arguments))})"
        if result is not None:
            return self.let(result, instruction)
        self.do(instruction)
        return Value(Type("void"), "")

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        kind = value.type.of(element)
        return value if kind == value.type else self.let(kind, f"{opcode} {value} to {kind}")

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        return self.let(a.type, f"select {condition}, {a}, {b}")

    def shuffle(self, a: Value, b: Value, picks: Iterable[int]) -> Value:
        mask = vector("i32", picks)
        return self.let(mask.type.of(a.type.element), f"shufflevector {a}, {b}, {mask}")

    def lane(self, value: Value, number: int) -> Value:
        return self.let(Type(value.type.element), f"extractelement {value}, i32 {number}")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.type.lanes == lanes:
            return value
        kind = Type(value.type.element, lanes)
        if not value.name.startswith("%"):
            return Value(kind, f"splat ({value})")
        first = self.let(kind, f"insertelement {kind} poison, {value}, i32 0")
        return self.let(kind, f"shufflevector {first}, {kind} poison, {zeros(kind.of('i32'))}")

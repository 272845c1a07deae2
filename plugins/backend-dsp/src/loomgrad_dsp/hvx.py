"""Instruction selection: which of a program's vector instructions HVX does, and as what C++.

The HVX of V66 has integers of 8 to 32 bits. It also moves and selects floats, as their bits. All
else is left to the renderer's loops over lanes.

This runs on the ordered instructions, and not as a rewrite of the graph, where an intrinsic would
lose an index's bounds and a load's place.

A vector of bools is bytes of 0 or 1, and LLVM must not learn so: it would make predicate registers
of them, and crashes on some of those. So each 1 is `opaque`, and a selection is bitwise.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import permutations

from loomgrad.backend import (
    COMPARISON,
    ELEMENTWISE,
    TRUE,
    DType,
    Intrinsic,
    Ops,
    Program,
    UOp,
    dtypes,
    upper,
)

_WIDTHS = (32, 64, 128, 256)  # of whole registers, once the lanes have 32 bits
_WRAPPING = {
    Ops.ADD: "{} + {}", Ops.SUB: "{} - {}", Ops.MUL: "{} * {}", Ops.NEG: "-{}",
    Ops.MULACC: "{} * {} + {}", Ops.SHL: "{} << {}",
    Ops.AND: "{} & {}", Ops.OR: "{} | {}", Ops.XOR: "{} ^ {}",
}  # fmt: skip
_BY_SIGN = {
    Ops.SHR: "{} >> {}", Ops.QUOTIENT: "{} / {}", Ops.REMAINDER: "{} % {}",
    Ops.MAX: "__builtin_elementwise_max({}, {})", Ops.MIN: "__builtin_elementwise_min({}, {})",
    Ops.CMPLT: "{} < {}", Ops.CMPLE: "{} <= {}", Ops.CMPEQ: "{} == {}", Ops.CMPNE: "{} != {}",
}  # fmt: skip


def with_vector_statements(program: Program) -> Program:
    """Makes each instruction that HVX has an INTRINSIC, whose name is a format for its C++."""
    selected: dict[UOp, UOp] = {}
    wide = _memory_with_wide_values(program)
    for node in dict.fromkeys(program.instructions):
        selector = _Selector(node, program.index_dtype, wide)
        statement = selector.statement()
        sources = tuple(selected[source] for source in selector.sources)
        if statement is None:
            selected[node] = node.replace(src=sources)
        else:
            intrinsic = Intrinsic(statement, tuple(map(upper, node.shape)))
            selected[node] = UOp(Ops.INTRINSIC, node.dtype, sources, intrinsic, tag=node.tag)
    return replace(program, instructions=tuple(selected[node] for node in program.instructions))


def _fits_16_bits(node: UOp) -> bool:
    return node.dtype.is_int and dtypes.int16.min <= node.vmin and node.vmax <= dtypes.int16.max


def _memory_with_wide_values(program: Program) -> set[UOp]:
    """The tiles of an int8 product are int32, but all that is stored in them is narrow."""
    stores = (node for node in program.instructions if node.op is Ops.STORE)
    wide = {each.src[0] for each in stores if not _fits_16_bits(each.src[3])}
    return wide.union(program.signature.buffers)


class _Selector:
    """One instruction's statement, in which `{0}` is the first of `sources`, and so on."""

    def __init__(self, node: UOp, index_dtype: DType, wide: set[UOp]) -> None:
        self.node, self.sources, self.index_dtype, self.wide = node, node.src, index_dtype, wide
        if node.op is Ops.STORE:
            self.lanes = node.arg.lanes if node.arg else 1
        else:
            self.lanes = upper(node.shape[0]) if node.shape else 1

    def statement(self) -> str | None:
        node, op = self.node, self.node.op
        if self.lanes not in _WIDTHS or any(self._dtype(x).itemsize > 4 for x in self._data()):
            return None
        if op in (Ops.LOAD, Ops.STORE):
            return self._access() if node.arg and node.arg.stride == 1 else None
        if op is Ops.IOTA:
            lanes = ", ".join(map(str, range(self.lanes)))
            return self._set(f"Vector<{self._bits(node)}, {self.lanes}>{{{{{lanes}}}}}")
        if op is Ops.SHUFFLE:
            return self._shuffle() if node.arg.width in _WIDTHS else None
        if op is Ops.BITCAST:
            return self._set(self._operand(0))
        if op is Ops.WHERE:
            return self._where()
        if op in ELEMENTWISE and not any(each.dtype.is_float for each in self._data()):
            return self._cast() if op is Ops.CAST else self._multiply_add() or self._arithmetic()
        return None

    def _data(self) -> tuple[UOp, ...]:
        """The nodes whose dtypes the lanes have."""
        node = self.node
        return node.src[:1] if node.op in (Ops.LOAD, Ops.STORE) else (node, *node.src)

    def _dtype(self, node: UOp) -> DType:
        return self.index_dtype if node.dtype is dtypes.index else node.dtype

    def _bits(self, node: UOp) -> str:
        return f"u{self._dtype(node).itemsize * 8}"

    def _integer(self, node: UOp) -> str:
        """The type that keeps its values."""
        dtype = self._dtype(node)
        return f"s{dtype.itemsize * 8}" if dtype.min < 0 else self._bits(node)

    def _operand(self, at: int, kind: str | None = None, lanes: int | None = None) -> str:
        source = self.node.src[at]
        vector, text = f"{kind or self._bits(source)}, {lanes or self.lanes}", f"{{{at}}}"
        if source.shape:
            return f"AT({vector}, {text})"
        if source.dtype.is_float:
            text = f"__builtin_bit_cast(u32, (float){text})"
        elif source.dtype is dtypes.bool:
            text = f"opaque<int>({text})"
        return f"SPLAT({vector}, {text})"

    def _set(self, value: str, kind: str | None = None) -> str:
        return f"AT({kind or self._bits(self.node)}, {self.lanes}, {{result}}) = {value};"

    def _convert(self, value: str) -> str:
        return f"CONVERT({self._bits(self.node)}, {self.lanes}, {value})"

    def _access(self) -> str | None:
        memory, _, gate, *value = self.node.src
        vector = f"{self._bits(memory)}, {self.lanes}"
        if gate.shape and not value:
            return f"load_masked<{vector}>({{result}}, {{0}} + {{1}}, {{2}});"
        if gate.shape and value[0].shape:
            return f"store_masked<{vector}>({{0}} + {{1}}, {{3}}, {{2}});"
        if gate.shape:
            return None
        place = f"AT({vector}, {{0}} + {{1}})"
        if value:
            return "if ({2}) " * (gate is not TRUE) + f"{place} = {self._operand(3)};"
        return self._set(place if gate is TRUE else f"{{2}} ? {place} : SPLAT({vector}, 0)")

    def _shuffle(self) -> str:
        width, picks = self.node.arg
        a, b = (self._operand(at, lanes=width) for at in (0, 1))
        return self._set(f"__builtin_shufflevector({a}, {b}, {', '.join(map(str, picks))})")

    def _where(self) -> str:
        condition, a, b = map(self._operand, range(3))
        if not self.node.src[0].shape:
            return self._set(f"{{0}} ? {a} : {b}")
        return self._set(f"(({a} ^ {b}) & -{self._convert(condition)}) ^ {b}")

    def _truth(self, comparison: str) -> str:
        """clang's true is -1, at the width of what is compared."""
        width = self._dtype(self.node.src[0]).itemsize * 8
        ones = f"SPLAT(s{width}, {self.lanes}, opaque(1))"
        return self._set(self._convert(f"({comparison}) & {ones}"))

    def _cast(self) -> str:
        value = self._operand(0, self._integer(self.node.src[0]))
        if self.node.dtype is dtypes.bool:
            return self._truth(f"{value} != 0")
        return self._set(self._convert(value))

    def _multiply_add(self) -> str | None:
        """With a scalar factor of 16 bits it is one instruction. With any other it is four."""
        if self.node.op is not Ops.ADD or self._dtype(self.node).itemsize != 4:
            return None
        for product, total in permutations(self.node.src):
            for vector, factor in permutations(product.src) if product.op is Ops.MUL else ():
                is_narrow = factor.op is Ops.LOAD and factor.src[0] not in self.wide
                is_narrow = is_narrow or _fits_16_bits(factor)
                if is_narrow and vector.shape and total.shape and not factor.shape:
                    self.sources = vector, factor, total
                    return f"multiply_add<{self.lanes}>({{result}}, {{0}}, {{1}}, {{2}});"
        return None

    def _arithmetic(self) -> str | None:
        node, op = self.node, self.node.op
        if op in _WRAPPING:
            return self._set(_WRAPPING[op].format(*map(self._operand, range(len(node.src)))))
        divides = op in (Ops.QUOTIENT, Ops.REMAINDER)
        if op not in _BY_SIGN or (divides and node.src[1].op is not Ops.CONST):
            return None
        is_unsigned = divides and all(each.vmin >= 0 for each in node.src)
        kind = (self._bits if is_unsigned else self._integer)(node.src[0])
        value = _BY_SIGN[op].format(self._operand(0, kind), self._operand(1, kind))
        return self._truth(value) if op in COMPARISON else self._set(value, kind)

"""How GLOBAL and LOCAL memory is laid out in WGSL arrays, whose least element is a 32-bit word."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from loomgrad.backend import DType, Linear, Ops, UOp, conjuncts, dtypes
from loomgrad_webgpu import word_pairs
from loomgrad_webgpu.arithmetic import cast, type_name
from loomgrad_webgpu.target import WebGPUTarget


def covers(access: UOp, count: int) -> bool:
    """Whether a LOAD or STORE may take `count` elements at a time, from a multiple of that."""
    if count == 1:
        return True
    if not (access.arg and access.arg.aligned and access.arg.lanes % count == 0):
        return False
    gates = conjuncts(access.src[2]) if access.op is Ops.STORE else ()
    return all(_is_end_of_array(gate, access) for gate in gates if gate.shape)


def _is_end_of_array(gate: UOp, store: UOp) -> bool:
    """Whether it closes just the lanes past the end. No thread writes those, so any may do so
    with the values that they have. Buffers are padded to whole vectors."""
    memory, start = store.src[:2]
    if gate.op is not Ops.CMPLT or gate.src[0].dtype is not dtypes.index:
        return False
    rest = Linear.of(gate.src[0] - gate.src[1] - start + memory.arg.size)
    return not rest.constant and [(x.op, f) for x, f in rest.terms.items()] == [(Ops.IOTA, 1)]


class Offset(NamedTuple):
    """A name plus a number. Kept apart, the number becomes part of a machine's address."""

    base: str
    constant: int = 0

    def __str__(self) -> str:
        return f"({self.base} + {self.constant})" if self.constant else self.base

    def divided(self, count: int) -> Offset:
        """Rounded down, by a power of two."""
        if count == 1:
            return self
        whole = max(self.constant, 0) // count  # beside a negative number, the name may overflow
        rest = Offset(self.base, self.constant - whole * count)
        return Offset(f"({rest} >> {count.bit_length() - 1}u)", whole)


class Array:
    """An array of cells: vectors of `width` words, or single words. Here, a word is one element."""

    per_word = 1

    def __init__(self, memory: UOp, dtype: DType, word: str, width: int = 1) -> None:
        self.name, self.dtype = f"{memory.op.name.lower()}{memory.arg.slot}", dtype
        self.width, self.count = width, width * self.per_word
        self.cell = word if width == 1 else f"vec{width}<{word}>"

    def step(self, access: UOp) -> int:
        """The elements that one `read` or `write` of it takes: a cell's, a word's, or one."""
        return next(count for count in (self.count, self.per_word, 1) if covers(access, count))

    def read(self, offset: Offset, count: int, let: Callable[[str], str]) -> list[str]:
        """`let` gives a name to an expression."""
        if count <= self.per_word:
            return [self._word(offset)]
        cell = let(self._cell(offset))
        return [f"{cell}[{at}]" for at in range(self.width)]

    def write(self, offset: Offset, values: Sequence[str]) -> str:
        if len(values) == 1:
            return f"{self._word(offset)} = {values[0]};"
        return f"{self._cell(offset)} = vec{self.width}({', '.join(values)});"

    def _cell(self, offset: Offset) -> str:
        return f"{self.name}[{offset.divided(self.count)}]"

    def _word(self, offset: Offset) -> str:
        """The word that an element is in."""
        if self.width == 1:
            return self._cell(offset)
        return f"{self._cell(offset)}[{offset.divided(self.per_word)} & {self.width - 1}]"


class Packed(Array):
    """Narrow elements, several to a word. It is atomic if threads may share a word."""

    def __init__(self, memory: UOp, dtype: DType, width: int, atomic: bool) -> None:
        self.per_word, self.bits, self.atomic = 4 // dtype.itemsize, 8 * dtype.itemsize, atomic
        super().__init__(memory, dtype, "atomic<u32>" if atomic else "u32", width)

    def read(self, offset: Offset, count: int, let: Callable[[str], str]) -> list[str]:
        words = super().read(offset, count, let)
        if self.atomic:
            words = [f"atomicLoad(&{word})" for word in words]
        if count == 1:
            return [self._pick(words[0], self._position(offset))]
        return [self._pick(x, str(at)) for x in map(let, words) for at in range(self.per_word)]

    def write(self, offset: Offset, values: Sequence[str]) -> str:
        if len(values) == 1:
            return self._write_element(offset, values[0])
        fields = [f"({self._shifted(x, str(at % self.per_word))})" for at, x in enumerate(values)]
        starts = range(0, len(values), self.per_word)
        words = [" | ".join(fields[start : start + self.per_word]) for start in starts]
        if self.atomic:
            return f"atomicStore(&{self._word(offset)}, {words[0]});"
        return super().write(offset, words)

    def _write_element(self, offset: Offset, value: str) -> str:
        """Neither step touches the bits of other elements, whoever is writing those."""
        word, position = f"&{self._word(offset)}", self._position(offset)
        return (
            f"atomicAnd({word}, ~({(1 << self.bits) - 1:#x}u << {self._start(position)}));"
            f" atomicOr({word}, {self._shifted(value, position)});"
        )

    def _pick(self, word: str, position: str) -> str:
        word = f"i32({word})" if self.dtype.min < 0 else word
        field = f"extractBits({word}, {self._start(position)}, {self.bits}u)"
        return f"({field} != 0u)" if self.dtype is dtypes.bool else field

    def _position(self, offset: Offset) -> str:
        return f"{offset} & {self.per_word - 1}"

    def _start(self, position: str) -> str:
        return f"(u32({position}) * {self.bits}u)"

    def _shifted(self, value: str, position: str) -> str:
        unsigned = dtypes.uint8 if self.bits == 8 else dtypes.uint16
        return f"{cast(value, self.dtype, unsigned)} << {self._start(position)}"


def array_for(memory: UOp, dtype: DType, accesses: Sequence[UOp], target: WebGPUTarget) -> Array:
    """The layout with the widest cells that allows these LOADs and STOREs."""
    if dtype.itemsize == 8:
        return Array(memory, dtype, type_name(dtype) if target.has_int64 else word_pairs.TYPE)
    if memory.op is Ops.PRIVATE:
        return Array(memory, dtype, type_name(dtype))
    stores = [access for access in accesses if access.op is Ops.STORE]
    per_word = 4 // dtype.itemsize
    if not all(covers(store, per_word) for store in stores):
        return Packed(memory, dtype, 1, atomic=True)

    def suits(count: int) -> bool:
        is_safe = target.stores_components or all(covers(store, count) for store in stores)
        return is_safe and any(covers(access, count) for access in accesses)

    width = next((width for width in (4, 2) if suits(width * per_word)), 1)
    if per_word > 1:
        return Packed(memory, dtype, width, atomic=False)
    return Array(memory, dtype, type_name(dtype), width)

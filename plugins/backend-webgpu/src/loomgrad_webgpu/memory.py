"""How GLOBAL and LOCAL memory is laid out in WGSL arrays, whose least element is a 32-bit word."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.backend import DType, Ops, UOp, dtypes
from loomgrad_webgpu import word_pairs
from loomgrad_webgpu.arithmetic import cast, type_name


def covers(access: UOp, count: int) -> bool:
    """Whether a LOAD or STORE is of whole cells of `count` elements."""
    span, partly_gated = access.arg, access.op is Ops.STORE and access.src[2].shape
    return bool(span and span.aligned and span.lanes % count == 0 and not partly_gated)


class Array:
    """An array of cells of `count` elements. Here, a cell is one element."""

    count = 1

    def __init__(self, memory: UOp, dtype: DType) -> None:
        self.name, self.dtype = f"{memory.op.name.lower()}{memory.arg.slot}", dtype
        self.cell = type_name(dtype)

    def read_cell(self, place: str) -> str:
        return f"{self.name}[{place}]"

    def write_cell(self, place: str, values: Sequence[str]) -> str:
        return f"{self.name}[{place}] = {values[0]};"

    def pick(self, cell: str, position: str) -> str:
        """One element of a cell's value."""
        return cell

    def read(self, offset: str) -> str:
        return self.read_cell(offset)

    def write(self, offset: str, value: str) -> str:
        return self.write_cell(offset, [value])

    def place(self, offset: str) -> str:
        """The cell that an element is in."""
        return f"({offset}) >> {self.count.bit_length() - 1}u"


class Pairs(Array):
    """64-bit integers on an adapter that has none."""

    def __init__(self, memory: UOp, dtype: DType) -> None:
        super().__init__(memory, dtype)
        self.cell = word_pairs.TYPE


class Vectors(Array):
    """Four elements to a cell, for one wide access. Only whole cells are written."""

    count = 4

    def __init__(self, memory: UOp, dtype: DType) -> None:
        super().__init__(memory, dtype)
        self.cell = f"vec4<{self.cell}>"

    def write_cell(self, place: str, values: Sequence[str]) -> str:
        return f"{self.name}[{place}] = vec4({', '.join(values)});"

    def pick(self, cell: str, position: str) -> str:
        return f"{cell}[{position}]"

    def read(self, offset: str) -> str:
        return self.pick(self.read_cell(self.place(offset)), f"({offset}) & 3")


class Packed(Array):
    """Narrow elements, a word of them to a cell. It is atomic if threads may share a word."""

    def __init__(self, memory: UOp, dtype: DType, atomic: bool) -> None:
        super().__init__(memory, dtype)
        self.count, self.bits, self.atomic = 4 // dtype.itemsize, 8 * dtype.itemsize, atomic
        self.cell = "atomic<u32>" if atomic else "u32"

    def read_cell(self, place: str) -> str:
        return f"atomicLoad(&{self.name}[{place}])" if self.atomic else f"{self.name}[{place}]"

    def write_cell(self, place: str, values: Sequence[str]) -> str:
        word = " | ".join(f"({self._shifted(x, str(lane))})" for lane, x in enumerate(values))
        if self.atomic:
            return f"atomicStore(&{self.name}[{place}], {word});"
        return f"{self.name}[{place}] = {word};"

    def pick(self, cell: str, position: str) -> str:
        word = f"i32({cell})" if self.dtype.min < 0 else cell
        field = f"extractBits({word}, {self._start(position)}, {self.bits}u)"
        return f"({field} != 0u)" if self.dtype is dtypes.bool else field

    def read(self, offset: str) -> str:
        return self.pick(self.read_cell(self.place(offset)), self._position(offset))

    def write(self, offset: str, value: str) -> str:
        """Neither step touches the bits of other elements, whoever is writing those."""
        word, position = f"&{self.name}[{self.place(offset)}]", self._position(offset)
        return (
            f"atomicAnd({word}, ~({(1 << self.bits) - 1:#x}u << {self._start(position)}));"
            f" atomicOr({word}, {self._shifted(value, position)});"
        )

    def _position(self, offset: str) -> str:
        return f"({offset}) & {self.count - 1}"

    def _start(self, position: str) -> str:
        return f"(u32({position}) * {self.bits}u)"

    def _shifted(self, value: str, position: str) -> str:
        unsigned = dtypes.uint8 if self.bits == 8 else dtypes.uint16
        return f"{cast(value, self.dtype, unsigned)} << {self._start(position)}"


def array_for(memory: UOp, dtype: DType, accesses: Sequence[UOp], has_int64: bool) -> Array:
    """The best layout that allows these LOADs and STOREs."""
    stores = [access for access in accesses if access.op is Ops.STORE]
    if dtype.itemsize == 8 and not has_int64:
        return Pairs(memory, dtype)
    if memory.op is Ops.PRIVATE:
        return Array(memory, dtype)
    if dtype.itemsize < 4:
        return Packed(memory, dtype, not all(covers(each, 4 // dtype.itemsize) for each in stores))
    wide = any(covers(each, 4) for each in accesses) and all(covers(each, 4) for each in stores)
    return (Vectors if wide and dtype.itemsize == 4 else Array)(memory, dtype)

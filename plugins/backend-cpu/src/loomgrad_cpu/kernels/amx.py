"""Sums of products in AMX's eight matrix registers, each of which is a square of words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from loomgrad.backend import Builder, Intrinsic, Ops, UOp, as_index, dtypes
from loomgrad_cpu.dot_instructions import DotUnit
from loomgrad_cpu.kernels.blocking import Tile

_FIRST_OF_A, _FIRST_OF_B = 4, 6  # the registers before these hold the sums


class Square(NamedTuple):
    """Where a register's worth of words lies. Its rows are `stride` apart."""

    memory: UOp
    offset: UOp
    stride: int


class MatrixTile:
    """The counterpart of a RegisterTile. Rows are counted in words, and columns in vectors."""

    def __init__(self, b: Builder, unit: DotUnit, tile: Tile) -> None:
        self.b, self.unit = b, unit
        self.rows, self.columns = range(0, tile.rows, unit.side), range(tile.vectors)
        cells = [(row, column) for row in self.rows for column in self.columns]
        self.totals = {cell: register for register, cell in enumerate(cells)}
        for register in self.totals.values():
            self._run("x86.tilezero", register)

    def add(self, a_at: Callable[[int], Square], b_at: Callable[[int], Square]) -> None:
        """Each square is loaded just before its first use, so that loads overlap products."""
        for (row, column), total in self.totals.items():
            a, b = _FIRST_OF_A + self.rows.index(row), _FIRST_OF_B + column
            if column == 0:
                self._move("x86.tileloadd64", a, a_at(row))
            if row == 0:
                self._move("x86.tileloaddt164", b, b_at(column))  # B is not to displace A
            self._run(self.unit.intrinsic, total, a, b)

    def store(self, memory: UOp, offset: UOp, stride: int) -> None:
        for (row, column), total in self.totals.items():
            corner = offset + row * stride + column * self.unit.side
            self._move("x86.tilestored64", total, Square(memory, corner, stride))

    def _move(self, name: str, register: int, square: Square) -> None:
        place = square.memory, square.offset, as_index(square.stride * square.memory.dtype.itemsize)
        self._run(name, register, place=place)

    def _run(self, name: str, *registers: int, place: tuple[UOp, ...] = ()) -> None:
        numbers = (UOp.const(dtypes.int8, register) for register in registers)
        self.b.effect(Ops.INTRINSIC, dtypes.void, *numbers, *place, arg=Intrinsic(name))

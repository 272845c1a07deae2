"""The AMX microkernel: a GEMM tile in the eight tile registers, each of 16 × 16 words."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from loomgrad.backend import Builder, Intrinsic, Ops, UOp, as_index, dtypes
from loomgrad_cpu.dot_instructions import DotInstruction
from loomgrad_cpu.kernels.blocking import MicroTile

_FIRST_OF_A, _FIRST_OF_B = 4, 6  # the registers before these are accumulators


class AmxOperand(NamedTuple):
    """The memory that a tile register is loaded from or stored to. Rows are `stride` apart."""

    memory: UOp
    offset: UOp
    stride: int


class AmxMicrokernel:
    """Up to 2 × 2 tile registers of accumulators. Columns are counted in vectors."""

    def __init__(self, b: Builder, instruction: DotInstruction, tile: MicroTile) -> None:
        self.b, self.instruction = b, instruction
        self.rows, self.columns = range(0, tile.rows, instruction.amx_size), range(tile.vectors)
        cells = [(row, column) for row in self.rows for column in self.columns]
        self.accumulators = {cell: register for register, cell in enumerate(cells)}
        for register in self.accumulators.values():
            self._run("x86.tilezero", register)

    def add(self, a_at: Callable[[int], AmxOperand], b_at: Callable[[int], AmxOperand]) -> None:
        """Loads each tile just before its first use, so that loads overlap multiplications."""
        for (row, column), accumulator in self.accumulators.items():
            a, b = _FIRST_OF_A + self.rows.index(row), _FIRST_OF_B + column
            if column == 0:
                self._move("x86.tileloadd64", a, a_at(row))
            if row == 0:
                self._move("x86.tileloaddt164", b, b_at(column))  # non-temporal: A stays in L1
            self._run(self.instruction.intrinsic, accumulator, a, b)

    def store(self, memory: UOp, offset: UOp, stride: int) -> None:
        for (row, column), accumulator in self.accumulators.items():
            corner = offset + row * stride + column * self.instruction.amx_size
            self._move("x86.tilestored64", accumulator, AmxOperand(memory, corner, stride))

    def _move(self, name: str, register: int, operand: AmxOperand) -> None:
        memory, offset, stride = operand
        address = memory, offset, as_index(stride * memory.dtype.itemsize)
        self._run(name, register, address=address)

    def _run(self, name: str, *registers: int, address: tuple[UOp, ...] = ()) -> None:
        numbers = (UOp.const(dtypes.int8, register) for register in registers)
        self.b.effect(Ops.INTRINSIC, dtypes.void, *numbers, *address, arg=Intrinsic(name))

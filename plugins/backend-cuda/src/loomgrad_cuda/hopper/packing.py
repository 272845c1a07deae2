"""Copies an operand to scratch memory, in a layout that the copy engine accepts."""

from __future__ import annotations

from loomgrad.backend import (
    Builder,
    Contraction,
    Draft,
    Point,
    Ranges,
    Strided,
    UOp,
    kernel_name,
    lanes,
    max_volume,
    scratch,
)
from loomgrad_cuda.hopper.holes import VECTOR, at_vector
from loomgrad_cuda.hopper.operands import DEPTH, Operand, operand_of

FEWEST_PRODUCTS = 1 << 30  # under this, a copy's launch costs more than it saves
_FEWEST_USES = 512  # of each element
_THREADS = 256


class Packer:
    """Collects the functions that make one contraction's copies."""

    def __init__(self, kernel: Contraction) -> None:
        self.kernel = kernel
        self.drafts: list[Draft] = []

    def operand(self, node: UOp, own: Ranges, other: Ranges) -> Operand | None:
        """The operand as it is, or else a copy of it if the product repays that."""
        kernel = self.kernel
        if operand := operand_of(node, own, kernel.k):
            return operand
        if (
            (access := Strided.of(node)) is None
            or max_volume(kernel.ranges + kernel.k) < FEWEST_PRODUCTS
            or max_volume(other) < _FEWEST_USES
            or max_volume(node.ranges) > access.buffer.arg.size  # windows would be copied often
        ):
            return None
        transposed = abs(access.strides.get(kernel.k[-1], 0)) > abs(access.strides[own[-1]])
        across, line = (kernel.k, own) if transposed else (own, kernel.k)
        memory, pitch = self.pack(node, kernel.batch + across, line)
        batch = self.batch_strides(max_volume(across) * pitch)
        return Operand(memory, 0, own, batch, max_volume(kernel.k), pitch, transposed)

    def batch_strides(self, matrix_size: int) -> dict[UOp, int]:
        batch = self.kernel.batch
        return {axis: max_volume(batch[i + 1 :]) * matrix_size for i, axis in enumerate(batch)}

    def pack(self, node: UOp, across: Ranges, line: Ranges, side: int = 1) -> tuple[UOp, int]:
        """A copy whose lines are filled out with zeros to multiples of 128 bytes, and their pitch.

        Neighbouring threads take `side` lines, which suits a source that is contiguous across them.
        """
        pitch, lines = -(-max_volume(line) // DEPTH) * DEPTH, max_volume(across)
        memory, vectors = scratch(node.dtype, lines * pitch, len(self.drafts)), pitch // VECTOR
        groups = -(-(lines + -lines % side) * vectors // _THREADS)
        b = Builder(kernel_name(self.kernel, f"pack{len(self.drafts)}"), groups, _THREADS)
        sector, half = (b.group * _THREADS + b.thread).floordiv(2), b.thread.floormod(2)
        row = sector.floordiv(side * vectors // 2) * side + sector.floormod(side)
        vector = sector.floordiv(side).floormod(vectors // 2) * 2 + half
        point = at_vector(Point().at(across, row), line, vector)
        value = point.guard(line).where(point(node), 0)
        b.write(memory, row * pitch + vector * VECTOR + lanes(VECTOR), value, row < lines)
        self.drafts.append(b.finish())
        return memory, pitch

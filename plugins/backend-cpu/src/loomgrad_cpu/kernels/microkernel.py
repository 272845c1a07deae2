"""Register tiles: the GEMM microkernel, and the horizontal sums that end a GEMV."""

from __future__ import annotations

from collections.abc import Callable

from loomgrad.backend import (
    Builder,
    DType,
    UOp,
    multiply_add,
    shuffle,
)


class Microkernel:
    """The GEMM microkernel: a register tile of `rows` × `columns` vector accumulators.

    `add` is one rank-1 update: a broadcast scalar for each row times a vector for each column.
    """

    def __init__(self, b: Builder, dtype: DType, width: int, rows: int, columns: int) -> None:
        self.accumulators = [
            [b.register(dtype, 0, width) for _ in range(columns)] for _ in range(rows)
        ]

    def add(
        self,
        factor_at: Callable[[int], UOp],
        vector_at: Callable[[int], UOp],
        multiply_add: Callable[[UOp, UOp, UOp], UOp] = multiply_add,
    ) -> None:
        vectors = [vector_at(column) for column in range(len(self.accumulators[0]))]
        for row, accumulators in enumerate(self.accumulators):
            factor = factor_at(row)
            for accumulator, vector in zip(accumulators, vectors, strict=True):
                accumulator.set(multiply_add(factor, vector, accumulator.get()))

    def items(self) -> list[tuple[tuple[int, int], UOp]]:
        """The accumulators' values, by row and column."""
        rows = enumerate(self.accumulators)
        return [((row, at), each.get()) for row, line in rows for at, each in enumerate(line)]


def horizontal_sums(vectors: list[UOp]) -> UOp:
    """A vector whose lane i is the sum of `vectors[i]`. There are as many vectors as lanes."""
    width, block = len(vectors), 1
    while block < width:
        own = [lane + (width if lane & block else 0) for lane in range(width)]
        other = [pick ^ block for pick in own]
        vectors = [
            shuffle(a, b, own, width) + shuffle(a, b, other, width)
            for a, b in zip(vectors[::2], vectors[1::2], strict=True)
        ]
        block *= 2
    return vectors[0]

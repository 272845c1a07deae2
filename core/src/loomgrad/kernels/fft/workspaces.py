"""The local memory in which some lines are transformed together, and the passes over it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from loomgrad.codegen.builder import Builder, lanes
from loomgrad.dtype import DType
from loomgrad.kernels.fft.butterflies import butterfly
from loomgrad.ops.fourier import Complex
from loomgrad.uop.graph import ZERO, UOp, as_index
from loomgrad.uop.ranges import unravel
from loomgrad.uop.shapes import ceil_div

_BANKS = 32


class Workspace:
    """Each of `lines` has `slots` complex numbers. A group's threads share its loops."""

    def __init__(self, b: Builder, dtype: DType, lines: int, slots: int) -> None:
        self.b, self.lines, self.slots = b, lines, slots
        self.memory = b.local(dtype, self.floats(lines, slots))
        self.line = ZERO
        """The line that the innermost `each` is at."""

    @staticmethod
    def floats(lines: int, slots: int) -> int:
        """Gaps spread the strides of a pass, and that of the lines, over the banks."""
        return 2 * lines * (slots + slots // _BANKS | 1)

    def _offset(self, slot: UOp, part: int) -> UOp:
        pitch = self.floats(1, self.slots) // 2
        return (self.line + part * self.lines) * pitch + slot + slot.floordiv(_BANKS)

    @contextmanager
    def each(self, *counts: int, across: bool = False) -> Iterator[Sequence[UOp]]:
        """Runs the block for each index of each line. `across` gives neighbours adjacent lines."""
        b, total = self.b, self.lines * math.prod(counts)
        with b.loop(ceil_div(total, b.threads)) as turn:
            number = turn * b.threads + b.thread
            with b.when(number < total):
                index = [
                    *unravel(number, (*counts, self.lines) if across else (self.lines, *counts))
                ]
                self.line = index.pop(-1 if across else 0)
                yield index
        if b.threads > 1:
            b.barrier()

    def read(self, slot: UOp) -> Complex:
        return Complex(*[self.b.read(self.memory, self._offset(slot, part)) for part in (0, 1)])

    def write(self, slot: UOp, z: Complex) -> None:
        for part, value in enumerate((z.real, z.imag)):
            self.b.write(self.memory, self._offset(slot, part), value)

    def transform(
        self, sizes: Sequence[int], sign: int, root: Callable[[UOp], Complex], scrambles: bool
    ) -> None:
        """Decimation in time, from `scrambled` order to the natural one, or in frequency and back.

        `root(k)` is exp(2πi k / n).
        """
        for number in range(len(sizes))[:: -1 if scrambles else 1]:
            radix, span = sizes[number], math.prod(sizes[:number])
            with self.each(blocks := math.prod(sizes[number + 1 :]), span) as (block, at):
                slots = [(block * radix + each) * span + at for each in range(radix)]

                def twiddled(points: list[Complex]) -> list[Complex]:
                    for each in range(1, radix) if span > 1 else ():  # noqa: B023
                        turn = root(at * (each * blocks))
                        points[each] *= turn if sign > 0 else turn.conj()
                    return points

                points = [*map(self.read, slots)]
                points = butterfly(points if scrambles else twiddled(points), sign)
                for slot, z in zip(slots, twiddled(points) if scrambles else points, strict=True):
                    self.write(slot, z)


class VectorWorkspace(Workspace):
    """One thread has a line in each lane, so that a pass needs no shuffles."""

    @staticmethod
    def floats(lines: int, slots: int) -> int:
        return 2 * lines * slots

    def _offset(self, slot: UOp, part: int) -> UOp:
        return (slot * 2 + part) * self.lines + lanes(self.lines)

    @contextmanager
    def each(self, *counts: int, across: bool = False) -> Iterator[Sequence[UOp]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.b.loop(count)) for count in counts]


def scrambled(at: UOp, sizes: Sequence[int]) -> UOp:
    """The slot from which decimation in time takes the point `at`: its digits, reversed."""
    digits = unravel(at, tuple(sizes))
    return as_index(sum(digit * math.prod(sizes[:number]) for number, digit in enumerate(digits)))

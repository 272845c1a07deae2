"""An operation that a backend or a plugin has claimed, as a loop that reads all of each operand.

Its kernel decides where it reads and writes, so prologues and an epilogue are only expressions of
those positions. `codegen.claims` turns this form into what the kernel's author sees.
"""

from __future__ import annotations

from loomgrad.ops.registry import Loop, Read
from loomgrad.uop.args import NamedReduction, Shape
from loomgrad.uop.graph import UOp
from loomgrad.uop.indexing import Index, fresh_index, ranges_in
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import count_hint, result_types

_FIRST_NUMBER = 300  # of the ranges of the operands, and then of the further results


class _Claimed(Loop):
    takes_any_epilogue = False

    def sizes(self, node: UOp) -> Shape:
        return ()

    def _indices(self, node: UOp) -> list[Index]:
        shapes = [each.shape for each in node.src] + [each for each, _ in result_types(node)[1:]]
        most = max(map(len, shapes))
        return [fresh_index(shape, _FIRST_NUMBER + most * at) for at, shape in enumerate(shapes)]

    def reads(self, node: UOp, index: Index, loop: Index) -> list[Read]:
        pairs = zip(self._indices(node), node.src, strict=False)
        return [Read(at, count_hint(operand.shape)) for at, operand in pairs]

    def result_index(self, node: UOp, number: int, index: Index) -> Index:
        return self._indices(node)[len(node.src) + number - 1]

    def elements(self, node: UOp, operands: list[UOp], index: Index, loop: Index) -> list[UOp]:
        indices = self._indices(node)
        read = [UOp.sink(value, *at) for value, at in zip(operands, indices, strict=False)]
        ranges = [axis for at in indices[: len(read)] for axis in ranges_in(at)]
        written = zip((index, *indices[len(read) :]), result_types(node), strict=True)
        return [
            UOp(Ops.REDUCE, dtype, (UOp.sink(*read, UOp.sink(*at)), *ranges), kind)
            for number, (at, (_, dtype)) in enumerate(written)
            for kind in [NamedReduction(node.arg.operation.name, number, node.arg)]
        ]


CLAIMED = _Claimed()
"""The tag of a claimed node."""

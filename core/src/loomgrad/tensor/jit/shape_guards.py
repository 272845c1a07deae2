"""Shape guards: a replay checks symbolic slices and shapes again, at its variables' values."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from loomgrad.dtype import Scalar
from loomgrad.pickling import pickled_as
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import MOVEMENT, SIZED, Ops
from loomgrad.uop.scalar import apply_op
from loomgrad.uop.shapes import lower, margins_of, tidy


@pickled_as("shape guards")
@dataclass
class ShapeGuards:
    """Sizes that must not be negative, which the bounds of the `binds` do not already ensure."""

    doubtful: Sequence[UOp]
    binds: Sequence[UOp]

    def __post_init__(self) -> None:
        self._nodes = toposort(self.doubtful, lambda node: node.op is not Ops.DEFINE_VAR)

    @staticmethod
    def of(nodes: Iterable[UOp], checked: set[UOp], binds: Sequence[UOp]) -> ShapeGuards:
        moves = (node for node in nodes if binds and (node.op in MOVEMENT or node.op in SIZED))
        symbolic = {each for move in moves for each in margins_of(move) if isinstance(each, UOp)}
        doubtful = [each for each in map(tidy, symbolic | checked) if lower(each) < 0]
        return ShapeGuards([each for each in doubtful if isinstance(each, UOp)], binds)

    def hold(self, binds: Iterable[UOp]) -> bool:
        if not self.doubtful:
            return True
        known: dict[UOp, Scalar] = {
            old: new.val for old, new in zip(self.binds, binds, strict=True)
        }
        for node in self._nodes:
            if node.op is Ops.CONST:
                known[node] = node.arg
            elif node.op is Ops.BIND:
                known.setdefault(node, node.val)
            elif node.op is Ops.CAST:
                known[node] = node.dtype.convert(known[node.src[0]])
            else:
                known[node] = apply_op(node.op, node.dtype, *[known[each] for each in node.src])
        return all(known[margin] >= 0 for margin in self.doubtful)

"""Shape guards: a replay checks all that the function assumed of its symbolic sizes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from loomgrad.dtype import Scalar
from loomgrad.pickling import pickled_as
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import MOVEMENT, SIZED
from loomgrad.uop.shape_env import ShapeEnv
from loomgrad.uop.shapes import lower, margins_of, tidy


@pickled_as("shape guards")
@dataclass
class ShapeGuards:
    conditions: Sequence[UOp]
    binds: Sequence[UOp]
    """The variables and symbols whose values are given."""
    derived: Sequence[UOp] = ()
    """The expressions of further symbols."""

    def __post_init__(self) -> None:
        slots = {bind: slot for slot, bind in enumerate(self.binds)}
        self._formulas = Formulas([*self.conditions, *self.derived], slots)

    @staticmethod
    def of(
        nodes: Iterable[UOp], guarded: set[UOp], binds: Sequence[UOp], env: ShapeEnv
    ) -> ShapeGuards:
        """Also guards that slices stay inside, and that the `guarded` sizes are not negative."""
        binds = [*binds, *env.symbols]
        moves = (node for node in nodes if binds and (node.op in MOVEMENT or node.op in SIZED))
        symbolic = {each for move in moves for each in margins_of(move) if isinstance(each, UOp)}
        sizes = [each for each in map(tidy, symbolic | guarded) if isinstance(each, UOp)]
        conditions = [*env.conditions(), *[each >= 0 for each in sizes if lower(each) < 0]]
        derived = list(map(env.spelled_out, env.derived))
        return ShapeGuards(list(map(env.spelled_out, conditions)), binds, derived)

    def extended(self, values: list[Scalar]) -> list[Scalar] | None:
        """`values` and then those of the derived symbols, if the guards hold."""
        found, count = self._formulas(values), len(self.conditions)
        return values + found[count:] if all(found[:count]) else None

"""Evaluates scalar expressions on the host, quickly enough to do so at each launch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from loomgrad.dtype import Scalar, dtypes
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.scalar import MEANINGS


class Formulas:
    """The values of `sizes`, given a list that has the value of each leaf at its slot.

    The same values give the same list again, so `is` tells that nothing has changed.
    """

    def __init__(self, sizes: Sequence[Size], slots: Mapping[UOp, int]) -> None:
        roots = list(map(as_index, sizes))
        nodes = toposort(roots, sources=lambda node: () if node in slots else _operands(node))
        leaves = [node for node in nodes if node in slots]
        constants = [node for node in nodes if node.op is Ops.CONST]
        others = [node for node in nodes if node not in slots and node.op is not Ops.CONST]
        places = {node: at for at, node in enumerate([*leaves, *constants, *others])}
        self._slots = [slots[leaf] for leaf in leaves]
        self._constants = [node.arg for node in constants]
        self._steps = [
            (_meaning(node), [*map(places.__getitem__, _operands(node))]) for node in others
        ]
        self._results = [places[root] for root in roots]
        self._last: tuple[list[Scalar] | None, list[Any]] = None, []

    def __call__(self, scalars: Sequence[Scalar]) -> list[Any]:
        given, (before, results) = [*map(scalars.__getitem__, self._slots)], self._last
        if given != before:
            known = given + self._constants
            for meaning, sources in self._steps:
                known.append(meaning(*map(known.__getitem__, sources)))
            self._last = given, (results := [*map(known.__getitem__, self._results)])
        return results


def _operands(node: UOp) -> tuple[UOp, ...]:
    return node.src[1:] if node.op is Ops.BIND else node.src


def _meaning(node: UOp) -> Callable[..., Scalar]:
    if node.op is Ops.BIND:
        return node.dtype.convert
    meaning, dtype = MEANINGS[node.op], node.dtype
    if dtype is dtypes.index and node.op is not Ops.CAST:
        return meaning
    return lambda *operands: dtype.convert(meaning(*operands))

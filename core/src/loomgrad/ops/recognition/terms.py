"""Follows one element of a tensor through movement ops, so that the order of axes is no matter."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from loomgrad.ops.normalization import log_softmax, softmax
from loomgrad.ops.products import as_dot
from loomgrad.ops.registry import is_call
from loomgrad.uop.graph import FALSE, TRUE, UOp, as_index, toposort
from loomgrad.uop.indexing import Index, broadcast_index, reduced_index, source_index
from loomgrad.uop.opcodes import MOVEMENT, Ops
from loomgrad.uop.tensors import as_stored


class DeclinedError(Exception):
    """It is a softmax times values, but not one that `attention` can stand for."""


class Term(NamedTuple):
    """The element of `node` at the index `at`."""

    node: UOp
    at: Index

    @property
    def ranges(self) -> frozenset[UOp]:
        return UOp.sink(*self.at).ranges

    @property
    def operands(self) -> list[Term]:
        return [Term(each, broadcast_index(self.at, each.shape)) for each in self.node.src]

    def summed(self, axes: tuple[int, ...], entries: Index) -> list[Term]:
        """The operands of a reduction over `axes`, with `entries` on those."""
        return Term(self.node, reduced_index(self.at, axes, entries)).operands


def stands_for_source(node: UOp) -> bool:
    return node.op in (Ops.BUFFER, Ops.SPLIT) and bool(node.src)


class Walker:
    """It notes each node that it passes, and the narrowest float that it has looked through."""

    def __init__(self) -> None:
        self.visited: set[UOp] = set()
        self.narrowest = 8
        self.written: dict[UOp, UOp] = {}
        """The hand-written sum behind each `dot` that it has made."""
        self._made: set[UOp] = set()  # those, and their operands where it has multiplied factors

    def see(self, term: Term, skips_casts: bool = True) -> Term:
        """The same element, in the first node under `term` that computes anything."""
        while True:
            node, index = term
            self.visited.add(node)
            if stands_for_source(node):
                term = term.operands[0]
            elif node.op in MOVEMENT and (moved := source_index(node, index))[1] is TRUE:
                term = Term(node.src[0], moved[0])
            elif node.op is Ops.WHERE and (branch := self._known_branch(term)) is not None:
                term = branch
            elif is_call(node, softmax, log_softmax):
                term = Term(node.arg.operation.decomposed(node)[0], index)
            elif node.op is Ops.REDUCE_AXIS and (made := as_dot(node, self._source)) is not None:
                term, self.written[made.product] = Term(made.scaled, index), node
                given = {*made.factors, *map(as_stored, made.factors)}
                self._made.update(toposort([made.product], lambda each: each not in given))  # noqa: B023
            elif node.op is Ops.CAST and skips_casts and node.src[0].dtype.is_float:
                self.narrowest = min(self.narrowest, node.dtype.itemsize * node.dtype.is_float)
                term = term.operands[0]
            else:
                return term

    def inputs_under(self, terms: Iterable[Term]) -> dict[UOp, None]:
        """The nodes of the graph as it was written that these terms are, or are made from."""
        roots = [term.node for term in terms]
        made = toposort(roots, self._made.__contains__)
        found = [*roots, *[source for node in made for source in node.src]]
        return dict.fromkeys(node for node in found if node not in self._made)

    def _source(self, node: UOp) -> UOp:
        self.visited.add(node)
        while stands_for_source(node):
            self.visited.add(node := node.src[0])
        return node

    def _known_branch(self, choice: Term) -> Term | None:
        """The piece of a concatenation that an element lies in."""
        condition, *branches = choice.operands
        if condition.node.op is not Ops.CMPLT or condition.node.device is not None:
            return None
        position, limit = (self.see(each) for each in condition.operands)
        if position.node.op is not Ops.IOTA or limit.node.shape:
            return None
        holds = (position.at[0] < as_index(limit.node)).simplify()
        return branches[0] if holds is TRUE else branches[1] if holds is FALSE else None

"""Index expressions as sums of multiples of atoms."""

from __future__ import annotations

import math
import zlib
from collections.abc import Mapping
from typing import NamedTuple

from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops


class Linear(NamedTuple):
    """`sum(atom * factor) + constant`. An atom is any node that is not such a sum itself."""

    terms: Mapping[UOp, int]
    constant: int = 0

    @staticmethod
    def of(node: UOp) -> Linear:
        terms: dict[UOp, int] = {}
        constant = 0
        pending = [(node, 1)]
        while pending:
            part, factor = pending.pop()
            op, src = part.op, part.src
            if op is Ops.CONST:
                constant += part.arg * factor
            elif op is Ops.ADD or op is Ops.SUB:
                pending += [(src[0], factor), (src[1], factor if op is Ops.ADD else -factor)]
            elif op is Ops.NEG:
                pending.append((src[0], -factor))
            elif op is Ops.MUL and src[1].op is Ops.CONST:
                pending.append((src[0], factor * src[1].arg))
            elif op is Ops.MUL and src[0].op is Ops.CONST:
                pending.append((src[1], factor * src[0].arg))
            else:
                terms[part] = terms.get(part, 0) + factor
        return Linear({atom: factor for atom, factor in terms.items() if factor}, constant)

    def node(self) -> UOp:
        """The canonical node: outer loops' terms first, so that their sum can be hoisted."""
        total = None
        for atom in sorted(self.terms, key=canonical_order) if len(self.terms) > 1 else self.terms:
            term = atom if self.terms[atom] == 1 else atom * self.terms[atom]
            total = term if total is None else total + term
        if total is None:
            return as_index(self.constant)
        return total + self.constant if self.constant else total

    def bounds(self) -> tuple[int, int]:
        low = high = self.constant
        for atom, factor in self.terms.items():
            ends = int(atom.vmin) * factor, int(atom.vmax) * factor
            low, high = low + min(ends), high + max(ends)
        return low, high

    def common_factor(self) -> int:
        """The largest number known to divide the value; 0 if the value is 0."""
        return math.gcd(self.constant, *self.terms.values())

    def split(self, divisor: int) -> tuple[Linear, Linear]:
        """(q, r) with `self == q * divisor + r`, where q has the terms that `divisor` divides."""
        whole = {atom: f // divisor for atom, f in self.terms.items() if f % divisor == 0}
        rest = {atom: f for atom, f in self.terms.items() if f % divisor}
        return Linear(whole, self.constant // divisor), Linear(rest, self.constant % divisor)


def stride_along(offset: UOp, axis: UOp) -> int | None:
    """How far `offset` moves for each step of `axis`, or None if that is not a constant."""
    terms = Linear.of(offset).terms
    if any(axis in atom.ranges for atom in terms if atom is not axis):
        return None
    return terms.get(axis, 0)


def canonical_order(node: UOp) -> tuple[bool, int, int]:
    """A sort key that is the same in every process, so that generated source is too."""
    return node.derived(_order)


def _order(node: UOp) -> tuple[bool, int, int]:
    sources = [canonical_order(source) for source in node.src]
    depth = max([key[1] for key in sources], default=-1)
    if node.op is Ops.RANGE:
        depth = max(depth, node.arg.number)
    # A bound variable's value is left out, or sizes would change their form as it changed.
    inner = [key[2] for key in (sources[:1] if node.op is Ops.BIND else sources)]
    text = repr((int(node.op), node.arg, node.tag, inner))
    return bool(node.shape), depth, zlib.crc32(text.encode())

"""Evaluates a kernel's expressions at a position that a template chooses."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, unravel, volume
from loomgrad.uop.simplify import conjunction


@dataclass(frozen=True)
class Point:
    """Values for some of a kernel's ranges and nodes. A vector position makes vector code.

    A position may be out of range: there, loads give zero and stores do nothing.
    """

    known: Mapping[UOp, UOp] = field(default_factory=dict)
    guards: Mapping[UOp, UOp] = field(default_factory=dict)

    def at(self, ranges: Sequence[UOp], position: Size, inside: UOp | None = None) -> Point:
        """This point with `ranges`, taken as one row-major axis, at `position`.

        `inside` is the condition for being in range, if the caller has a simpler one.
        """
        position = as_index(position)
        index = unravel(position, tuple(map(extent, ranges)))
        guard = (position < volume(ranges) if inside is None else inside).simplify()
        placed = dict(zip(ranges, index, strict=True))
        return Point({**self.known, **placed}, {**self.guards, **dict.fromkeys(ranges, guard)})

    def knowing(self, node: UOp, value: UOp) -> Point:
        """This point with `value` in place of `node`, such as a finished reduction."""
        return Point({**self.known, node: value}, self.guards)

    @property
    def inside(self) -> UOp:
        return self.guard(self.guards)

    def guard(self, ranges: Iterable[UOp]) -> UOp:
        """The condition that `ranges` are in range."""
        wanted = set(ranges)
        guards = dict.fromkeys(guard for axis, guard in self.guards.items() if axis in wanted)
        return conjunction(guards).simplify()

    def __call__(self, node: UOp) -> UOp:
        return self.all([node])[0]

    def all(self, roots: Sequence[UOp]) -> list[UOp]:
        done = dict(self.known)
        for node in toposort(roots, lambda node: node not in self.known):
            src = [done[source] for source in node.src]
            if node.op is Ops.STORE:
                src[2] &= self.inside
            elif node.op is Ops.LOAD:
                src[2] &= self.guard(node.ranges)
            done[node] = node.with_src(*src)
        return [done[root] for root in roots]

"""Kernels: stores of expressions over ranges, and the classes that templates are written for.

A buffer that a kernel both reads and writes is read only at the offset being written, so all the
values at one point must be computed before any of them is stored.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

from loomgrad.uop.linear import Linear
from loomgrad.uop.node import TRUE, UOp, toposort
from loomgrad.uop.op import Ops

Ranges: TypeAlias = tuple[UOp, ...]


@dataclass(frozen=True)
class Kernel:
    """STOREs that happen at every point of `ranges`, outermost first. Points are independent."""

    ranges: Ranges
    stores: tuple[UOp, ...]

    @cached_property
    def nodes(self) -> list[UOp]:
        return toposort(self.stores)

    @cached_property
    def buffers(self) -> tuple[UOp, ...]:
        """The GLOBAL nodes, by slot."""
        found = (node for node in self.nodes if node.op is Ops.GLOBAL)
        return tuple(sorted(found, key=lambda node: node.arg.slot))

    @cached_property
    def variables(self) -> tuple[UOp, ...]:
        return tuple(node for node in self.nodes if node.op is Ops.DEFINE_VAR)


@dataclass(frozen=True)
class Map(Kernel):
    """Pointwise work, gathers and transposes."""


@dataclass(frozen=True)
class Reduction(Kernel):
    """REDUCEs over the same ranges, once for each point of `rows`; each may use earlier ones.

    The other ranges are the columns. Where they mirror `reduced`, they are the same nodes.
    """

    rows: Ranges
    reduced: Ranges
    reductions: tuple[UOp, ...]

    @property
    def columns(self) -> Ranges:
        return tuple(axis for axis in self.ranges if axis not in self.rows)


@dataclass(frozen=True)
class Contraction(Kernel):
    """The stores use `product`, the sum over `k` of `a * b`; only a has `m`, only b has `n`.

    The operands are as narrow as they are stored, and are cast to the product's dtype.
    """

    batch: Ranges
    m: Ranges
    n: Ranges
    k: Ranges
    a: UOp
    b: UOp
    product: UOp


@dataclass(frozen=True)
class Attention(Kernel):
    """The stores use `average`: `value` weighted by the softmax of `score` along `keys`.

    The score is an expression of `product`, the sum over `depth` of `query * key`. Only the query
    has `queries`, which is at most one range, and only the value has `width`. The three operands
    are as narrow as they are stored. Keys from `key_limit` on have a score of minus infinity; it
    is linear in the query.
    """

    batch: Ranges
    queries: Ranges
    width: Ranges
    keys: UOp
    depth: UOp
    query: UOp
    key: UOp
    value: UOp
    product: UOp
    score: UOp
    average: UOp
    key_limit: UOp


@dataclass(frozen=True)
class Scan(Kernel):
    """The stores use `prefix`, a PREFIX node along one of the ranges."""

    prefix: UOp


@dataclass(frozen=True)
class Scatter(Kernel):
    """One store whose offsets may collide along `ordered`, which must therefore run in order.

    With `combine`, the value is combined with what the buffer holds.
    """

    ordered: Ranges
    combine: Ops | None


@dataclass(frozen=True)
class Custom(Kernel):
    """A user's kernel. Its statements run in order, and it may read what it has written."""

    name: str


class Strided(NamedTuple):
    """A plain access: `buffer[offset + sum(range * stride)]`, in elements."""

    buffer: UOp
    offset: int
    strides: dict[UOp, int]

    @staticmethod
    def of(access: UOp) -> Strided | None:
        """Describes a LOAD or STORE that has no gate and only constant strides."""
        if access.op not in (Ops.LOAD, Ops.STORE) or access.src[2] is not TRUE:
            return None
        form = Linear.of(access.src[1])
        if any(atom.op is not Ops.RANGE for atom in form.terms):
            return None
        return Strided(access.src[0], form.constant, dict(form.terms))

"""Kernels: stores of expressions over ranges, and the classes that templates are written for.

A buffer that a kernel both reads and writes is read only at the offset being written, so all the
values at one point must be computed before any of them is stored.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import NamedTuple, TypeAlias

from loomgrad.pickling import pickled_as
from loomgrad.uop.graph import TRUE, UOp, toposort
from loomgrad.uop.opcodes import Ops

Ranges: TypeAlias = tuple[UOp, ...]


@pickled_as("kernel")
@dataclass(frozen=True)
class Kernel:
    """STOREs that happen at every point of `ranges`, outermost first. Points are independent."""

    ranges: Ranges
    stores: tuple[UOp, ...]
    premises: tuple[UOp, ...] = field(default=(), kw_only=True)
    """For `LOOM_SPEC=2`, what the host has checked of the variables, beyond their bounds."""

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

    def as_reduction(self) -> Reduction:
        return Reduction(self.ranges, self.stores, self.ranges, self.k, (self.product,))


class Product(NamedTuple):
    """`node` is the sum over `depth` of `query * key`, which are as narrow as they are stored."""

    node: UOp
    depth: UOp
    query: UOp
    key: UOp


@dataclass(frozen=True)
class FlashAttention(Kernel):
    """The stores use `result`, a sum along `keys` of `value` weighted by `score`.

    The score is an expression of the `products`, and is too large to store. Only their queries
    have `queries`, which is at most one range, and only the value has `width`. Keys outside
    `key_start` to `key_limit`, both linear in the query, have no weight; between them the score
    is `inner_score`. The value is as narrow as it is stored, and weights may be rounded to it.
    """

    batch: Ranges
    queries: Ranges
    width: Ranges
    keys: UOp
    products: tuple[Product, ...]
    value: UOp
    score: UOp
    inner_score: UOp
    result: UOp
    key_start: UOp
    key_limit: UOp


@dataclass(frozen=True)
class Attention(FlashAttention):
    """The weights are the softmax of the scores, which have one product.

    `row_stores` happen once for each query, and save `row_max` and `row_sum` for the gradients.
    Any pair will do for which `row_sum` is the sum of exp(score - row_max). Where `kept` is false,
    a weight counts in that sum but takes no value. It is `TRUE` without `attention_dropout`.
    """

    row_max: UOp
    row_sum: UOp
    kept: UOp = TRUE
    largest, total = property(attrgetter("row_max")), property(attrgetter("row_sum"))  # API 1

    @property
    def product(self) -> Product:
        return self.products[0]

    @cached_property
    def result_stores(self) -> tuple[UOp, ...]:
        return tuple(each for each in self.stores if each not in self.row_stores)

    @cached_property
    def row_stores(self) -> tuple[UOp, ...]:
        statistics = {self.row_max, self.row_sum}
        return tuple(each for each in self.stores if statistics.intersection(each.toposort()))


@dataclass(frozen=True)
class AttentionBackward(FlashAttention):
    """A kernel of attention's VJP. The weights are the scores, which have one product or two.

    For the gradients of keys and values, attention's keys are the queries here.
    """


@dataclass(frozen=True)
class Scan(Kernel):
    """The stores use `prefix`, a PREFIX node along one of the ranges."""

    prefix: UOp


@pickled_as("scatter kernel")
@dataclass(frozen=True)
class Scatter(Kernel):
    """One store whose offsets may collide along `ordered`, which must therefore run in order.

    With `combine`, the value is combined with what the buffer holds. Writes that differ only along
    `ordered` are at most `reach` elements apart, if that is known.
    """

    ordered: Ranges
    combine: Ops | None
    reach: int | None = None


@pickled_as("custom kernel")
@dataclass(frozen=True)
class Custom(Kernel):
    """A user's kernel. Its statements run in order, and it may read what it has written."""

    name: str


@pickled_as("horizontal fusion")
@dataclass(frozen=True)
class HorizontalFusion(Kernel):
    """Independent maps that share a launch. It has the stores of all its `parts`, and no ranges."""

    parts: tuple[Kernel, ...]

    @staticmethod
    def of(parts: Sequence[Kernel]) -> HorizontalFusion:
        return HorizontalFusion(
            (), tuple(each for part in parts for each in part.stores), tuple(parts)
        )


def as_stored(operand: UOp) -> UOp:
    """An operand without the cast that widens it."""
    widened = operand.op is Ops.CAST and operand.src[0].dtype.itemsize < operand.dtype.itemsize
    return operand.src[0] if widened else operand

"""Online softmax: the weights of a block of keys, from a running row max and row sum."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops

if TYPE_CHECKING:
    from loomgrad.tile.tiles import Tile

V = TypeVar("V", UOp, "Tile")


def fast_exp(x: UOp) -> UOp:
    """For weights, whose error matters only beside the largest, which is 1."""
    return (x * math.log2(math.e)).approximate(Ops.EXP2)


def weight_of(score: UOp, row_max: UOp) -> UOp:
    """exp(score - row_max) for online softmax: 0 and not NaN where all keys so far are masked."""
    return fast_exp(score - row_max.eq(-math.inf).where(0, row_max))


class Step(NamedTuple, Generic[V]):
    weights: list[V]
    rescale: V
    """The factor for what the earlier keys' weights have summed."""
    row_max: V
    row_sum: V


def online_softmax(
    scores: Sequence[V],
    row_max: V,
    row_sum: V,
    weigh: Callable[[V, V], V],
    over_keys: Callable[[V, Ops], V],
) -> Step[V]:
    """For tiles or for one thread's values. `weigh` is `weight_of`, and `over_keys` reduces."""
    new_max = row_max
    for score in scores:
        new_max = new_max.maximum(over_keys(score, Ops.MAX))
    rescale, weights = weigh(row_max, new_max), [weigh(each, new_max) for each in scores]
    row_sum *= rescale
    for weight in weights:
        row_sum += over_keys(weight, Ops.ADD)
    return Step(weights, rescale, new_max, row_sum)

"""Online softmax over a block of stored scores: one loop finds the row max, and another weighs."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from loomgrad.backend import Builder, Ops, UOp, dtypes, reduce_lanes


class SoftmaxBlock:
    """`scores` yields its vectors inside a loop. `weigh` gives exp(score - row max).

    A vector's lanes are separate rows, or with `lanes_are_keys` parts of one.
    """

    def __init__(
        self,
        b: Builder,
        width: int,
        old_max: UOp,
        scores: Iterable[UOp],
        weigh: Callable[[UOp, UOp], UOp],
        lanes_are_keys: bool = False,
    ) -> None:
        self._weigh, self._width, self._lanes_are_keys = weigh, width, lanes_are_keys
        running_max, self._sum = (b.register(dtypes.float32, 0, width) for _ in range(2))
        running_max.set(old_max)
        for score in scores:
            so_far = running_max.get()
            running_max.set((score > so_far).where(score, so_far))  # a NaN reaches the row sum
        self.row_max = self._over_keys(running_max.get(), Ops.MAX)
        self.rescale = weigh(old_max, self.row_max)
        """The factor for what the earlier blocks have summed."""

    def _over_keys(self, value: UOp, op: Ops) -> UOp:
        return reduce_lanes(value, op, self._width) if self._lanes_are_keys else value

    def add(self, score: UOp) -> UOp:
        """Gives the score's weight, and adds that to the block's sum."""
        weight = self._weigh(score, self.row_max)
        self._sum.set(self._sum.get() + weight)
        return weight

    def row_sum(self, old_sum: UOp) -> UOp:
        """The new one, once every score has been added."""
        return old_sum * self.rescale + self._over_keys(self._sum.get(), Ops.ADD)

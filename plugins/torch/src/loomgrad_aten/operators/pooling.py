"""Pooling over windows, and its gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from loomgrad import Tensor, dtypes
from loomgrad.backend import Ops
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.convolution import per_axis
from loomgrad_aten.operators.gradients import vjp
from loomgrad_aten.operators.indexing import rows, scattered
from loomgrad_aten.operators.reductions import positions
from loomgrad_aten.table import Out, aten, lowers

Sizes = Sequence[int]


def _window(rank: int, size: Sizes, stride: Sizes, *others: Sizes) -> list[tuple[int, ...]]:
    return [per_axis(each, rank) for each in (size, stride or size, *others)]


def _max_pool(rank: int, out: Out, x: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    size, stride, padding, dilation = _window(rank, *options[:4])
    return x.max_pool2d(size, stride, dilation, padding, options[4], return_indices=True)


def _max_pool_backward(rank: int, out: Out, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    """Each element sums over the windows that may hold it, so nothing is scattered."""
    size, stride, padding, dilation = _window(rank, *options[:4])
    winners, lead = options[5].cast(dtypes.int32), x.ndim - rank
    if max(dilation) > 1:
        flat, places = widened(g).flatten(lead), winners.flatten(lead)
        picks = [*[positions(flat, axis) for axis in range(lead)], places]
        return scattered(widened(x).flatten(lead).zeros_like(), flat, picks, Ops.ADD).reshape(
            x.shape
        )
    overlaps = [-(-each // step) for each, step in zip(size, stride, strict=True)]
    spread = x.reshape(*x.shape, *[1] * rank).expand(*x.shape, *overlaps)
    picks, place = [positions(spread, axis) for axis in range(lead)], positions(spread, lead) * 0
    for axis, (step, before) in enumerate(zip(stride, padding, strict=True), lead):
        at = positions(spread, axis)
        picks.append((at + before) // step - positions(spread, axis + rank))
        place = place * x.shape[axis] + at
    won = rows(winners, *picks).eq(place).where(rows(widened(g), *picks), 0)
    return won.sum(tuple(range(-rank, 0)))


def _average_pool(rank: int, out: Out, x: Tensor, *options: Any) -> Tensor:
    size, stride, padding = _window(rank, *options[:3])
    ceil_mode, counts_padding, divisor = options[3:]
    mean = widened(x).avg_pool2d(size, stride, 1, padding, ceil_mode, counts_padding)
    if divisor is None:
        return mean
    ends = zip(mean.shape[-rank:], stride, size, padding, x.shape[-rank:], strict=True)
    pairs = [
        (before, (n - 1) * step + span - before - have) for n, step, span, before, have in ends
    ]
    padded = widened(x).pad([*[(0, 0)] * (x.ndim - rank), *pairs])
    found: Tensor = padded.avg_pool2d(size, stride) * (math.prod(size) / divisor)
    return found


def _average_pool_backward(rank: int, out: Out, g: Tensor, x: Tensor, *options: Any) -> Tensor:
    return vjp(lambda x: _average_pool(rank, out, x, *options), widened(g), widened(x))[0]


_RULES: dict[str, Any] = {
    "max_pool{}d_with_indices": _max_pool,
    "max_pool{}d_with_indices_backward": _max_pool_backward,
    "avg_pool{}d": _average_pool,
    "avg_pool{}d_backward": _average_pool_backward,
}
for _rank in (2, 3):
    for _name, _rule in _RULES.items():
        lowers(getattr(aten, _name.format(_rank)))(functools.partial(_rule, _rank))

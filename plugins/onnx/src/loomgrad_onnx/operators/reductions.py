"""Reductions and running totals."""

import math
from collections.abc import Callable
from typing import TypeAlias

from loomgrad import Tensor
from loomgrad_onnx.registry import implements
from loomgrad_onnx.values import from_start, widened

Reducer: TypeAlias = Callable[[Tensor, list[int], bool], Tensor]


def _reduction(name: str) -> Callable[[Reducer], Reducer]:
    """Registers a function of (x, axes, keepdim), with the handling of axes that all share."""

    def register(reducer: Reducer) -> Reducer:
        @implements(name)
        def reduce(
            x: Tensor,
            axes: list[int] | None = None,
            *,
            keepdims: int = 1,
            noop_with_empty_axes: int = 0,
        ) -> Tensor:
            if not axes and noop_with_empty_axes:
                return reducer(widened(x).unsqueeze(0), [0], False).cast(x.dtype)
            return reducer(widened(x), axes or list(range(x.ndim)), bool(keepdims)).cast(x.dtype)

        return reducer

    return register


_reduction("ReduceSum")(Tensor.sum)
_reduction("ReduceProd")(Tensor.prod)
_reduction("ReduceMax")(Tensor.max)
_reduction("ReduceMin")(Tensor.min)
_reduction("ReduceLogSumExp")(Tensor.logsumexp)


@_reduction("ReduceMean")
def mean(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    if x.dtype.is_float:
        return x.mean(axes, keepdim)
    return x.sum(axes, keepdim).idiv(math.prod(x.shape[axis] for axis in axes))


@_reduction("ReduceL1")
def l1_norm(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.abs().sum(axes, keepdim)


@_reduction("ReduceL2")
def l2_norm(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.square().sum(axes, keepdim).sqrt()


@_reduction("ReduceSumSquare")
def sum_of_squares(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.square().sum(axes, keepdim)


@_reduction("ReduceLogSum")
def log_sum(x: Tensor, axes: list[int], keepdim: bool) -> Tensor:
    return x.sum(axes, keepdim).log()


def _position(
    find: Callable[..., Tensor], x: Tensor, axis: int, keepdims: int, last: int
) -> Tensor:
    found = find(x.flip(axis) if last else x, axis, bool(keepdims)).long()
    return x.shape[axis] - 1 - found if last else found


@implements("ArgMax")
def argmax(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(Tensor.argmax, x, axis, keepdims, select_last_index)


@implements("ArgMin")
def argmin(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
    return _position(Tensor.argmin, x, axis, keepdims, select_last_index)


def _running(
    scan: Callable[[Tensor, int], Tensor],
    start: int,
    x: Tensor,
    axis: int,
    exclusive: int,
    reverse: int,
) -> Tensor:
    axis = from_start(axis, x.ndim)
    x = x.flip(axis) if reverse else x
    if exclusive and x.shape[axis]:
        x = x.pad([(1, -1) if each == axis else None for each in range(x.ndim)], value=start)
    result = scan(x, axis).cast(x.dtype)
    return result.flip(axis) if reverse else result


@implements("CumSum")
def cumsum(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(Tensor.cumsum, 0, x, axis, exclusive, reverse)


@implements("CumProd")
def cumprod(x: Tensor, axis: int, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    return _running(Tensor.cumprod, 1, x, axis, exclusive, reverse)


implements("LogCumSumExp")(Tensor.logcumsumexp)

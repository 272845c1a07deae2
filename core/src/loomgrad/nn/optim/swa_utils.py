"""Running averages of a model's weights, with PyTorch's names and arguments."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeAlias, TypeVar

from loomgrad.dtype import dtypes
from loomgrad.nn import state_dicts  # as a module, since it imports the optimizers
from loomgrad.nn.optim.optimizer import moved
from loomgrad.tensor import Tensor

__all__ = ["AveragedModel", "get_ema_avg_fn"]

M = TypeVar("M")
_Average: TypeAlias = Callable[[Tensor, Tensor, Tensor], Tensor]


def _mean(average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) / (count + 1)


def _moving(decay: float, average: Tensor, new: Tensor, count: Tensor) -> Tensor:
    return average + (new - average) * (1 - decay)


def get_ema_avg_fn(decay: float = 0.999) -> _Average:
    """The `avg_fn` of an exponential moving average."""
    if not 0 <= decay <= 1:
        raise ValueError(f"decay must be from 0 to 1, not {decay}")
    return functools.partial(_moving, decay)


class AveragedModel(Generic[M]):
    """`module` is a copy of `model`, whose weights are the average of those it has been shown.

    That is their mean, or else `avg_fn(average, new, count)`. It is kept in at least float32.
    Frozen tensors, such as a BatchNorm's statistics, are copied unless `use_buffers`.

    >>> model = {"w": Tensor([1.0])}
    >>> averaged = AveragedModel(model)
    >>> for value in (2.0, 4.0):
    ...     _ = model["w"].assign(value)
    ...     averaged.update_parameters(model)
    >>> averaged.module["w"].tolist()
    [3.0]
    """

    def __init__(
        self,
        model: M,
        device: str | None = None,
        avg_fn: _Average | None = None,
        *,
        use_buffers: bool = False,
    ) -> None:
        self.module, self.avg_fn, self.use_buffers = copy.deepcopy(model), avg_fn, use_buffers
        if not (weights := state_dicts.get_parameters(self.module)):
            raise ValueError(f"this {type(model).__name__} has no tensors to average")
        for each in weights:
            each.grad = None
            dtype = dtypes.float32 if each.dtype.is_narrow_float else each.dtype
            each.replace(moved(each, device or each.device, dtype))
        self.n_averaged = Tensor([0], weights[0].device, dtypes.int32, requires_grad=False)

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self.module(*args, **options)  # type: ignore[operator]

    def update_parameters(self, model: M) -> None:
        """Takes the present weights of `model` into the average."""
        ours, theirs = state_dicts.get_parameters(self.module), state_dicts.get_parameters(model)
        if [each.shape for each in ours] != [each.shape for each in theirs]:
            raise ValueError("this model has other tensors than the one that is averaged")
        for average, weight in zip(ours, theirs, strict=True):
            new = moved(weight, average.device, average.dtype)
            if weight.dtype.is_float and (self.use_buffers or weight.requires_grad is not False):
                count = moved(self.n_averaged.reshape(()), average.device, dtypes.int32)
                new = (count > 0).where((self.avg_fn or _mean)(average.detach(), new, count), new)
            average.assign(new)
        self.n_averaged += 1
        self.n_averaged.realize(*ours)

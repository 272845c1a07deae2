"""The fused optimizers, and the operators of `GradScaler`. None of them waits for a value."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from loomgrad import Tensor
from loomgrad_aten.dtypes import widened
from loomgrad_aten.operators.pointwise import maximum
from loomgrad_aten.table import aten
from loomgrad_torch.memory import kernel
from loomgrad_torch.storage import is_loom, read, write

Tensors = Sequence[torch.Tensor]


def _value(x: torch.Tensor) -> Tensor:
    return widened(read(x))


def _scalar(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    return _value(x).reshape(()) if is_loom(x) else x.item()


class _Step:
    """The options that all fused optimizers have. A step is skipped where `found_inf` is set."""

    def __init__(self, options: dict[str, Any]) -> None:
        scalars = map(options.get, ("lr", "grad_scale", "found_inf"))
        self.rate, self._scale, self._skips = map(_scalar, scalars)
        self.decay, self._maximizes = options["weight_decay"], options["maximize"]

    def gradient(self, grad: torch.Tensor, weight: Tensor | None) -> Tensor:
        """With the decay of `weight`. A scaled gradient is also stored unscaled."""
        g = _value(grad)
        if self._scale is not None:
            self.store(grad, g := g / self._scale)
        g = -g if self._maximizes else g
        return g + weight * self.decay if self.decay and weight is not None else g

    def store(self, target: torch.Tensor, value: Tensor) -> None:
        if isinstance(self._skips, Tensor):
            write(target, self._skips.eq(1).where(_value(target), value))
        elif self._skips != 1:
            write(target, value)


def _correction(beta: float, count: Tensor) -> Tensor | float:
    """`1 - beta ** count`, which float32 would lose to cancellation."""
    return -(count * math.log(beta)).expm1() if beta else 1.0


def _adam(is_decoupled: bool, *lists: Tensors, beta1: float, beta2: float, **options: Any) -> None:
    step, peaks = _Step(options), lists[4]
    for at, (x, grad, first, second, counter) in enumerate(zip(*lists[:4], lists[5], strict=True)):
        weight = _value(x)
        count = read(counter).reshape(()).cast(weight.dtype)
        g = step.gradient(grad, None if is_decoupled else weight)
        if is_decoupled and step.decay:
            weight = weight * (1 - step.rate * step.decay)
        step.store(first, mean := _value(first) * beta1 + g * (1 - beta1))
        step.store(second, square := _value(second) * beta2 + g * g * (1 - beta2))
        if options["amsgrad"]:
            step.store(peaks[at], square := maximum(_value(peaks[at]), square))
        spread = (square / _correction(beta2, count)).sqrt() + options["eps"]
        step.store(x, weight - mean * (step.rate / _correction(beta1, count)) / spread)


def _sgd(weights: Tensors, grads: Tensors, buffers: Tensors, **options: Any) -> None:
    step, momentum = _Step(options), options["momentum"]
    for at, (x, grad) in enumerate(zip(weights, grads, strict=True)):
        g = velocity = step.gradient(grad, weight := _value(x))
        if buffers:
            if not options["is_first_step"]:
                velocity = _value(buffers[at]) * momentum + g * (1 - options["dampening"])
            step.store(buffers[at], velocity)
            g = g + velocity * momentum if options["nesterov"] else velocity
        step.store(x, weight - g * step.rate)


def _adagrad(*lists: Tensors, lr_decay: float, eps: float, **options: Any) -> None:
    step = _Step(options)
    for x, grad, sums, counter in zip(*lists, strict=True):
        g = step.gradient(grad, weight := _value(x))
        step.store(sums, total := _value(sums) + g * g)
        rate = step.rate / (1 + (read(counter).reshape(()) - 1) * lr_decay)
        step.store(x, weight - g * rate / (total.sqrt() + eps))


_function: Any
for _packet, _function in (
    (aten._fused_adam_, functools.partial(_adam, False)),
    (aten._fused_adamw_, functools.partial(_adam, True)),
    (aten._fused_sgd_, _sgd),
    (aten._fused_adagrad_, _adagrad),
):
    kernel(*[getattr(_packet, each) for each in _packet.overloads()])(_function)


@kernel(aten._amp_foreach_non_finite_check_and_unscale_.default)
def _unscale(grads: Tensors, found_inf: torch.Tensor, inverse_scale: torch.Tensor) -> None:
    found, factor = read(found_inf), read(inverse_scale).reshape(())
    for each in (each for each in grads if each.numel()):
        found = (g := _value(each)).isfinite().all().where(found, 1)
        write(each, g * factor)
    write(found_inf, found)


@kernel(aten._amp_update_scale_.default)
def _update_scale(scale: Any, streak: Any, found_inf: Any, *options: Any) -> Any:
    (growth, backoff, interval), failed = options, found_inf.reshape(()) != 0
    is_due, grown = streak + 1 == interval, scale * growth
    scale.copy_(torch.where(failed, scale * backoff, grown.where(is_due & grown.isfinite(), scale)))
    streak.copy_(torch.where(failed | is_due, 0, streak + 1))
    return scale

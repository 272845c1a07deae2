"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from __future__ import annotations

import functools
import operator
from typing import ClassVar

from loomgrad.dtype import dtypes
from loomgrad.nn.optim.optimizer import Optimizer, moved
from loomgrad.runtime.collector import collecting_seldom
from loomgrad.tensor import Tensor
from loomgrad.tensor.partitions import over_processes


class GradScaler:
    """Scales a loss up and its gradients down, and skips a step in which they have overflowed.

    The device decides that, so the host never waits, and a TinyJit may hold the whole step.

    >>> from loomgrad.nn.optim import SGD
    >>> w, scaler = Tensor([1.0]), GradScaler(init_scale=1e5)
    >>> optimizer = SGD([w], lr=0.5)
    >>> with Tensor.train():
    ...     _ = scaler.scale(w.half().sum()).backward()
    ...     scaler.step(optimizer)
    ...     scaler.update()
    >>> w.item(), scaler.get_scale()
    (1.0, 50000.0)
    """

    _state_names: ClassVar[tuple[str, ...]] = ("factor", "good_steps")

    def __init__(
        self,
        device: str | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        if not (init_scale > 0 and growth_factor > 1 and 0 < backoff_factor < 1):
            raise ValueError(
                "init_scale must be positive, growth_factor over 1 and backoff_factor between 0"
                f" and 1, not {init_scale}, {growth_factor} and {backoff_factor}"
            )
        self.growth_factor, self.backoff_factor = growth_factor, backoff_factor
        self.growth_interval, self.enabled = growth_interval, enabled
        self.factor = Tensor([init_scale], device, dtypes.float32, requires_grad=False)
        self.good_steps = Tensor([0], device, dtypes.int32, requires_grad=False)
        self._overflows: dict[Optimizer, Tensor] = {}
        """Of the optimizers whose gradients have been unscaled since the last update."""

    def get_scale(self) -> float:
        return float(self.factor) if self.enabled else 1.0

    def _beside(self, x: Tensor) -> Tensor:
        return moved(self.factor.reshape(()), x.device, dtypes.float32)

    def scale(self, outputs: Tensor) -> Tensor:
        """The loss to call `backward` on."""
        return outputs * self._beside(outputs) if self.enabled else outputs

    def unscale_(self, optimizer: Optimizer) -> None:
        """Gives the gradients their true size, so that they can be clipped before `step`."""
        if not self.enabled:
            return
        if optimizer in self._overflows:
            raise RuntimeError("these gradients are already unscaled: call update() after step()")
        gradients = _gradients_of(optimizer).values()
        if any(each.dtype is dtypes.float16 for each in gradients):
            raise ValueError("float16 gradients cannot be unscaled: keep the weights in float32")
        for each in gradients:
            each.assign((each / self._beside(each)).cast(each.dtype))
        self._overflows[optimizer] = self._any_overflow(optimizer)

    def _any_overflow(self, optimizer: Optimizer) -> Tensor:
        own = {
            each: moved((~gradient.isfinite()).any(), self.factor.device, dtypes.bool)
            for each, gradient in _gradients_of(optimizer).items()
        }
        flags = over_processes(Tensor.any, own)
        return functools.reduce(operator.or_, flags, self.good_steps.reshape(()) < 0)

    def step(self, optimizer: Optimizer) -> None:
        """`optimizer.step()`, which changes nothing if a gradient is infinite or NaN."""
        if not self.enabled:
            return optimizer.step()
        if optimizer not in self._overflows:
            self.unscale_(optimizer)
        with collecting_seldom():
            written = optimizer._schedule_step_unless(lambda: self._overflow_after(optimizer))
            Tensor.realize(*written, self._overflows[optimizer])

    def _overflow_after(self, optimizer: Optimizer) -> Tensor:
        """A wrapper may have added other ranks' gradients, and all ranks must skip alike."""
        found = self._overflows[optimizer]
        if optimizer._members() != [optimizer]:
            found = self._overflows[optimizer] = found | self._any_overflow(optimizer)
        return found

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Shrinks the scale after an overflow, and grows it after `growth_interval` good steps."""
        if not self.enabled:
            return
        if new_scale is not None:
            self.factor.assign(new_scale)
        elif not self._overflows:
            raise RuntimeError("a GradScaler's update() must follow its step()")
        else:
            overflow = functools.reduce(operator.or_, self._overflows.values())
            count = overflow.where(0, self.good_steps + 1)
            is_due, grown = count >= self.growth_interval, self.factor * self.growth_factor
            kept = (is_due & grown.isfinite()).where(grown, self.factor)
            self.factor.assign(overflow.where(self.factor * self.backoff_factor, kept))
            self.good_steps.assign(is_due.where(0, count))
        self._overflows.clear()
        self.factor.realize(self.good_steps)


def _gradients_of(optimizer: Optimizer) -> dict[Tensor, Tensor]:
    held = *optimizer.params, *optimizer.buffers  # of which some may just have been unfrozen
    return {each: gradient for each in held if (gradient := each.grad) is not None}

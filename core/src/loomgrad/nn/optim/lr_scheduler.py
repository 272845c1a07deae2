"""Learning rates that follow a schedule, with PyTorch's names and arguments."""

from __future__ import annotations

import bisect
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

from loomgrad.dtype import dtypes
from loomgrad.errors import FileFormatError
from loomgrad.nn.optim.groups import ParameterGroup
from loomgrad.nn.optim.optimizer import Optimizer
from loomgrad.tensor import Tensor
from loomgrad.tensor.tracing import call_on_host
from loomgrad.uop.graph import UOp

__all__ = [
    "CosineAnnealingLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "OneCycleLR",
    "SequentialLR",
]

T = TypeVar("T")

FORMAT_VERSION = 1

# The latest rates. As attributes of the optimizers, a TinyJit might guard them.
_scheduled: weakref.WeakKeyDictionary[Optimizer, float] = weakref.WeakKeyDictionary()


class LRScheduler:
    """Sets each group's `lr` to what `get_lr` makes of `last_epoch` and `base_lrs`.

    The rates are worked out on the host and enter as launch arguments, as random state does. So
    a TinyJit that calls `step` replays with the next ones.
    """

    _state_names: ClassVar[tuple[str, ...]] = ("steps",)
    cycle_momentum = False

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"a scheduler takes an optimizer, not a {type(optimizer).__name__}")
        self.optimizer, self._members = optimizer, optimizer._members()
        self.base_lrs = [_initial_rate(each) for each in self._members]
        self.last_epoch, self._last_lr = last_epoch, self.base_lrs
        self.steps = Tensor([0], self._members[0].device, dtypes.int32, requires_grad=False)
        """`last_epoch`, as `get_state_dict` finds it."""
        self._identity = object()
        self.step()

    def get_lr(self) -> list[float]:
        """The rate of each group after `last_epoch` steps."""
        raise NotImplementedError(f"{type(self).__name__} does not define get_lr")

    def _momenta(self) -> list[float]:
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that the optimizer's next step will use."""
        return list(self._last_lr)

    def step(self) -> None:
        """Moves on by one step. Call it after the optimizer's."""
        _ = self._identity  # so that a recording holds for this object, and not for an equal one
        rates = [each.lr for each in self._members]
        like = [self.steps, *rates, *(rates if self.cycle_momentum else ())]
        variables = [UOp.variable("scheduled", x.dtype.min, x.dtype.max, x.dtype) for x in like]
        pairs = zip(call_on_host(self._advance, variables), like, strict=True)
        values = [Tensor(value, each.device).reshape(1) for value, each in pairs]
        for target, value in zip([self.steps, *rates], values, strict=False):
            target.assign(value)
        for member, momentum in zip(self._members, values[len(rates) + 1 :], strict=False):
            member._set_momentum(momentum)

    def _advance(self) -> list[Any]:
        self._move_to(self.last_epoch + 1)
        return [self.last_epoch, *self._last_lr, *(self._momenta() if self.cycle_momentum else ())]

    def _move_to(self, epoch: int) -> None:
        self.last_epoch = epoch
        self._last_lr = [float(each) for each in self.get_lr()]
        for member, rate in zip(self._members, self._last_lr, strict=True):
            if not 0 <= rate < math.inf:
                raise ValueError(f"the schedule gives a learning rate of {rate} at step {epoch}")
            _scheduled[member] = rate

    def state_dict(self) -> dict[str, Any]:
        """Where it stands, as data for JSON. The shape of the schedule is not in it."""
        state = {"last_epoch": self.last_epoch, "base_lrs": list(self.base_lrs)}
        return {"version": FORMAT_VERSION, **state}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Goes on from what `state_dict` gave, and sets the optimizer's rates."""
        if (version := state_dict.get("version", 1)) > FORMAT_VERSION:
            raise FileFormatError(
                f"a schedule has format {version}, and this loomgrad reads {FORMAT_VERSION}"
            )
        self.base_lrs = _for_groups(self.optimizer, state_dict["base_lrs"], "base_lrs")
        self.last_epoch = state_dict["last_epoch"] - 1
        self.step()

    def _adapt_state(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        if "steps" in stored:
            self._move_to(int(stored["steps"].item()))
        return stored


def _initial_rate(optimizer: Optimizer) -> float:
    """Its present rate, unless another scheduler has set that."""
    rate, scheduled = ParameterGroup(optimizer)["lr"], _scheduled.get(optimizer)
    if scheduled is None or optimizer.lr.dtype.convert(scheduled) != optimizer.lr.item():
        optimizer.initial_lr = rate
    return optimizer.initial_lr


def _for_groups(optimizer: Optimizer, value: T | Sequence[T], name: str) -> list[T]:
    count = len(optimizer._members())
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} values for {count} parameter group(s)")
    return list(value)


class LambdaLR(LRScheduler):
    """The initial rate times `lr_lambda(steps)`. Each group may have a function of its own.

    >>> from loomgrad.nn.optim import SGD
    >>> schedule = LambdaLR(SGD([Tensor([1.0])], lr=0.5), lambda step: 1 / (step + 1))
    >>> schedule.step()
    >>> schedule.get_last_lr()
    [0.25]
    """

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        self.lr_lambdas = _for_groups(optimizer, lr_lambda, "lr_lambda")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]


class LinearLR(LRScheduler):
    """Goes from `start_factor` to `end_factor` of the initial rate in `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        if not (0 <= start_factor <= 1 and 0 <= end_factor <= 1):
            raise ValueError(f"factors must be from 0 to 1, not {start_factor} and {end_factor}")
        self.start_factor, self.end_factor, self.total_iters = start_factor, end_factor, total_iters
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        done = min(self.last_epoch / self.total_iters, 1) if self.total_iters > 0 else 1
        return [base * _linear(self.start_factor, self.end_factor, done) for base in self.base_lrs]


class CosineAnnealingLR(LRScheduler):
    """Goes from the initial rate to `eta_min` along half a cosine of `T_max` steps, and back."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        if T_max < 1:
            raise ValueError(f"T_max must be positive, not {T_max}")
        self.T_max, self.eta_min = T_max, eta_min
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [_cosine(base, self.eta_min, self.last_epoch / self.T_max) for base in self.base_lrs]


class OneCycleLR(LRScheduler):
    """Rises to `max_lr` and then falls far below its start, while the momentum does the reverse.

    Past its last step it keeps its last rate.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: float | Sequence[float],
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: float | Sequence[float] = 0.85,
        max_momentum: float | Sequence[float] = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        total = (epochs or 0) * (steps_per_epoch or 0) if total_steps is None else total_steps
        if total < 1:
            raise ValueError("give a positive total_steps, or epochs and steps_per_epoch")
        if not 0 <= pct_start <= 1:
            raise ValueError(f"pct_start must be from 0 to 1, not {pct_start}")
        if anneal_strategy not in ("cos", "linear"):
            raise ValueError(f"anneal_strategy is 'cos' or 'linear', not {anneal_strategy!r}")
        self.total_steps, self.cycle_momentum = total, cycle_momentum
        self._anneal = _cosine if anneal_strategy == "cos" else _linear
        rise = pct_start * total - 1
        self._corners = [0, rise, *[2 * rise] * three_phase, total - 1]
        lows = _for_groups(optimizer, base_momentum, "base_momentum")
        highs = _for_groups(optimizer, max_momentum, "max_momentum")
        if cycle_momentum and not all(0 < each < 1 for each in lows + highs):
            raise ValueError(f"momenta must be between 0 and 1, not {lows} and {highs}")
        self._momentum_paths = [
            [high, low, *[high] * three_phase, high] for low, high in zip(lows, highs, strict=True)
        ]
        self._rate_paths = [
            [first, peak, *[first] * three_phase, first / final_div_factor]
            for peak in _for_groups(optimizer, max_lr, "max_lr")
            for first in [peak / div_factor]
        ]
        super().__init__(optimizer, last_epoch)

    def _along(self, path: list[float]) -> float:
        """The present value, where `path` has those at the corners."""
        at = min(self.last_epoch, self.total_steps - 1)
        end = next(n for n, corner in enumerate(self._corners) if n and at <= corner)
        start, stop = self._corners[end - 1 : end + 1]
        done = (at - start) / (stop - start) if stop > start else 1
        return self._anneal(path[end - 1], path[end], done)

    def get_lr(self) -> list[float]:
        return list(map(self._along, self._rate_paths))

    def _momenta(self) -> list[float]:
        return list(map(self._along, self._momentum_paths))


class SequentialLR(LRScheduler):
    """Follows each of `schedulers` in turn, from its own start, and changes at the `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        if len(milestones) != len(schedulers) - 1 or sorted(milestones) != list(milestones):
            raise ValueError(
                f"{len(schedulers)} schedulers need {len(schedulers) - 1} milestones in order,"
                f" not {milestones}"
            )
        if any(each.optimizer is not optimizer for each in schedulers):
            raise ValueError("all the schedulers of a SequentialLR must be of its optimizer")
        if any(each.cycle_momentum for each in schedulers):
            raise ValueError("in a SequentialLR, a OneCycleLR needs cycle_momentum=False")
        self._schedulers, self._starts = list(schedulers), [0, *milestones]
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        turn = bisect.bisect_right(self._starts, self.last_epoch) - 1
        current = self._schedulers[turn]
        current.last_epoch, current.base_lrs = self.last_epoch - self._starts[turn], self.base_lrs
        return current.get_lr()


def _linear(start: float, end: float, done: float) -> float:
    return start * (1 - done) + end * done


def _cosine(start: float, end: float, done: float) -> float:
    return _linear(start, end, (1 - math.cos(math.pi * done)) / 2)

"""What all optimizers share: which tensors they train, their state, and the step itself."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias, cast

from loomgrad import pickling
from loomgrad.dtype import DType, accumulator_of, dtypes
from loomgrad.nn.optim import resuming
from loomgrad.nn.optim.groups import GroupParams, ParameterGroup, are_groups, optimizers_for
from loomgrad.runtime.collector import collecting_seldom
from loomgrad.runtime.device import Device
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.tensor import Tensor
from loomgrad.tensor.composites import update_rule
from loomgrad.tensor.ties import without_ties
from loomgrad.uop.graph import UOp

Params: TypeAlias = Iterable[Tensor] | Sequence[Mapping[str, Any]]

_living: weakref.WeakValueDictionary[int, Optimizer] = weakref.WeakValueDictionary()


class Update(NamedTuple):
    """`rule(value, gradient, *state, *scalars, **options)` lists the next value and state."""

    rule: Callable[..., list[Tensor]]
    state: list[Tensor]
    scalars: list[Tensor | float]
    """Those that are tensors have one element. The rule gets the floats as constant nodes."""
    options: dict[str, Any]


@update_rule
def _stepped(
    tensor: Tensor,
    gradient: Tensor,
    remainder: Tensor | None,
    rule: Callable[..., list[Tensor]],
    device: str,
    *others: Any,
    **options: Any,
) -> list[Tensor]:
    """The next values of `tensor`, of any `remainder`, and of the state."""
    wide = accumulator_of(tensor.dtype)
    value, gradient = moved(tensor, device, wide), moved(gradient, device, wide)
    if remainder is not None:
        exact = value + remainder
        is_current = exact.cast(tensor.dtype).cast(wide) == value  # unless it was set since
        value = is_current.where(exact, value)
    new, *state = rule(value, gradient, *others, **options)
    left = [] if remainder is None else [new - new.cast(tensor.dtype).cast(wide)]
    return [moved(new, tensor.device, tensor.dtype), *left, *state]


def held_tensors() -> Iterator[Tensor]:
    """The weights and the state of every optimizer that there is."""
    for optimizer in list(_living.values()):
        yield from _tensors_of(optimizer)


def _tensors_of(optimizer: Optimizer) -> Iterator[Tensor]:
    for value in vars(optimizer).values():
        group = value.values() if isinstance(value, dict) else value
        found = group if isinstance(value, list | dict) else [value]
        yield from (each for each in found if isinstance(each, Tensor))


class Optimizer:
    """Trains those of `params` that are not frozen. The others are its `buffers` until unfrozen.

    `lr` is a tensor of one element, which a scheduler assigns to. `device` is where it and the
    other state are kept. `fused` has no effect, since the scheduler merges the updates anyway.
    Given dicts of `params` and options, an optimizer's class makes an `OptimizerGroup`.

    >>> from loomgrad.nn.optim import SGD
    >>> w = Tensor([1.0, 2.0])
    >>> optimizer = SGD([w], lr=0.25)
    >>> with Tensor.train():
    ...     optimizer.zero_grad()
    ...     loss = (w * w).sum().backward()
    ...     optimizer.step()
    >>> loss.item(), w.tolist()
    (5.0, [0.5, 1.0])
    """

    initial_lr: float
    """The rate before any scheduler changed it."""

    def __init__(
        self, params: Params, lr: float, fused: bool = False, device: str | None = None
    ) -> None:
        if isinstance(params, Tensor):
            raise TypeError("an optimizer takes a list of tensors, not one tensor")
        check_not_negative(lr=lr)
        given = without_ties(cast("Iterable[Tensor]", params))
        for tensor in given:
            if tensor.requires_grad is not False:
                _make_trainable(tensor)
        self.params = [tensor for tensor in given if tensor.requires_grad]
        self.buffers = [tensor for tensor in given if not tensor.requires_grad]
        if not self.params and not isinstance(params, GroupParams):
            raise ValueError("an optimizer needs at least one float tensor that is not frozen")
        self.device = device or ((self.params or given)[0].device if given else Device.DEFAULT)
        self._offloaded = device is not None
        self.lr = self._scalar(lr)
        self.remainders: dict[int, Tensor] = {}
        """For each narrow parameter, what rounding has so far left out of its updates."""
        self._order = sorted(range(len(given)), key=lambda at: not given[at].requires_grad)
        """Where each of `params` and then of `buffers` stood among the tensors that were given."""
        self._first_slots = [len(self.params), *self._order]
        self.version: Tensor | None = None
        self.slots: Tensor | None = None
        """The number of `params` and then `_order`, once unfreezing has changed them."""
        _living[id(self)] = self

    def __new__(cls, params: Any = None, *args: Any, **options: Any) -> Self:
        if are_groups(params):
            return OptimizerGroup(*optimizers_for(cls, params, *args, **options))  # type: ignore[return-value]
        return super().__new__(cls)

    __new__.__wrapped__ = __init__  # type: ignore[attr-defined]  # for `inspect` and `help`

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_format": pickling.FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_format" in state:
            pickling.check_version(state.pop("_format"), "optimizer")
        else:
            from loomgrad.formats.migration import optimizer_state  # which loads the compiler

            state = optimizer_state(state)
        vars(self).update(state)
        _living[id(self)] = self

    def _scalar(self, value: float) -> Tensor:
        dtype = max([dtypes.float32, *[tensor.dtype for tensor in self.params]])
        return Tensor([value], self.device, dtype, requires_grad=False)

    def _home(self, parameter: Tensor) -> tuple[str, DType]:
        """Where, and in what dtype, a parameter's state is kept and its update is computed."""
        return self.device if self._offloaded else parameter.device, accumulator_of(parameter.dtype)

    def _zeros(self, parameter: Tensor) -> Tensor:
        device, dtype = self._home(parameter)
        zeros = parameter.zeros_like(device=device, dtype=dtype, requires_grad=False)
        if parameter._partition is not None:
            zeros._partition = parameter._partition
        return zeros

    def _check_shards(self) -> None:
        if any(tensor._part is not None for tensor in self.params):
            raise RuntimeError("this optimizer's model has since been sharded: shard it first")
        if self._needs_whole_weights and any(tensor._partition for tensor in self.params):
            raise ValueError(
                f"{type(self).__name__} needs each weight whole, and cannot train sharded ones:"
                " use SGD, Adam or AdamW"
            )

    @property
    def _needs_whole_weights(self) -> bool:
        """Whether an element's update depends on the other elements."""
        return False

    @property
    def param_groups(self) -> list[ParameterGroup]:
        """Each group's options by name, to read or to set."""
        return list(map(ParameterGroup, self._members()))

    def _members(self) -> list[Optimizer]:
        """The optimizers that do its work."""
        return [self]

    def _set_momentum(self, value: Tensor) -> None:
        """From now on the momentum is a tensor like `lr`, so that a recorded step follows it."""
        raise ValueError(f"{type(self).__name__} has no momentum: pass cycle_momentum=False")

    def zero_grad(self) -> None:
        """Sets each parameter's gradient to None."""
        self._adopt_unfrozen()
        for tensor in self.params:
            tensor.grad = None

    def step(self) -> None:
        """Updates each parameter that has a gradient."""
        with collecting_seldom():
            Tensor.realize(*self.schedule_step())

    def schedule_step(self) -> list[Tensor]:
        """Queues the writes of a step, and gives the tensors that `step` would realize."""
        if not Tensor.training:
            raise RuntimeError("an optimizer steps only in training: use `with Tensor.train():`")
        with Uninterrupted():
            self._adopt_unfrozen()
            if all(tensor.grad is None for tensor in self.params):
                raise RuntimeError("no parameter has a gradient: call backward() before step()")
            self._check_shards()
            self._store_new_state()
            state = self._begin_step()
            for position, tensor in enumerate(self.params):
                if (gradient := tensor.grad) is not None:
                    self._updated(position, tensor, gradient)
            self._note_format()
        return [*state, *self._state(), *self.params, *self.buffers]

    def _schedule_step_unless(self, is_skipped: Callable[[], Tensor]) -> list[Tensor]:
        """`schedule_step`, undone on the device if `is_skipped` then gives a true tensor."""
        with Uninterrupted():
            for member in (members := self._members()):
                member._adopt_unfrozen()
                member._store_new_state()
            held = [x for member in members for x in _tensors_of(member) if x.dtype.is_float]
            before = [(x, x.detach()._node, x._impl.storage.generation) for x in held]
            written = self.schedule_step()
            skipped = is_skipped()
            for tensor, old, generation in before:
                if (storage := tensor._impl.storage).generation != generation:
                    flag, in_place = (
                        moved(skipped, tensor.device, dtypes.bool),
                        storage.writes_in_place,
                    )
                    tensor._write(flag._node.where(old, tensor.detach()._node), None)
                    storage.writes_in_place = in_place
        return written

    def _has_gradients(self) -> bool:
        unfrozen = [each for each in self.buffers if each.requires_grad]
        return any(each.grad is not None for each in (*self.params, *unfrozen))

    def _state(self) -> list[Tensor]:
        lists = [*self._lists().values(), *[each.values() for each in self._extras().values()]]
        return [tensor for each in lists for tensor in each]

    def _store_new_state(self) -> None:
        """Left lazy, its zeros would give the first step kernels that no other step has."""
        for position, tensor in enumerate(self.params):
            is_new = tensor.dtype.is_narrow_float and position not in self.remainders
            if is_new and tensor.grad is not None:
                self.remainders[position] = self._zeros(tensor)
        if new := [each for each in self._state() if not each._impl.storage.generation]:
            Tensor.realize(*new)

    def _updated(self, position: int, tensor: Tensor, gradient: Tensor) -> None:
        """Leaves the parameter and its state with their new values queued."""
        remainder = self.remainders[position] if tensor.dtype.is_narrow_float else None
        device, dtype = self._home(tensor)
        rule, state, scalars, options = self._rule_for(position)
        given = [each if isinstance(each, Tensor) else UOp.const(dtype, each) for each in scalars]
        news = _stepped(tensor, gradient, remainder, rule, device, *state, *given, **options)
        written = [each for each in (tensor, remainder, *state) if each is not None]
        for old, new in zip(written, news, strict=True):
            old._write(new, None)
            old._impl.storage.writes_in_place = True  # or a step would need all its state twice

    def _begin_step(self) -> list[Tensor]:
        """Advances the state that all parameters share, and lists it."""
        return []

    def _rule_for(self, position: int) -> Update:
        raise NotImplementedError(f"{type(self).__name__} does not say how to update a parameter")

    def _lists(self) -> dict[str, list[Tensor]]:
        """The state that every parameter has, by the name of its attribute."""
        return {}

    def _extras(self) -> dict[str, dict[int, Tensor]]:
        """The state that only some have, each under its position in `params`."""
        return {"remainders": self.remainders}

    def _new_extra(self, name: str, parameter: Tensor) -> Tensor:
        """What one of the `_extras` is before the parameter's first step."""
        return self._zeros(parameter)

    def _adopt_unfrozen(self) -> None:
        for tensor in (*self.params, *self.buffers):
            if tensor.requires_grad is None:
                _make_trainable(tensor)
        for tensor in [each for each in self.buffers if each.requires_grad]:
            self._adopt(tensor)

    def _adopt(self, tensor: Tensor) -> None:
        """Moves one of the `buffers` to the end of `params`, with new state."""
        at = list(map(id, self.buffers)).index(id(tensor))
        self._order.insert(len(self.params), self._order.pop(len(self.params) + at))
        self.params.append(self.buffers.pop(at))
        for state in self._lists().values():
            state.append(self._zeros(tensor))
        self.slots = Tensor([len(self.params), *self._order], self.device, "int32", False)

    def _note_format(self) -> None:
        """A state dict that needs no more than format 1 stays in it."""
        if self.version is None and (self.slots is not None or any(self._extras().values())):
            self.version = Tensor([resuming.FORMAT_VERSION], self.device, "int32", False)

    def _adapt_state(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return resuming.adapt(self, stored)

    def _first_state(self, position: int) -> dict[str, Tensor]:
        """The entries of a parameter that has never been stepped."""
        return {f"{name}.{position}": self._zeros(self.params[position]) for name in self._lists()}


class OptimizerGroup(Optimizer):
    """Several optimizers that step as one. Index it to reach one of them."""

    def __init__(self, *optimizers: Optimizer) -> None:
        self.optimizers = optimizers

    @property
    def params(self) -> list[Tensor]:  # type: ignore[override]
        return [tensor for each in self.optimizers for tensor in each.params]

    @property
    def buffers(self) -> list[Tensor]:  # type: ignore[override]
        return [tensor for each in self.optimizers for tensor in each.buffers]

    def __getitem__(self, position: int) -> Optimizer:
        return self.optimizers[position]

    def zero_grad(self) -> None:
        for each in self.optimizers:
            each.zero_grad()

    def schedule_step(self) -> list[Tensor]:
        due = [each for each in self.optimizers if each._has_gradients()] or self.optimizers
        idle = [tensor for each in self.optimizers if each not in due for tensor in each.buffers]
        with Uninterrupted():
            return [tensor for each in due for tensor in each.schedule_step()] + idle

    def _members(self) -> list[Optimizer]:
        return [member for each in self.optimizers for member in each._members()]

    def _adapt_state(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        return stored


def _make_trainable(tensor: Tensor) -> None:
    if tensor.dtype.is_complex:
        raise TypeError("an optimizer takes real tensors: train pairs, and use view_as_complex()")
    if tensor.requires_grad or tensor.dtype.is_float:
        tensor._make_leaf()
    else:
        tensor.requires_grad = False


def moved(tensor: Tensor, device: str, dtype: DType) -> Tensor:
    tensor = tensor.detach()
    tensor = tensor if tensor.device == device else tensor.to(device)
    return tensor if tensor.dtype is dtype else tensor.cast(dtype)


def check_not_negative(**options: float) -> None:
    for name, value in options.items():
        if not value >= 0:
            raise ValueError(f"{name} must be 0 or more, not {value}")

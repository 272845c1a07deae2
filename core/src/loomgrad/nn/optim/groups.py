"""Parameter groups, as PyTorch has them. Each is trained by an optimizer of its own."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from loomgrad.tensor import Tensor
from loomgrad.tensor.ties import without_ties

if TYPE_CHECKING:
    from loomgrad.nn.optim.optimizer import Optimizer

_ATTRIBUTES = {
    "weight_decay": "wd",
    **{name: name for name in "params lr initial_lr momentum nesterov b1 b2 eps".split()},
}


class GroupParams(list[Tensor]):
    """The tensors of one group, which unlike a whole optimizer's may all be frozen."""


def are_groups(params: object) -> bool:
    return isinstance(params, list | tuple) and any(isinstance(each, Mapping) for each in params)


def optimizers_for(
    kind: type[Optimizer], groups: Sequence[Any], *args: Any, **options: Any
) -> list[Optimizer]:
    """The arguments are the defaults, which each group's other keys overrule."""
    signature = inspect.signature(kind.__init__)
    defaults = dict([*signature.bind(None, (), *args, **options).arguments.items()][2:])
    made, seen = [], list[Tensor]()
    for number, group in enumerate(groups):
        if not isinstance(group, Mapping) or "params" not in group:
            raise ValueError(f"parameter group {number} must be a dict with the key 'params'")
        own = dict(group)
        given = own.pop("params")
        params = GroupParams([given] if isinstance(given, Tensor) else given)
        made.append(kind(params, **defaults | own))
        seen += made[-1].params
        if len(without_ties(seen)) < len(seen):
            raise ValueError(f"parameter group {number} has a tensor of an earlier group")
    if not seen:
        raise ValueError("an optimizer needs at least one float tensor that is not frozen")
    return made


class ParameterGroup(Mapping[str, Any]):
    """An optimizer's options by name. Setting one changes the optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer

    def __iter__(self) -> Iterator[str]:
        return (key for key, name in _ATTRIBUTES.items() if hasattr(self._optimizer, name))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def _attribute(self, key: str) -> str:
        if not hasattr(self._optimizer, name := _ATTRIBUTES.get(key, "")):
            raise KeyError(f"this parameter group has no {key!r}, only {', '.join(self)}")
        return name

    def __getitem__(self, key: str) -> Any:
        value = getattr(self._optimizer, self._attribute(key))
        # The shortest number that rounds to the element is the one that was put there.
        return float(str(np.ravel(value.numpy())[0])) if isinstance(value, Tensor) else value

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise KeyError("a group's params cannot be changed: freeze or unfreeze them instead")
        if isinstance(old := getattr(self._optimizer, name := self._attribute(key)), Tensor):
            old.assign(value)
        else:
            setattr(self._optimizer, name, value)

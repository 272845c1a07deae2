"""Finds the tensors of a model, and gives them new values."""

from __future__ import annotations

import types
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from loomgrad.helpers import tqdm
from loomgrad.jit import TinyJit
from loomgrad.tensor import Tensor

_OPAQUE = (types.ModuleType, TinyJit)  # what these hold is not part of a model


def _children(obj: object) -> Iterable[tuple[object, object]]:
    if isinstance(obj, _OPAQUE):
        return ()
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return zip(obj._fields, obj, strict=True)
    if isinstance(obj, list | tuple):
        return enumerate(obj)
    if isinstance(obj, Mapping):
        return obj.items()
    slots = [
        (name, getattr(obj, name, None))
        for kind in type(obj).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)
    ]
    return [*getattr(obj, "__dict__", {}).items(), *slots]


def _walk(obj: object, prefix: str, kind: type, above: set[int]) -> Iterator[tuple[str, Any]]:
    if isinstance(obj, kind):
        yield prefix.strip("."), obj
    elif id(obj) not in above:  # a layer may point back to its model
        above.add(id(obj))
        for name, child in _children(obj):
            yield from _walk(child, f"{prefix}{name}.", kind, above)
        above.remove(id(obj))


def get_state_dict(obj: object, prefix: str = "", tensor_type: type = Tensor) -> dict[str, Tensor]:
    """Every tensor that `obj` holds, by its dotted path through attributes, sequences and dicts.

    >>> from loomgrad import nn
    >>> list(get_state_dict({"layers": [nn.Linear(2, 3)]}))
    ['layers.0.weight', 'layers.0.bias']
    """
    return dict(_walk(obj, prefix, tensor_type, set()))


def get_parameters(obj: object) -> list[Tensor]:
    """Every tensor that `obj` holds, frozen or not.

    >>> from loomgrad import nn
    >>> [tensor.shape for tensor in get_parameters(nn.Linear(2, 3))]
    [(3, 2), (3,)]
    """
    return list(get_state_dict(obj).values())


def load_state_dict(
    model: object,
    state_dict: MutableMapping[str, Tensor],
    strict: bool = True,
    verbose: bool = True,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Gives each tensor of `model` a copy of the value of its name, and returns those tensors.

    A tensor keeps its device or sharding, and takes the value's dtype. Extra keys are ignored, and
    so are missing ones unless `strict`. After an error in the keys or shapes, the model is
    unchanged. `consume` removes each value from `state_dict` once it is used.

    >>> model = {"w": Tensor.zeros(2)}
    >>> _ = load_state_dict(model, {"w": Tensor([1.0, 2.0])})
    >>> model["w"].tolist()
    [1.0, 2.0]
    """
    targets = get_state_dict(model)
    found = {name: target for name, target in targets.items() if name in state_dict}
    given = set(found.values())  # a tensor with two names needs a value for only one
    if strict and (missing := [name for name, target in targets.items() if target not in given]):
        raise KeyError(f"the state dict lacks {len(missing)} keys: {', '.join(missing[:8])}")
    for name, target in found.items():
        shape = state_dict[name].shape
        if shape != target.shape and {shape, target.shape} != {(), (1,)}:
            raise ValueError(
                f"{name} has shape {target.shape} in the model, but {shape} in the state dict"
            )
    # A bar is shown only on a terminal, and only if loading takes a while.
    for name in tqdm(list(found), "loading", disable=None if verbose else True, delay=1):
        target, value = found[name], state_dict.pop(name) if consume else state_dict[name]
        target.replace(value.detach().reshape(target.shape).shard_like(target).requires_grad_(None))
        if realize:
            target.realize()
    return list(found.values())

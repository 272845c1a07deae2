"""Finds the tensors of a model, and gives them new values."""

from __future__ import annotations

import contextlib
import copy
import types
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from loomgrad.dtype import DType
from loomgrad.helpers import tqdm
from loomgrad.nn.modes import Eval
from loomgrad.nn.optim.optimizer import held_tensors
from loomgrad.tensor import Tensor
from loomgrad.tensor.jit import TinyJit
from loomgrad.tensor.partitions import Partitioned
from loomgrad.tensor.storage.strides import overlaps
from loomgrad.tensor.storage.versions import Storage, retype
from loomgrad.tensor.ties import without_ties
from loomgrad.tensor.tracing import active_trace
from loomgrad.uop.shapes import capacity

_ATOMS = frozenset({type(None), bool, int, float, str})


def _children(obj: object) -> Iterable[tuple[object, object]]:
    if isinstance(obj, types.ModuleType | Tensor):
        return ()
    if isinstance(obj, tuple) and hasattr(obj, "_fields"):
        return zip(obj._fields, obj, strict=True)
    if isinstance(obj, list | tuple | deque):
        return enumerate(obj)
    if isinstance(obj, Mapping):
        return obj.items()
    own = type(obj)  # `getattr` of an expression would have `TinyJit` guard all attributes
    if (names := getattr(own, "_state_names", None)) is not None:
        return [(name, getattr(obj, name)) for name in names]
    slots = [
        (name, getattr(obj, name, None))
        for kind in own.__mro__
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType)
    ]
    return [*getattr(obj, "__dict__", {}).items(), *slots]


def _holds(obj: object, part: object, seen: set[int]) -> bool:
    seen.add(id(obj))
    children = () if isinstance(obj, TinyJit) else (child for _, child in _children(obj))
    return obj is part or any(
        id(each) not in seen and _holds(each, part, seen) for each in children
    )


def _walk(obj: object, prefix: str, kind: Any, above: set[int]) -> Iterator[tuple[str, Any]]:
    """All but plain values on the way, with paths. It does not enter those of `kind`."""
    while isinstance(obj, TinyJit | Eval):  # it stands for the layer that it wraps
        if isinstance(obj, Eval):
            obj = obj.layer
        elif (owner := getattr(obj.fxn, "__self__", None)) is None:
            obj = obj.fxn
        elif id(owner) in above or _holds(owner, obj, set()):
            return  # a method of the model itself, or of something that has the model
        else:
            obj = owner
    if id(obj) in above:  # a layer may point back to its model
        return
    yield prefix, obj
    if not isinstance(obj, kind):
        above.add(id(obj))
        for name, child in _children(obj):
            if type(child) not in _ATOMS or isinstance(child, kind):
                yield from _walk(child, f"{prefix}{name}.", kind, above)
        above.remove(id(obj))


def get_state_dict(obj: object, prefix: str = "", tensor_type: type = Tensor) -> dict[str, Tensor]:
    """Every tensor that `obj` holds, by its dotted path through attributes, sequences and dicts.

    >>> from loomgrad import nn
    >>> list(get_state_dict({"layers": [nn.Linear(2, 3)]}))
    ['layers.0.weight', 'layers.0.bias']
    """
    found: dict[str, Any] = {}
    for path, each in _walk(obj, prefix, tensor_type, set()):
        if isinstance(each, tensor_type) and found.setdefault(path.strip("."), each) is not each:
            raise ValueError(f"two tensors have the name {path.strip('.')!r}: rename one")
    return found


def get_parameters(obj: object) -> list[Tensor]:
    """Every tensor that `obj` holds, frozen or not. Tied weights are listed once.

    >>> from loomgrad import nn
    >>> layer = nn.Linear(2, 3)
    >>> [tensor.shape for tensor in get_parameters([layer, layer.weight.T])]
    [(3, 2), (3,)]
    """
    return without_ties(
        each for _, each in _walk(obj, "", Tensor, set()) if isinstance(each, Tensor)
    )


@contextlib.contextmanager
def adapt_state_dict(
    model: object, state_dict: Mapping[str, Tensor]
) -> Iterator[dict[str, Tensor]]:
    """Gives the entries as `load_state_dict` would use them, so that their keys can be checked.

    Each optimizer of `model` first makes room for its own. An error in the block undoes that.
    """
    entries = dict(state_dict)
    found = [
        each for each in _walk(model, "", Tensor, set()) if hasattr(type(each[1]), "_adapt_state")
    ]
    before = [
        (
            vars(each),
            {k: copy.copy(v) if type(v) in (list, dict) else v for k, v in vars(each).items()},
        )
        for _, each in found
    ]
    try:
        for path, each in found:
            names = [name for name in entries if name.startswith(path)]
            own = each._adapt_state({name[len(path) :]: entries.pop(name) for name in names})
            entries |= {path + name: value for name, value in own.items()}
        yield entries
    except BaseException:
        for attributes, old in before:
            attributes.update(old)
        raise


def load_state_dict(
    model: object,
    state_dict: MutableMapping[str, Tensor],
    strict: bool = True,
    verbose: bool = True,
    consume: bool = False,
    realize: bool = True,
) -> list[Tensor]:
    """Writes to each tensor of `model` the value of its name, and returns those tensors.

    A tensor keeps its views, and its device or sharding. It takes the value's dtype, unless an
    optimizer holds it. Extra keys are ignored, and so are missing ones unless `strict`. After an
    error in the keys or shapes, the model is unchanged. `consume` removes each value from
    `state_dict` once it is used.

    >>> model = {"w": Tensor.zeros(2)}
    >>> _ = load_state_dict(model, {"w": Tensor([1.0, 2.0])})
    >>> model["w"].tolist()
    [1.0, 2.0]
    """
    with adapt_state_dict(model, state_dict) as entries:
        found = _targets(model, entries, strict)
    _cut_to_parts(found, entries)
    storages = {target._impl.storage for target in found.values()}
    # A value may be one of the targets, as when weights are swapped.
    entries |= {k: each.clone() for k, each in entries.items() if each._impl.storage in storages}
    retype(_new_dtypes(_storages_covered(found), entries))
    # A bar is shown only on a terminal, and only if loading takes a while.
    has_bar = verbose and active_trace.get() is None
    for name in tqdm(found, "loading", disable=None, delay=1) if has_bar else found:
        _load(found[name], entries.pop(name), realize)
        if consume:
            state_dict.pop(name, None)
    return list(found.values())


def _targets(model: object, entries: Mapping[str, Tensor], strict: bool) -> dict[str, Tensor]:
    """The tensors that have entries, which must fit them."""
    targets = get_state_dict(model)
    found = {name: target for name, target in targets.items() if name in entries}
    whole = _storages_covered(found)
    given = set(found.values())  # a tied weight needs a value under only one of its names
    missing = [
        k for k, each in targets.items() if each not in given and each._impl.storage not in whole
    ]
    if strict and missing:
        raise KeyError(f"the state dict lacks {len(missing)} keys: {', '.join(missing[:8])}")
    for name, target in found.items():
        shape = entries[name].shape
        if shape != target.shape and {shape, target.shape} != {(), (1,)}:
            raise ValueError(
                f"{name} has shape {target.shape} in the model, but {shape} in the state dict"
            )
    return found


def _cut_to_parts(targets: dict[str, Tensor], entries: dict[str, Tensor]) -> None:
    """Of a sharded weight, only this process's part is read."""
    views = {}
    for name, target in list(targets.items()):
        if isinstance(target, Partitioned) and target._tie is not None:
            views[name] = target._part
        elif isinstance(target, Partitioned):
            entries[name] = target._layout.cut(entries[name].detach(), target.device)
            targets[name] = target._part
    given = set(targets.values())
    for name in [name for name, part in views.items() if part in given]:
        del targets[name]


def _storages_covered(targets: Mapping[str, Tensor]) -> dict[Storage, list[str]]:
    """The storage that these tensors cover whole, with their names."""
    names: dict[Storage, list[str]] = defaultdict(list)
    for name, target in targets.items():
        names[target._impl.storage].append(name)

    def is_covered(storage: Storage) -> bool:
        shapes = {targets[name]._impl.region: targets[name].shape for name in names[storage]}
        return sum(map(capacity, shapes.values())) >= capacity(storage.shape)

    return {storage: each for storage, each in names.items() if is_covered(storage)}


def _new_dtypes(
    storages: dict[Storage, list[str]], entries: Mapping[str, Tensor]
) -> dict[Storage, DType]:
    wanted = {
        storage: max(entries[name].dtype.part for name in names)
        for storage, names in storages.items()
    }
    changed = {storage: dtype for storage, dtype in wanted.items() if dtype is not storage.dtype}
    if not changed or active_trace.get() is not None:
        return {}
    held = {tensor._impl.storage for tensor in held_tensors()}
    return {
        storage: dtype
        for storage, dtype in changed.items()
        if type(storage) is Storage and not storage.exported and storage not in held
    }


def _load(target: Tensor, value: Tensor, realize: bool) -> None:
    value = value.detach().reshape(target.shape).shard_like(target)
    if target._on_disk or overlaps(target._impl.region):  # neither can be written
        target.replace(value.requires_grad_(None))
    elif realize:
        target._move_in(value if value.dtype is target.dtype else value.cast(target.dtype))
    else:
        target.assign(value.cast(target.dtype))

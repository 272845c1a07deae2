"""Fits a saved state dict to the optimizer that is about to load it."""

from __future__ import annotations

from typing import TYPE_CHECKING

from loomgrad.errors import FileFormatError
from loomgrad.tensor import Tensor

if TYPE_CHECKING:
    from loomgrad.nn.optim.optimizer import Optimizer

FORMAT_VERSION = 2  # format 1 has no `version`, `slots`, `remainders` or `powers`


def adapt(optimizer: Optimizer, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Makes room for what is `stored`, and gives that with the optimizer's own numbering."""
    if "lr" not in stored:
        return stored
    if "version" in stored and (version := stored.pop("version").item()) > FORMAT_VERSION:
        raise FileFormatError(
            f"an optimizer's state has format {version}, and this loomgrad reads {FORMAT_VERSION}"
        )
    if "slots" in stored or optimizer.slots is not None:
        stored = _after_unfreezing(optimizer, stored)
    else:
        stored = _without_tied_views(optimizer, stored)
    for name, extras in optimizer._extras().items():
        extras.clear()
        for position, tensor in enumerate(optimizer.params):
            if f"{name}.{position}" in stored:
                extras[position] = optimizer._new_extra(name, tensor)
    optimizer._note_format()
    own = {"version": optimizer.version, "slots": optimizer.slots}
    return stored | {name: value for name, value in own.items() if value is not None}


def _after_unfreezing(optimizer: Optimizer, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors may have been unfrozen in the run that was saved, or in this one."""
    given = dict(zip(optimizer._order, [*optimizer.params, *optimizer.buffers], strict=True))
    trained, *order = stored.pop("slots").tolist() if "slots" in stored else optimizer._first_slots
    if sorted(order) != sorted(given):
        raise ValueError(f"the saved optimizer had {len(order)} tensors, and this has {len(given)}")
    for at in order[:trained]:
        if optimizer._order.index(at) >= len(optimizer.params):
            optimizer._adopt(given[at])
    names, count = {}, len(optimizer.params)
    found: dict[str, Tensor] = {}
    for old, new in enumerate(map(optimizer._order.index, order)):
        names[_name_of(old, trained)] = _name_of(new, count)
        if old < trained:
            for group in optimizer._lists() | optimizer._extras():
                names[f"{group}.{old}"] = f"{group}.{new}"
        elif new < count:  # it was frozen then, and so has no state yet
            found |= optimizer._first_state(new)
    return found | {names.get(name, name): value for name, value in stored.items()}


def _name_of(slot: int, trained: int) -> str:
    return f"params.{slot}" if slot < trained else f"buffers.{slot - trained}"


def _without_tied_views(optimizer: Optimizer, stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Format 1 has entries for a view of a weight, after those of the weight itself."""
    groups = [*optimizer._lists(), "params"]
    if f"{groups[0]}.{len(optimizer.params)}" not in stored:
        return stored
    found = {name: each for name, each in stored.items() if name.partition(".")[0] not in groups}
    old = new = 0
    while new < len(optimizer.params) and (value := stored.get(f"{groups[0]}.{old}")) is not None:
        if value.shape == optimizer.params[new].shape:
            present = [group for group in groups if f"{group}.{old}" in stored]
            found |= {f"{group}.{new}": stored[f"{group}.{old}"] for group in present}
            new += 1
        old += 1
    return found

"""Says, for tools, how a call differs from the one that was recorded before it."""

from __future__ import annotations

import reprlib
from typing import Any, TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.runtime.device import Device
from loomgrad.settings import AUTOCAST
from loomgrad.tensor.base import TensorBase
from loomgrad.tensor.jit.arguments import KEYED_SETTINGS, Arguments, leaves_of
from loomgrad.uop.graph import UOp

Description: TypeAlias = dict[str, str]
"""A call's arguments and settings as text, which keeps none of them alive."""

_MOST_SHOWN = 4


def describe(arguments: Arguments) -> Description:
    given: dict[Any, Any] = {**dict(enumerate(arguments.args, 1)), **arguments.kwargs}
    found = {"the default device": Device.DEFAULT, "the default int": dtypes.default_int.name}
    found |= {each.name: repr(each.value) for each in (*KEYED_SETTINGS, AUTOCAST)}
    for name, value in given.items():
        leaves = leaves_of(value)
        for number, leaf in enumerate(leaves, 1):
            part = "" if leaf is value else f"item {number} of "
            found[f"{part}argument {name}"] = _text_of(leaf)
    return found


def _text_of(value: object) -> str:
    if isinstance(value, TensorBase):
        sizes = ", ".join(map(_text_of, value.shape))
        text = f"{value.dtype.name}[{sizes}] on {value.device}"
        return text + " with requires_grad" * bool(value.requires_grad)
    if isinstance(value, UOp):
        return " + ".join(x.arg.name for x in value.toposort() if hasattr(x.arg, "hint"))
    if value is None or isinstance(value, int | float | str | bytes | DType):
        return reprlib.repr(value)
    return f"a {type(value).__name__}"  # its own `repr` might do anything


def difference(before: Description, now: Description) -> str:
    pairs = {name: (now.get(name, "absent"), before.get(name, "absent")) for name in now | before}
    changes = [
        f"{name} is {new}, and was {old}" for name, (new, old) in pairs.items() if new != old
    ]
    if len(changes) > _MOST_SHOWN:
        changes[_MOST_SHOWN:] = [f"and {len(changes) - _MOST_SHOWN} more"]
    return "; ".join(changes) or "an argument is another object or view, or has other contents"

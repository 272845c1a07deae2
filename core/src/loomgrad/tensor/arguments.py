"""Puts the devices, sizes and sequences that users pass into one form."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.errors import DeviceError
from loomgrad.runtime.device import Device
from loomgrad.tensor.symbolic import SymInt
from loomgrad.uop.args import Devices, Size
from loomgrad.uop.graph import UOp
from loomgrad.uop.shapes import open_envs, tidy

DeviceLike: TypeAlias = str | Sequence[str] | None


def checked_device(device: DeviceLike, dtype: DType) -> Devices:
    """The canonical name of each device, once it is known to exist and to hold `dtype`."""
    if device is not None and not isinstance(device, str):
        names = tuple(str(checked_device(str(each), dtype)) for each in device)
        if not names or len(set(names)) < len(names):
            raise ValueError(f"a tensor is sharded over distinct devices, not {tuple(device)}")
        return names if len(names) > 1 else names[0]
    opened = Device[device]
    if not opened.target.supports(dtype):
        if dtype.is_complex:
            raise TypeError(f"this operation gives real tensors, not {dtype.name}")
        raise DeviceError(f"device {opened.name} does not support dtype {dtype.name}")
    return opened.name


def as_tuple(first: Any, rest: tuple[Any, ...] = ()) -> tuple[Any, ...]:
    """Arguments that may be given either as one sequence or one by one."""
    if not isinstance(first, tuple | list):
        return first, *rest
    if rest:
        raise ValueError(f"give either one sequence or separate values, not {first} and {rest}")
    return tuple(first)


def as_size(size: Any) -> Size:
    if type(size) is int or (type(size) is SymInt and size.env in open_envs):
        return size  # type: ignore[return-value]
    if isinstance(size, UOp):
        return tidy(size.cast(dtypes.index))
    if not hasattr(size, "__index__"):
        raise TypeError(f"a size must be an integer, not {size!r}")
    return int(size)

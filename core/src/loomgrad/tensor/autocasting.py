"""Mixed precision: products in 16 bits, over weights that stay in float32."""

from __future__ import annotations

from typing import Any, TypeVarTuple

from loomgrad import settings
from loomgrad.dtype import DType, DTypeLike, dtypes, to_dtype

Ts = TypeVarTuple("Ts")

_NAMES = {dtypes.float16: "float16", dtypes.bfloat16: "bfloat16"}


def autocast(dtype: DTypeLike = "bfloat16", enabled: bool = True) -> settings.Context:
    """Has the products of a block, or of a decorated function, take and give `dtype`.

    Those are `dot`, `linear`, `einsum`, convolutions and attention, unless an operand is float64
    or no float. Losses are then float32. Gradients have the dtypes of their tensors.

    >>> from loomgrad import Tensor
    >>> with autocast("bfloat16"):
    ...     (Tensor.ones(2, 3) @ Tensor.ones(3, 2)).dtype
    dtypes.bfloat16
    """
    if not enabled:
        return settings.Context(AUTOCAST="")
    if (kind := to_dtype(dtype)) not in _NAMES:
        raise ValueError(f"autocast takes float16 or bfloat16, not {kind.name}")
    return settings.Context(AUTOCAST=_NAMES[kind])


@settings.cached
def autocast_dtype() -> DType | None:
    return to_dtype(name) if (name := settings.AUTOCAST.value) else None


def narrowed(*operands: *Ts) -> tuple[*Ts]:
    """A product's tensors as autocast has them. None stands for one that is absent."""
    if (dtype := autocast_dtype()) is None:
        return operands
    given: tuple[Any, ...] = operands
    kinds = [each.dtype for each in given if each is not None]
    if dtypes.float64 in kinds or not all(each.is_float for each in kinds):
        return operands
    return tuple(x if x is None or x.dtype is dtype else x.cast(dtype) for x in given)


def loss_dtype(dtype: DType) -> DType:
    """That of a loss whose inputs have this float `dtype`."""
    return dtype if autocast_dtype() is None else max(dtype, dtypes.float32)

"""Resampling along an axis. Its gradient gathers from a window, and so needs no scatter."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from loomgrad.dtype import accumulator_of
from loomgrad.ops.autodiff import vjp
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import tidy, with_size

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "corners"]


def _line(old: Size, new: Size, mode: Mode) -> tuple[Any, Any, Any]:
    """Position i reads at (slope * i + offset) / divisor: exactly, even on a long axis."""
    if mode == "corners":
        return old - 1, 0, tidy(as_index(new - 1).maximum(1))
    return 2 * old, {"nearest": 0, "nearest-exact": old, "linear": old - new}[mode], 2 * new


def _taps(at: UOp, x: UOp, new: Size, axis: int, mode: Mode) -> tuple[UOp, UOp, UOp]:
    """The two sources of each of the positions `at`, and the weight of the second."""
    slope, offset, divisor = _line(old := x.shape[axis], new, mode)
    source = (at * slope + offset).maximum(0)
    weight = source.floormod(divisor).cast(x.dtype) / as_index(divisor).cast(x.dtype)
    return source.floordiv(divisor), (source.floordiv(divisor) + 1).minimum(old - 1), weight


def _placed(values: UOp, x: UOp, axis: int) -> UOp:
    return tensors.reshape(values, (*values.shape, *[1] * (len(x.shape) - 1 - axis)))


@operation("resample", symbolic=True)
def resample(x: UOp, at: UOp, *, axis: int, mode: Mode) -> UOp:
    """`x` with as many positions on `axis` as `at` has. "corners" is linear, from end to end."""
    at = tensors.iota(new := at.shape[0])
    if mode.startswith("nearest"):
        slope, offset, divisor = _line(x.shape[axis], new, mode)
        return tensors.take(x, axis, (at * slope + offset).floordiv(divisor))
    *sources, weight = _taps(at, x, new, axis, mode)
    (low, high), weight = (
        (tensors.take(x, axis, each) for each in sources),
        _placed(weight, x, axis),
    )
    return weight.eq(0).where(low, low * (1 - weight) + high * weight)


@resample.register_types
def _types(x: UOp, at: UOp, *, axis: int, mode: Mode) -> list[ValueType]:
    return [(with_size(x.shape, axis, at.shape[0]), x.dtype)]


@resample.register_vjp
def _vjp(g: UOp, y: UOp, x: UOp, at: UOp, *, axis: int, mode: Mode) -> list[UOp | None]:
    """A window has every position that reads a source. Its size must be known."""
    slope, offset, divisor = _line(old := x.shape[axis], new := at.shape[0], mode)
    if not (isinstance(old, int) and isinstance(new, int) and slope):
        return [vjp({resample.decomposed(y)[0]: g}, [x])[x], None]
    is_linear = not mode.startswith("nearest")
    own = tensors.unsqueeze(tensors.iota(old), 1)
    first = ((own - int(is_linear)) * divisor - offset + slope - 1).floordiv(slope)
    window = first + tensors.iota(-(-(1 + is_linear) * divisor // slope))
    wide = g.cast(accumulator_of(g.dtype))
    if is_linear:
        low, high, weight = _taps(window, x, new, axis, mode)
        share = low.eq(own).where(1 - weight, 0) + high.eq(own).where(weight, 0)
    else:
        share = (window * slope + offset).floordiv(divisor).eq(own).cast(wide.dtype)
    share = _placed(share, x, axis)
    terms = share.ne(0).where(tensors.take(wide, axis, window) * share, 0)
    total = tensors.reshape(tensors.reduce(terms, Ops.ADD, [axis + 1]), x.shape)
    # Stored between two axes, since their windows would otherwise multiply.
    return [total if axis == len(x.shape) - 1 else tensors.contiguous(total), None]

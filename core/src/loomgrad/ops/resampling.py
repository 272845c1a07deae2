"""Resampling along an axis. Its gradient gathers from a window, and so needs no scatter."""

from __future__ import annotations

from typing import Any, Literal, TypeAlias

from loomgrad.dtype import accumulator_of
from loomgrad.ops.autodiff import vjp
from loomgrad.ops.batching import by_decomposition
from loomgrad.ops.registry import ValueType, operation
from loomgrad.uop import tensors
from loomgrad.uop.args import Size
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import tidy, with_size

Mode: TypeAlias = Literal["nearest", "nearest-exact", "linear", "corners", "cubic", "cubic corners"]


def _line(old: Size, new: Size, mode: Mode) -> tuple[Any, Any, Any]:
    """Position i reads at (slope * i + offset) / divisor: exactly, even on a long axis."""
    if mode.endswith("corners"):
        return old - 1, 0, tidy(as_index(new - 1).maximum(1))
    return 2 * old, {"nearest": 0, "nearest-exact": old}.get(mode, old - new), 2 * new


def cubic(distance: Any, a: float = -0.75) -> tuple[Any, Any]:
    """Keys's kernel, for distances up to 1 and from 1 to 2: of nodes, tensors or arrays."""
    near = (distance * (a + 2) - (a + 3)) * distance * distance + 1
    return near, (((distance - 5) * distance + 8) * distance - 4) * a


def cubic_weights(fraction: Any) -> list[Any]:
    """Those of the four neighbours of a point that is `fraction` past the second."""
    return [
        cubic(fraction + 1)[1],
        cubic(fraction)[0],
        cubic(1 - fraction)[0],
        cubic(2 - fraction)[1],
    ]


def _taps(at: UOp, x: UOp, new: Size, axis: int, mode: Mode) -> tuple[list[tuple[UOp, UOp]], UOp]:
    """The sources of each of the positions `at` with their weights, and its fraction of a step."""
    slope, offset, divisor = _line(old := x.shape[axis], new, mode)
    source = at * slope + offset if "cubic" in mode else (at * slope + offset).maximum(0)
    fraction = source.floormod(divisor).cast(x.dtype) / as_index(divisor).cast(x.dtype)
    low = source.floordiv(divisor)
    if "cubic" not in mode:
        return [(low, 1 - fraction), ((low + 1).minimum(old - 1), fraction)], fraction
    weights = enumerate(cubic_weights(fraction), -1)
    return [((low + n).maximum(0).minimum(old - 1), weight) for n, weight in weights], fraction


def _placed(values: UOp, x: UOp, axis: int) -> UOp:
    return tensors.reshape(values, (*values.shape, *[1] * (len(x.shape) - 1 - axis)))


@operation("resample", symbolic=True)
def resample(x: UOp, at: UOp, *, axis: int, mode: Mode) -> UOp:
    """`x` with as many positions on `axis` as `at` has. "corners" go from end to end."""
    at = tensors.iota(new := at.shape[0])
    if mode.startswith("nearest"):
        slope, offset, divisor = _line(x.shape[axis], new, mode)
        return tensors.take(x, axis, (at * slope + offset).floordiv(divisor))
    taps, fraction = _taps(at, x, new, axis, mode)
    values = [tensors.take(x, axis, place) for place, _ in taps]
    first, *others = (y * _placed(w, x, axis) for y, (_, w) in zip(values, taps, strict=True))
    return _placed(fraction, x, axis).eq(0).where(values[len(taps) // 2 - 1], sum(others, first))


@resample.register_types
def _types(x: UOp, at: UOp, *, axis: int, mode: Mode) -> list[ValueType]:
    return [(with_size(x.shape, axis, at.shape[0]), x.dtype)]


@resample.register_vjp
def _vjp(g: UOp, y: UOp, x: UOp, at: UOp, *, axis: int, mode: Mode) -> list[UOp | None]:
    """A window has every position that reads a source. Its size must be known."""
    slope, offset, divisor = _line(old := x.shape[axis], new := at.shape[0], mode)
    if not (isinstance(old, int) and isinstance(new, int) and slope):
        return [vjp({resample.decomposed(y)[0]: g}, [x])[x], None]
    reach = 0 if mode.startswith("nearest") else 2 if "cubic" in mode else 1
    own = tensors.unsqueeze(tensors.iota(old), 1)
    first = ((own - reach) * divisor - offset + slope - 1).floordiv(slope)
    window = first + tensors.iota(-(-max(2 * reach, 1) * divisor // slope))
    wide = g.cast(accumulator_of(g.dtype))
    if reach:
        share, *others = (p.eq(own).where(w, 0) for p, w in _taps(window, x, new, axis, mode)[0])
        share = sum(others, share)
    else:
        share = (window * slope + offset).floordiv(divisor).eq(own).cast(wide.dtype)
    share = _placed(share, x, axis)
    terms = share.ne(0).where(tensors.take(wide, axis, window) * share, 0)
    total = tensors.reshape(tensors.reduce(terms, Ops.ADD, [axis + 1]), x.shape)
    # Stored between two axes, since their windows would otherwise multiply.
    return [total if axis == len(x.shape) - 1 else tensors.contiguous(total), None]


resample.register_batching(by_decomposition)

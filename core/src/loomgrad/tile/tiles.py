"""`Tile`: a value of up to two axes that one program of a kernel holds."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, TypeAlias

import numpy as np

from loomgrad.dtype import (
    DType,
    DTypeLike,
    Scalar,
    accumulator_of,
    check_fits,
    dtypes,
    least_upper_dtype,
    least_upper_float,
    to_dtype,
)
from loomgrad.ops.flash import argument
from loomgrad.tile.ir import Axis, Kind, Node
from loomgrad.tile.tracing import active_trace
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import COMPARISON, Ops
from loomgrad.uop.shapes import with_values

Operand: TypeAlias = "Tile | Scalar"

_ON_POSITIONS = COMPARISON | {Ops.ADD, Ops.SUB, Ops.MUL, Ops.NEG, Ops.MAX, Ops.MIN}
_MOST_FACTORS = 8
_BITWISE = (Ops.AND, Ops.OR, Ops.XOR)


def make(
    kind: Kind, dtype: DType, shape: Sequence[Axis], inputs: Iterable[Tile] = (), arg: Any = None
) -> Tile:
    trace, inputs = active_trace(), list(inputs)
    if any(each.trace is not trace for each in inputs):
        raise ValueError("a tile cannot be kept from one call of a kernel for another")
    return Tile(trace.add(kind, dtype, shape, [each.node for each in inputs], arg))


def broadcast(*shapes: Sequence[Axis]) -> tuple[Axis, ...]:
    result: list[Axis] = [1] * max(map(len, shapes), default=0)
    for shape in shapes:
        for at, axis in enumerate(shape, len(result) - len(shape)):
            if 1 not in (axis, result[at]) and axis != result[at]:
                raise ValueError(f"tiles of shapes {' and '.join(map(str, shapes))} do not match")
            result[at] = result[at] if axis == 1 else axis
    return tuple(result)


def as_operand(x: Any) -> Operand:
    x = x.item() if isinstance(x, np.generic) else with_values(x)
    if not isinstance(x, Tile | int | float):
        raise TypeError(
            f"a kernel computes on tiles and numbers, not on {type(x).__name__}: pass each tensor"
            " as an argument, and index it"
        )
    return x


def _common_dtype(operands: Sequence[Operand]) -> DType:
    """As for tensors. Positions stay exact among themselves, and are int32 beside others."""
    kinds = {each.node.dtype for each in operands if isinstance(each, Tile)}
    numbers = [dtypes.from_py(each) for each in operands if not isinstance(each, Tile)]
    if kinds == {dtypes.index} and not any(each.is_float for each in numbers):
        return dtypes.index
    dtype = least_upper_dtype(dtypes.bool, *map(stored_dtype, kinds))
    for each in numbers:
        if not dtype.is_float and (each.is_float or (each.is_int and not dtype.is_int)):
            dtype = least_upper_dtype(dtype, each)
    return dtype


def stored_dtype(dtype: DType) -> DType:
    return dtypes.int32 if dtype is dtypes.index else dtype


def elementwise(function: Callable[..., UOp], *operands: Operand) -> Tile:
    """`function` gets a node for each tile, and the numbers as they are."""
    tiles = [each for each in operands if isinstance(each, Tile)]
    nodes = iter(argument(number, each.node.dtype) for number, each in enumerate(tiles))
    result = function(*[next(nodes) if isinstance(each, Tile) else each for each in operands])
    return make("apply", result.dtype, broadcast(*[each.shape for each in tiles]), tiles, result)


def _as_node(x: UOp | Scalar, dtype: DType) -> UOp:
    if isinstance(x, UOp):
        return x.cast(dtype)
    check_fits(x, dtype)
    return UOp.const(dtype, x)


def _promoted(function: Callable[..., UOp], operands: Sequence[Operand], dtype: DType) -> Tile:
    """A narrow float is rounded once, so a number beside it keeps float32's precision."""
    working = dtypes.float32 if dtype.is_narrow_float else dtype

    def compute(*values: UOp | Scalar) -> UOp:
        result = function(*[_as_node(each, working) for each in values])
        return result.cast(dtype) if result.dtype is working else result

    return elementwise(compute, *operands)


def _operator(op: Ops, swapped: bool = False, is_float: bool = False) -> Callable[..., Tile]:
    def method(*given: Any) -> Tile:
        operands = [*map(as_operand, given[::-1] if swapped else given)]
        dtype = _common_dtype(operands)
        dtype = dtype if op in _ON_POSITIONS else stored_dtype(dtype)
        if op in _BITWISE and dtype.is_float:
            raise TypeError(f"bitwise operations need integers or bools, not {dtype.name}")
        if (
            op in COMPARISON and dtype.is_narrow_float
        ):  # so that an element equals what it was set to
            operands = [x if isinstance(x, Tile) else dtype.convert(x) for x in operands]
        dtype = least_upper_float(dtype) if is_float else dtype
        return _promoted(lambda x, *others: x.alu(op, *others), operands, dtype)

    return method


def _floor_division(part: int, swapped: bool = False) -> Callable[..., Tile]:
    def divide(a: UOp, b: UOp) -> UOp:
        if a.dtype is dtypes.index:
            return (a.floordiv(b), a.floormod(b))[part]
        is_below = (a % b).ne(0) & (a % b < 0).ne(b < 0)
        return (a // b - is_below.cast(a.dtype), a % b + is_below.where(b, 0))[part]

    def method(*given: Any) -> Tile:
        a, b = map(as_operand, given[::-1] if swapped else given)
        if not (dtype := _common_dtype((a, b))).is_int:
            raise TypeError(f"// and % of tiles need integers, not {dtype.name}")
        is_positive = isinstance(b, int) and b > 0
        return _promoted(divide, (a, b), dtype if is_positive else stored_dtype(dtype))

    return method


def _shift(op: Ops) -> Callable[[Tile, int], Tile]:
    def method(x: Tile, count: int) -> Tile:
        if not (x.dtype.is_int and isinstance(count, int) and 0 <= count < 8 * x.dtype.itemsize):
            raise ValueError("a shift takes a tile of integers and an int below their width")
        return _operator(op)(x, count)

    return method


_function = functools.partial(_operator, is_float=True)


class Tile:
    """Tiles broadcast and promote as tensors do. Past the end of a last block they hold nothing."""

    __slots__ = ("__weakref__", "node", "trace")
    __array_ufunc__ = None

    def __init__(self, node: Node) -> None:
        self.node, self.trace = node, active_trace()
        self.trace.handles.append(weakref.ref(self))

    @property
    def shape(self) -> tuple[Axis, ...]:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return stored_dtype(self.node.dtype)

    def __repr__(self) -> str:
        return f"<Tile {self.shape} {self.dtype.name}>"

    def __bool__(self) -> NoReturn:
        raise TypeError("a tile has no value while its kernel is traced: use `where`, or a mask")

    __index__ = __float__ = __iter__ = __bool__
    __add__, __radd__ = _operator(Ops.ADD), _operator(Ops.ADD, True)
    __sub__, __rsub__ = _operator(Ops.SUB), _operator(Ops.SUB, True)
    __mul__, __rmul__ = _operator(Ops.MUL), _operator(Ops.MUL, True)
    __truediv__, __rtruediv__ = _function(Ops.FDIV), _function(Ops.FDIV, True)
    __floordiv__, __rfloordiv__ = _floor_division(0), _floor_division(0, True)
    __mod__, __rmod__ = _floor_division(1), _floor_division(1, True)
    __and__ = __rand__ = _operator(Ops.AND)
    __or__ = __ror__ = _operator(Ops.OR)
    __xor__ = __rxor__ = _operator(Ops.XOR)
    __lshift__, __rshift__, __neg__ = _shift(Ops.SHL), _shift(Ops.SHR), _operator(Ops.NEG)
    __lt__, __gt__ = _operator(Ops.CMPLT), _operator(Ops.CMPLT, True)
    __le__, __ge__ = _operator(Ops.CMPLE), _operator(Ops.CMPLE, True)
    __eq__, __ne__ = _operator(Ops.CMPEQ), _operator(Ops.CMPNE)  # type: ignore[assignment]
    maximum, minimum, abs = map(_operator, (Ops.MAX, Ops.MIN, Ops.ABS))
    exp, exp2, log, log2, sqrt = map(_function, (Ops.EXP, Ops.EXP2, Ops.LOG, Ops.LOG2, Ops.SQRT))
    sin, cos, tanh, sigmoid, erf = map(
        _function, (Ops.SIN, Ops.COS, Ops.TANH, Ops.SIGMOID, Ops.ERF)
    )
    floor, __abs__, __rpow__ = _function(Ops.FLOOR), abs, _function(Ops.POW, True)

    def pow(self, exponent: Operand) -> Tile:
        """Only a small whole exponent leaves integers as they are."""
        if type(exponent) is int and 1 <= exponent <= _MOST_FACTORS:
            return _promoted(
                lambda x: functools.reduce(operator.mul, [x] * exponent), [self], self.dtype
            )
        return _function(Ops.POW)(self, exponent)

    __pow__ = pow

    def __invert__(self) -> Tile:
        return self ^ (-1 if self.dtype.kind == "signed" else self.dtype.max)

    def cast(self, dtype: DTypeLike) -> Tile:
        wanted = to_dtype(dtype)
        return self if wanted is self.node.dtype else elementwise(lambda x: x.cast(wanted), self)

    def bitcast(self, dtype: DTypeLike) -> Tile:
        if (wanted := to_dtype(dtype)).itemsize != self.dtype.itemsize:
            raise TypeError(f"{self.dtype.name} and {wanted.name} differ in width")
        return elementwise(lambda x: x.cast(self.dtype).bitcast(wanted), self)

    def where(self, if_true: Operand, if_false: Operand) -> Tile:
        branches = as_operand(if_true), as_operand(if_false)
        dtype = _common_dtype(branches)
        return elementwise(
            lambda mask, *both: mask.where(*[_as_node(each, dtype) for each in both]),
            self.cast(dtypes.bool),
            *branches,
        )

    def view(self, shape: Sequence[Axis], places: Iterable[int]) -> Tile:
        """With each of its axes at one of the `places` of `shape`, and repeated along the rest."""
        kept = tuple(None if x == 1 else at for x, at in zip(self.shape, places, strict=True))
        return make("view", self.node.dtype, shape, [self], kept)

    def __getitem__(self, index: Any) -> Tile:
        """Only `:` and None, which adds an axis: `x[:, None]`."""
        parts = index if isinstance(index, tuple) else (index,)
        places = [at for at, x in enumerate(parts) if isinstance(x, slice) and x == slice(None)]
        if len(places) != len(self.shape) or len(places) != sum(x is not None for x in parts):
            raise IndexError(f"a tile of shape {self.shape} takes a `:` for each axis, and None")
        axes = iter(self.shape)
        return self.view([1 if each is None else next(axes) for each in parts], places)

    @property
    def T(self) -> Tile:  # noqa: N802
        return self.view(self.shape[::-1], reversed(range(len(self.shape))))

    def _along(self, kind: Kind, op: Ops, axis: int) -> Tile:
        if not -len(self.shape) <= axis < len(self.shape):
            raise IndexError(f"axis {axis} is out of range for a tile of shape {self.shape}")
        axis %= len(self.shape)
        rest = self.shape[:axis] + self.shape[axis + 1 :]
        wide = self.cast(accumulator_of(self.dtype))
        if self.shape[axis] == 1 and kind == "reduce":
            result = wide.view(rest, [0] * len(self.shape))
        elif self.shape[axis] == 1:
            result = wide
        else:
            shape = rest if kind == "reduce" else self.shape
            result = make(kind, wide.dtype, shape, [wide], (op, axis))
        return result if op is Ops.ADD else result.cast(self.dtype)

    def _reduce(self, op: Ops, axis: int | None, keepdim: bool) -> Tile:
        axes = [-1] * len(self.shape) if axis is None else [axis]
        result = functools.reduce(lambda x, each: x._along("reduce", op, each), axes, self)
        kept = [
            at for at in range(len(self.shape)) if axis is not None and at != axis % len(self.shape)
        ]
        shape = [size if at in kept else 1 for at, size in enumerate(self.shape)]
        return result.view(shape, kept) if keepdim else result

    def sum(self, axis: int | None = None, keepdim: bool = False) -> Tile:
        """In at least 32 bits."""
        return self._reduce(Ops.ADD, axis, keepdim)

    def max(self, axis: int | None = None, keepdim: bool = False) -> Tile:
        return self._reduce(Ops.MAX, axis, keepdim)

    def min(self, axis: int | None = None, keepdim: bool = False) -> Tile:
        return self._reduce(Ops.MIN, axis, keepdim)

    def cumsum(self, axis: int = 0) -> Tile:
        """In at least 32 bits."""
        return self._along("scan", Ops.ADD, axis)

    def __matmul__(self, other: Tile) -> Tile:
        """In at least 32 bits."""
        shapes = self.shape, getattr(as_operand(other), "shape", ())
        if [*map(len, shapes)] != [2, 2] or self.shape[1] != other.shape[0]:
            raise ValueError(f"@ takes tiles of shapes (m, k) and (k, n), not {shapes}")
        dtype = least_upper_dtype(self.dtype, other.dtype)
        operands = [each.cast(dtype) for each in (self, other)]
        return make("dot", accumulator_of(dtype), (self.shape[0], other.shape[1]), operands)


def constant(value: Scalar, dtype: DType) -> Tile:
    return elementwise(lambda: _as_node(value, dtype))


def full(shape: Sequence[Any], value: Operand, dtype: DTypeLike | None = None) -> Tile:
    """Each entry of `shape` is an int, a loop's block, or an entry of another tile's shape."""
    axes = tuple(axis for each in shape for axis in _axes_of(each))
    value = as_operand(value)
    kind = _common_dtype([value]) if dtype is None else to_dtype(dtype)
    given = value.cast(kind) if isinstance(value, Tile) else constant(value, kind)
    if broadcast(given.shape, axes) != axes:
        raise ValueError(f"a tile of shape {given.shape} does not broadcast to {axes}")
    return given.view(axes, range(len(axes) - len(given.shape), len(axes)))


def _axes_of(entry: Any) -> tuple[Axis, ...]:
    if isinstance(entry, Tile) and entry.node.kind == "loop":
        return entry.shape
    return (entry if isinstance(entry, Node) else _size(entry),)


def _size(size: int) -> int:
    if (size := operator.index(size)) < 1:
        raise ValueError(f"an axis of a tile needs at least one element, not {size}")
    return size


def zeros(*shape: Any, dtype: DTypeLike = dtypes.float32) -> Tile:
    return full(shape, 0, dtype)


def arange(size: int) -> Tile:
    """The positions from 0 to `size` - 1."""
    return make("arange", dtypes.index, [_size(size)])

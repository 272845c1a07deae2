"""`SymInt` and `SymFloat`: what a function sees of sizes that change, while it is recorded.

They behave as the numbers that they stand for. Arithmetic stays symbolic, a comparison adds a
guard on its outcome, and anything that needs the number itself adds a guard on that.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from loomgrad.dtype import DType, dtypes
from loomgrad.uop.args import Shape, SymbolicNumber
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.shape_env import ShapeEnv, value_of
from loomgrad.uop.shapes import env_of, open_envs

_LARGEST_POWER = 8
_LARGEST_EXACT = 2**53


def as_number(node: UOp) -> Any:
    """A scalar node as Python should see it. One with a user's `Variable` stays a node."""
    if has_variable(node):
        return node
    if (env := env_of(node)) not in open_envs or (node := node.simplify()).op is Ops.CONST:
        return value_of(node)
    return (SymInt if node.dtype is dtypes.index else SymFloat)(node, env)  # type: ignore[arg-type]


def has_variable(node: UOp) -> bool:
    """Whether it has no symbol, or has more than that, such as a `Variable` of the user's."""
    return env_of(node) is None or node.derived(_has_variable)


def _has_variable(node: UOp) -> bool:
    if node.op is Ops.BIND:
        return env_of(node) is None
    is_arithmetic = node.op is Ops.CONST or node.op in ELEMENTWISE
    return not is_arithmetic or any(each.derived(_has_variable) for each in node.src)


def as_numbers(shape: Shape) -> tuple[Any, ...]:
    return tuple(as_number(size) if type(size) is UOp else size for size in shape)


def _binary(name: str, function: Callable[[Any, Any], Any], swapped: bool = False) -> Any:
    """An operator's method. The rule of that `name` gives None where it needs the numbers."""

    def method(self: _Number, other: Any, *modulus: int) -> Any:
        if modulus:
            return pow(*map(_fixed, (self, other, *modulus)))
        other = as_number(other) if type(other) is UOp else other
        if not isinstance(other, int | float | complex | np.generic | np.ndarray):
            return NotImplemented if isinstance(other, _OWN) else _by_value(other, self)
        pair = (other, self) if swapped else (self, other)
        known: list[Any] = [each for each in pair if _is_open(each)]
        kinds = {each.__class__ for each in pair}
        if known and kinds <= {bool, int, float} and all(map(_is_exact, pair)):
            rules = SymFloat if float in kinds or name == "_divide" else SymInt
            if (found := getattr(rules, name)(known[0].env, function, *pair)) is not None:
                return as_number(found) if isinstance(found, UOp) else found
        return function(*map(_fixed, pair))

    def _by_value(other: Any, self: _Number) -> Any:
        is_numeric = hasattr(other, "denominator") or hasattr(other, "as_integer_ratio")
        if not is_numeric:  # such as a tensor, or a list to repeat
            return NotImplemented
        return function(other, self.fixed()) if swapped else function(self.fixed(), other)

    return method


_OWN = (UOp, list, tuple, str)


def _is_open(x: Any) -> bool:
    return isinstance(x, _Number) and x.env in open_envs


def _is_exact(x: Any) -> bool:
    return isinstance(x, _Number | float) or abs(x) <= 2**64


def _fixed(x: Any) -> Any:
    return x.fixed() if isinstance(x, _Number) else x


def with_fixed_numbers(x: Any) -> Any:
    """`x`, with plain numbers in it and in its builtin containers. Others stay the same objects."""
    if type(x) not in (list, tuple, dict):
        return _fixed(x)
    old = [*x.values()] if type(x) is dict else x
    new = [*map(with_fixed_numbers, old)]
    if all(map(operator.is_, old, new)):
        return x
    return dict(zip(x, new, strict=True)) if type(x) is dict else type(x)(new)


def _integer(x: Any) -> UOp:
    return x.node if _is_open(x) else as_index(int(x))


def _float(x: Any) -> UOp:
    return x.node.cast(dtypes.float64) if _is_open(x) else UOp.const(dtypes.float64, float(x))


class _LikeBuiltin(type):
    """So that `type(size) == int`."""

    builtin: type

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is getattr(cls, "builtin", cls)

    def __hash__(cls) -> int:
        return type.__hash__(cls)


class _AsType(type):
    def __call__(cls, *args: Any) -> Any:
        return args[0].builtin if isinstance(args[0], _Number) else type(*args)

    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, type)


class PlainType(metaclass=_AsType):
    """Stands in for `type`, and gives `int` or `float` for a symbolic number."""


class _Number(SymbolicNumber, metaclass=_LikeBuiltin):
    __slots__ = ("env", "node")
    builtin: type

    def __init__(self, node: UOp, env: ShapeEnv) -> None:
        self.node, self.env = node, env

    def fixed(self) -> Any:
        return self.env.fixed(self.node)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # which `isinstance` believes
        return self.builtin

    def __getattr__(self, name: str) -> Any:
        getattr(self.builtin, name)  # an attribute that is missing fixes nothing
        return getattr(self.fixed(), name)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __int__(self) -> int:
        return int(math.trunc(self).__index__())

    def __trunc__(self) -> Any:
        return math.floor(self) if self >= 0 else math.ceil(self)

    def __float__(self) -> float:
        return float(self.fixed())

    def __hash__(self) -> int:
        return hash(self.fixed())

    def __repr__(self) -> str:
        return repr(self.fixed())

    def __format__(self, spec: str) -> str:
        return format(self.fixed(), spec)

    def __reduce_ex__(self, _protocol: object) -> tuple[Any, ...]:
        return self.builtin, (self.fixed(),)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.array(self.fixed(), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **options: Any) -> Any:
        """NumPy must see a Python number, which unlike an array does not widen a dtype."""
        return self.__array_function__(getattr(ufunc, method), (), args, options)

    def __array_function__(self, function: Any, _: object, args: Any, options: Any) -> Any:
        return function(*with_fixed_numbers(args), **with_fixed_numbers(options))

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.fixed(), digits)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    __add__, __radd__ = (_binary("_ring", operator.add, each) for each in (False, True))
    __sub__, __rsub__ = (_binary("_ring", operator.sub, each) for each in (False, True))
    __mul__, __rmul__ = (_binary("_ring", operator.mul, each) for each in (False, True))
    __pow__, __rpow__ = (_binary("_power", operator.pow, each) for each in (False, True))
    __mod__, __rmod__ = (_binary("_floor", operator.mod, each) for each in (False, True))
    __floordiv__ = _binary("_floor", operator.floordiv)
    __rfloordiv__ = _binary("_floor", operator.floordiv, True)
    __truediv__ = _binary("_divide", operator.truediv)
    __rtruediv__ = _binary("_divide", operator.truediv, True)
    __lt__, __gt__ = (_binary("_order", operator.lt, each) for each in (False, True))
    __le__, __ge__ = (_binary("_order", operator.le, each) for each in (False, True))
    __eq__, __ne__ = (_binary("_equal", each) for each in (operator.eq, operator.ne))


class SymInt(_Number):
    __slots__ = ()
    builtin = int

    def as_node(self, dtype: DType) -> UOp:
        return self.node.cast(dtype) if _is_open(self) else UOp.const(dtype, self.fixed())

    def __index__(self) -> int:
        return int(self.fixed())

    def __floor__(self) -> Any:
        return self

    __ceil__ = __trunc__ = __floor__

    def __invert__(self) -> Any:
        return -1 - self

    def bit_length(self) -> int:
        length = int(value_of(self.node)).bit_length()
        return (
            length if length and 1 << length - 1 <= self < 1 << length else int(self).bit_length()
        )

    __lshift__, __rlshift__ = (_binary("_bits", operator.lshift, each) for each in (False, True))
    __rshift__, __rrshift__ = (_binary("_bits", operator.rshift, each) for each in (False, True))
    __and__ = __rand__ = _binary("_bits", operator.and_)
    __or__ = __ror__ = _binary("_bits", operator.or_)
    __xor__ = __rxor__ = _binary("_bits", operator.xor)

    @staticmethod
    def _ring(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        found = function(_integer(a), _integer(b))
        return found if max(-found.vmin, found.vmax) <= dtypes.int64.max else None

    @staticmethod
    def _floor(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        op = Ops.FLOORMOD if function is operator.mod else Ops.FLOORDIV
        if b < 0:
            return function(-a, -b) * (-1 if op is Ops.FLOORMOD else 1)
        return _integer(a).alu(op, _integer(b)) if b > 0 else None

    @staticmethod
    def _power(env: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        if b < 0:
            return SymFloat._power(env, function, a, b)
        return math.prod([a] * b) if b <= _LARGEST_POWER else None

    @staticmethod
    def _bits(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        if type(b) is not int or b < 0:
            return None
        if function is operator.and_:
            return a % (b + 1) if (b + 1).bit_count() == 1 else None
        scale = {operator.lshift: operator.mul, operator.rshift: operator.floordiv}.get(function)
        return scale(a, 1 << b) if scale and b < 64 else None

    @staticmethod
    def _order(env: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        return env.holds(function(_integer(a), _integer(b)))

    @staticmethod
    def _equal(env: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        return env.are_equal(_integer(a), _integer(b)) is (function is operator.eq)


class SymFloat(_Number):
    __slots__ = ()
    builtin = float

    def as_node(self, dtype: DType) -> UOp:
        if _is_open(self) and dtype.is_float:
            return self.env.host_scalar(self.node, dtype)
        return UOp.const(dtype, self.fixed())

    def __floor__(self) -> Any:
        """A symbol of its own would have no bounds, so only a quotient of sizes stays symbolic."""
        if parts := self._quotient():
            return parts[0] // parts[1]
        whole = math.floor(value_of(self.node))
        return whole if whole <= self < whole + 1 else math.floor(self.fixed())

    def __ceil__(self) -> Any:
        return -(-parts[0] // parts[1]) if (parts := self._quotient()) else -math.floor(-self)

    def _quotient(self) -> list[Any]:
        op, (*sides,) = self.node.op, self.node.src
        if op is Ops.MUL and sides[1].op is Ops.CONST and math.frexp(sides[1].arg)[0] == 0.5:
            op, sides[1] = Ops.FDIV, sides[1].const_like(1 / sides[1].arg)
        parts = [
            int(each.arg)
            if each.op is Ops.CONST and each.arg % 1 == 0
            else as_number(each.src[0])
            if each.op is Ops.CAST
            else None
            for each in sides
        ]
        is_whole = op is Ops.FDIV and all(x is not None and 0 < x < 2**26 for x in parts)
        return parts if is_whole else []

    @staticmethod
    def _ring(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        return function(_float(a), _float(b))

    @staticmethod
    def _divide(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        is_exact = all(isinstance(x, float) or abs(x) < _LARGEST_EXACT for x in (a, b))
        return _float(a) / _float(b) if is_exact and b != 0 else None

    @staticmethod
    def _power(_: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        is_tame = 2**-64 < a < 2**64 and abs(b) <= _LARGEST_POWER
        return _float(a).alu(Ops.POW, _float(b)) if is_tame else None

    @staticmethod
    def _floor(*_: Any) -> None:
        return None

    _bits = _floor

    @staticmethod
    def _order(env: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        return env.holds(function(_float(a), _float(b)))

    @staticmethod
    def _equal(env: ShapeEnv, function: Any, a: Any, b: Any) -> Any:
        return env.holds(_float(a).eq(_float(b))) is (function is operator.eq)

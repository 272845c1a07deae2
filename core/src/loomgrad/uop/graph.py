"""The node of every graph in loomgrad."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, TypeVar

from loomgrad.dtype import DType, Scalar, dtypes
from loomgrad.errors import MismatchError
from loomgrad.pickling import loader, reduction
from loomgrad.settings import SPEC, VIZ
from loomgrad.uop.args import APPROXIMATE, Axis, Devices, Shape, Size, SymbolicNumber, Var
from loomgrad.uop.bounds import bounds_of
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.opcodes import COMPARISON, SIZED, Ops
from loomgrad.uop.operators import Operators
from loomgrad.uop.printing import describe, render
from loomgrad.uop.shapes import SHAPE_RULES, as_dimensions, open_envs, with_nodes, with_values

T = TypeVar("T")


class _Entry(weakref.ref["UOp"]):
    """If a dead one is replaced before `forget` has run, that is made to do nothing."""

    __slots__ = ("forget",)
    forget: Callable[..., object]


# A WeakValueDictionary would take twice as long to make a node.
_interned: dict[tuple[Any, ...], _Entry] = {}
_forget = _interned.pop
interning_lock = threading.RLock()


@loader("node")
class UOp(Operators):
    """An immutable node. Equal contents give the same object, so `is` compares whole graphs.

    >>> x = UOp.variable("x", 0, 9)
    >>> (x * 4 + 2).floordiv(4).simplify() is x
    True
    """

    __slots__ = ("__weakref__", "arg", "device", "dtype", "facts", "op", "shape", "src", "tag")
    op: Ops
    dtype: DType
    src: tuple[UOp, ...]
    arg: Any
    tag: Any
    shape: Shape
    device: Devices | None
    facts: dict[object, Any]
    verify_new: ClassVar[Callable[[UOp], None] | None] = None  # the spec is written with UOps

    def __new__(
        cls,
        op: Ops,
        dtype: DType = dtypes.void,
        src: tuple[UOp, ...] = (),
        arg: Any = None,
        tag: Any = None,
    ) -> UOp:
        if open_envs and isinstance(arg, tuple):
            arg = with_nodes(arg) if op in SIZED else with_values(arg)
        # The type keeps 1, 1.0 and True apart; the hex form 0.0 and -0.0, and it equates NaNs.
        key = (op, dtype, src, type(arg), arg.hex() if type(arg) is float else arg, tag)
        if (entry := _interned.get(key)) is not None and (node := entry()) is not None:
            return node
        node = object.__new__(UOp)
        node.op, node.dtype, node.src, node.arg, node.tag, node.facts = op, dtype, src, arg, tag, {}
        node.shape = rule(src, arg) if (rule := SHAPE_RULES.get(op)) else ()
        if open_envs and node.shape:
            node.shape = as_dimensions(node.shape)
        node.device = _device_of(op, src, arg)
        # Variables are made at import too, which is too early to read a setting.
        if op is not Ops.DEFINE_VAR and UOp.verify_new and SPEC.value:
            UOp.verify_new(node)
        with interning_lock:
            if (entry := _interned.get(key)) is not None:
                if (rival := entry()) is not None:
                    return rival
                entry.forget.__setstate__((_interned.get, (key,), {}, None))  # type: ignore[attr-defined]
            # It must not be Python code, in which a Ctrl-C would be raised and then dropped.
            entry = _Entry(node, forget := functools.partial(_forget, key))
            entry.forget, _interned[key] = forget, entry
        return node

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {"op": self.op, "dtype": self.dtype, "src": self.src}
        return reduction("node", **fields, arg=self.arg, tag=self.tag)

    def __repr__(self) -> str:
        return describe(self)

    def __bool__(self) -> bool:
        simple = self.ne(0).simplify()
        if simple.op is not Ops.CONST:
            raise ValueError(f"the truth of {self.render()} depends on its variables")
        return bool(simple.arg)

    @staticmethod
    def const(dtype: DType, b: Scalar) -> UOp:
        if isinstance(b, SymbolicNumber):
            return b.as_node(dtype)
        return _constant(dtype, b, str(b) if b == 0 else "")

    @staticmethod
    def variable(name: str, min_val: Scalar, max_val: Scalar, dtype: DType = dtypes.index) -> UOp:
        """A scalar within inclusive bounds, whose value `bind` gives."""
        if min_val > max_val:
            raise ValueError(f"variable {name} has no values between {min_val} and {max_val}")
        return UOp(Ops.DEFINE_VAR, dtype, (), Var(name, min_val, max_val))

    @staticmethod
    def range(end: Size, axis_id: int) -> UOp:
        """An index that runs from 0 to `end` - 1."""
        return UOp(Ops.RANGE, dtypes.index, (as_index(end),), Axis(axis_id))

    def sink(*srcs: UOp, arg: Any = None) -> UOp:
        return UOp(Ops.SINK, dtypes.void, srcs, arg)

    def __getitem__(self, indices: Size | tuple[Size, ...]) -> UOp:
        """In a custom kernel, the element of a tensor at these indices."""
        if self.op is not Ops.RESHAPE or self.src[0].op is not Ops.GLOBAL:
            raise TypeError("only the tensors that a custom kernel is given can be indexed")
        each = indices if isinstance(indices, tuple) else (indices,)
        return UOp(Ops.GATHER, self.dtype, (self, *map(as_index, each)))

    __iter__ = None  # indexing never runs out, so Python must not iterate by it

    def store(self, value: UOp | Scalar) -> UOp:
        """In a custom kernel, the statement that writes `value` to this element."""
        return UOp(Ops.STORE, dtypes.void, (self, self.ufix(value)))

    def end(self, *ranges: UOp) -> UOp:
        """In a custom kernel, this statement inside loops over `ranges`, outermost first."""
        return UOp(Ops.END, dtypes.void, (self, *ranges))

    def const_like(self, b: Scalar) -> UOp:
        return UOp.const(self.dtype, b)

    def alu(self, op: Ops, *others: UOp | Scalar) -> UOp:
        src = (self, *[x if isinstance(x, UOp) else UOp.const(self.dtype, x) for x in others])
        return UOp(op, dtypes.bool if op in COMPARISON else src[-1].dtype, src)

    def approximate(self, op: Ops, *others: UOp) -> UOp:
        """As `alu`, but see `APPROXIMATE`."""
        return UOp(op, self.dtype, (self, *others), APPROXIMATE)

    def cast(self, dtype: DType) -> UOp:
        if dtype is self.dtype:
            return self
        if dtype.is_complex:
            raise TypeError(f"this operation gives real tensors, not {dtype.name}")
        return UOp(Ops.CAST, dtype, (self,))

    def bitcast(self, dtype: DType) -> UOp:
        return self if dtype is self.dtype else UOp(Ops.BITCAST, dtype, (self,))

    def replace(self, **kw: Any) -> UOp:
        """This node with some of its five fields changed."""
        fields = {"op": self.op, "dtype": self.dtype, "src": self.src, "arg": self.arg}
        return UOp(**{**fields, "tag": self.tag, **kw})

    def with_src(self, *src: UOp) -> UOp:
        if src == self.src:
            return self
        node = UOp(self.op, self.dtype, src, self.arg, self.tag)
        if self.device is not None and VIZ.value:
            inherit_line(node, self)
        return node

    def bind(self, val: int) -> UOp:
        """This variable with a value, for use in shapes, slices and arithmetic."""
        if self.op is not Ops.DEFINE_VAR:
            raise MismatchError(f"only an unbound variable can be bound, not {self.render()}")
        name, low, high, _ = self.arg
        if not low <= val <= high:
            raise MismatchError(f"{val} is outside the bounds of {name}, {low} to {high}")
        if isinstance(val, SymbolicNumber):
            return val.as_node(self.dtype)
        return UOp(Ops.BIND, self.dtype, (self, self.const_like(val)))

    def unbind(self) -> tuple[UOp, int]:
        """The variable and the value of a bound variable."""
        if self.op is not Ops.BIND:
            raise MismatchError(f"{self.render()} is not a bound variable")
        return self.src[0], self.src[1].arg

    @property
    def val(self) -> int:
        return self.unbind()[1]

    @property
    def vmin(self) -> Scalar:
        return self.derived(bounds_of)[0]

    @property
    def vmax(self) -> Scalar:
        return self.derived(bounds_of)[1]

    @property
    def axis(self) -> int | None:
        """The axis that a sharded value is split on. None if each device has all of it."""
        if type(self.device) is not tuple:
            return None
        from loomgrad.uop.placement import placement_of  # the rules are written with UOps

        return self.derived(placement_of).axis

    @property
    def ranges(self) -> frozenset[UOp]:
        """The ranges, and in a program the ids and lanes, that this value varies with."""
        others = self.derived(_other_ranges)
        return others | {self} if self.op in _VARYING else others

    def derived(self, fact: Callable[[UOp], T]) -> T:
        """`fact(self)`, cached. Sources are done first, so `fact` never recurses deeply."""
        if fact not in self.facts:
            is_next = all(fact in source.facts for source in self.src)  # as it nearly always is
            for node in [self] if is_next else toposort([self], lambda n: fact not in n.facts):
                node.facts[fact] = fact(node)
        value: T = self.facts[fact]
        return value

    def toposort(self) -> list[UOp]:
        """Every node of this graph, sources first."""
        return toposort([self])

    def substitute(self, dvars: Mapping[UOp, UOp]) -> UOp:
        """This graph with nodes replaced, all at once: replacements are not searched."""
        done = dict(dvars)
        for node in toposort([self], lambda node: node not in dvars):
            done[node] = node.with_src(*[done[source] for source in node.src])
        return done[self]

    def simplify(self) -> UOp:
        from loomgrad.uop.simplify import simplify  # the rules are written with UOps

        return simplify(self)

    def render(self) -> str:
        """This expression in infix form."""
        return render(self)


def toposort(
    roots: Iterable[UOp],
    wanted: Callable[[UOp], bool] | None = None,
    sources: Callable[[UOp], Iterable[UOp]] = attrgetter("src"),
) -> list[UOp]:
    """The nodes under `roots`, sources first. One that is not `wanted` is not entered."""
    order: list[UOp] = []
    seen: set[UOp] = set()
    path: list[UOp] = []
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            if node not in seen:
                seen.add(node)
                if wanted is None or wanted(node):
                    if below := sources(node):
                        path.append(node)
                        pending.append(iter(below))
                        break
                    order.append(node)
        else:
            pending.pop()
            if path:
                order.append(path.pop())
    return order


def as_index(size: Size) -> UOp:
    return size if isinstance(size, UOp) else UOp.const(dtypes.index, size)


@functools.lru_cache(maxsize=4096, typed=True)
def _constant(dtype: DType, value: Scalar, _sign_of_zero: str) -> UOp:
    return UOp(Ops.CONST, dtype, (), dtype.convert(value))


_PLACED = frozenset({Ops.COPY, Ops.PARAM})


def _device_of(op: Ops, src: tuple[UOp, ...], arg: Any) -> Devices | None:
    """None stands for a value that any device can compute."""
    if op in _PLACED:
        named: Devices = arg if op is Ops.COPY else arg.device
        return named
    for source in src:
        if source.device is not None:
            return source.device
    return None


_VARYING = frozenset({Ops.RANGE, Ops.IOTA, Ops.GROUP_ID, Ops.THREAD_ID})


def _other_ranges(node: UOp) -> frozenset[UOp]:
    """Leaves the node itself out, since a node that held itself would never be freed."""
    live = frozenset[UOp]().union(*[source.ranges for source in node.src])
    return live.difference(node.src[1:]) if node.op is Ops.REDUCE else live


TRUE, FALSE = UOp.const(dtypes.bool, True), UOp.const(dtypes.bool, False)
ZERO = as_index(0)

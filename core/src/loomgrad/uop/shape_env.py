"""Symbols for sizes that change, and the guards under which a graph on them is right."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import Any

from loomgrad.dtype import DType, Scalar, accumulator_of, dtypes
from loomgrad.pickling import loader, reduction
from loomgrad.uop.args import Shape, Size, Var
from loomgrad.uop.formulas import Formulas
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.polynomials import Polynomial, exact_quotient
from loomgrad.uop.scalar import apply_op
from loomgrad.uop.shapes import Symbols, broadcast, open_envs, product, tidy
from loomgrad.uop.simplify import conjunction

_HEADROOM, _LEAST_BOUND = 16, 512  # a bound costs no memory or time, and passing it a compile
_MOST_ELEMENTS = 2**30  # so that indices fit 32 bits
ALIGNMENT = 8  # elements: vector accesses and TMA need rows of a multiple
_DIVISORS = (2, 4, 8, 16, 32, 64, 128)


def value_of(node: UOp) -> Any:
    """The value of an expression of bound variables."""
    return node.derived(_value)


def _value(node: UOp) -> Scalar | None:
    if node.op is Ops.CONST or node.op is Ops.DEFINE_VAR:
        return node.arg if node.op is Ops.CONST else None
    values = [value_of(each) for each in node.src]
    return values[1] if node.op is Ops.BIND else apply_op(node.op, node.dtype, *values)


def _power_of_two(value: int) -> int:
    return 1 << max(value - 1, 1).bit_length()


@loader("shape env")
class ShapeEnv(Symbols):
    """A symbol is a bound variable whose tag is its environment, so each size has a value.

    Whatever depends on that value adds a guard. Equalities are also solved for a symbol, so that
    `resolved` gives sizes that are known to be equal the same form. Once the environment is
    closed, its symbols are just their values.
    """

    def __init__(self) -> None:
        self.symbols: list[UOp] = []
        """Those whose values are given."""
        self.derived: dict[UOp, UOp] = {}
        """Further ones, each with the expression that gives its value on the host."""
        self.guards: dict[UOp, None] = {}
        """Conditions that are true."""
        self.aligned: set[UOp] = set()
        """The symbols that have always been multiples of `ALIGNMENT`."""
        self.is_read_late = False
        """Whether a value was asked for once it was closed, which no guard then covers."""
        self._solved: dict[UOp, UOp] = {}
        self._unsolved: dict[tuple[UOp, UOp], None] = {}

    def __repr__(self) -> str:
        return "ShapeEnv()"  # the same in every process, since terms are ordered by it

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("shape env")

    def close(self) -> None:
        open_envs.discard(self)
        vars(self).update(vars(ShapeEnv()))  # its nodes hold it, and interning holds those

    def symbol(self, value: int, largest: int, low: int = 2, high: int | None = None) -> UOp:
        """A new symbol. Code is tuned for about the `largest` value that it has had."""
        hint = _power_of_two(largest)
        high = max(hint * _HEADROOM, _LEAST_BOUND) if high is None else high
        self.symbols.append(made := self._bound(dtypes.index, value, low, high, min(hint, high)))
        return made

    def _bound(self, dtype: DType, value: Scalar, *bounds: Any) -> UOp:
        open_envs.add(self)
        name = f"size{len(self.symbols) + len(self.derived)}"
        variable = UOp(Ops.DEFINE_VAR, dtype, (), Var(name, *bounds))
        return UOp(Ops.BIND, dtype, (variable, variable.const_like(value)), tag=self)

    def _derive(self, expression: UOp, dtype: DType, *bounds: Any) -> UOp:
        self.derived[made := self._bound(dtype, value_of(expression), *bounds)] = expression
        return made

    def host_scalar(self, expression: UOp, dtype: DType) -> UOp:
        """`expression`, computed on the host, since a device may lack its precision."""
        wide = accumulator_of(dtype)
        known = (k for k, each in self.derived.items() if each is expression and k.dtype is wide)
        found = next(known, None)
        return (
            self._derive(expression, wide, wide.min, wide.max) if found is None else found
        ).cast(dtype)

    def holds(self, condition: UOp) -> bool:
        """Whether `condition` is true. It is guarded to stay as it is."""
        outcome = bool(value_of(condition := condition.simplify()))
        if condition.op is not Ops.CONST and self in open_envs:
            self.guards[condition if outcome else condition.logical_not()] = None
        return outcome

    def are_equal(self, a: Size, b: Size) -> bool:
        a, b = as_index(a), as_index(b)
        if (a, b) in self._unsolved:
            return True
        is_equal = self.holds((a - b).eq(0))
        if is_equal and self in open_envs and not self._solve(a - b):
            self._unsolved[a, b] = None
        return is_equal

    def fixed(self, node: UOp) -> Any:
        """The value of `node`, which is guarded to stay the same."""
        self.is_read_late |= self not in open_envs
        if node.dtype is dtypes.index:
            self.are_equal(node, value_of(node))
        else:
            self.holds(node.eq(value_of(node)))
        return value_of(node)

    def pin(self, sizes: Iterable[Size]) -> None:
        """Fixes every symbol in `sizes`."""
        for symbol in self._symbols_in(map(self.resolved, sizes)):
            self.fixed(symbol)

    def dimension(self, size: UOp) -> Size:
        """Sizes of 0 and 1 broadcast and squeeze unlike the others, so they are never symbolic."""
        if size.vmin < 2 and not self.holds(size >= 2):
            self.pin([size])
            return int(value_of(size))
        return size

    def resolved(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        if self in open_envs:
            return tidy(size.substitute(self._solved))
        return tidy(size.substitute({each: each.src[1] for each in self._symbols_in([size])}))

    def _symbols_in(self, sizes: Iterable[Size]) -> list[UOp]:
        """The newest first."""
        found = [node for node in toposort(map(as_index, sizes)) if node.tag is self]
        return sorted(found, key=lambda each: -int(each.src[0].arg.name.removeprefix("size")))

    def _solve(self, difference: UOp) -> bool:
        """Rewrites a symbol so that `difference` is zero, if it is linear in one."""
        if isinstance(rest := self.resolved(difference), int):
            return True
        form, symbols = Polynomial.of(rest), self._symbols_in([rest])
        for symbol in symbols:
            slope = form.coefficient(symbol)
            others = Polynomial().plus(form, -1).plus(slope, 1, (symbol,)).size()
            is_linear = slope and symbol not in self._symbols_in([others, slope.size()])
            if not is_linear or value_of(factor := as_index(slope.size())) == 0:
                continue  # in n * (m - k) == 0 with m equal to k, n may be anything
            if (found := exact_quotient(others, slope.size())) is not None:
                self.holds(factor.ne(0))
                self._replace(symbol, as_index(found))
                return True
        return False

    def _solve_by_divisors(self, difference: UOp) -> bool:
        """Makes symbols multiples of a divisor, if `difference` is then zero, as in a U-Net."""
        symbols = self._symbols_in([rest := as_index(self.resolved(difference))])
        written = [node.src[1].arg for node in rest.toposort() if node.op in _DIVISIONS]
        for divisor in sorted({*_DIVISORS, *filter(None, written)}) if written else ():
            multiples = [each for each in symbols if value_of(each) % divisor == 0]
            if tidy(rest.substitute({each: each * divisor for each in multiples})) == 0:
                for each in multiples:
                    self._divide(each, divisor)
                return True
        return False

    def _divide(self, symbol: UOp, divisor: int) -> None:
        _, low, high, hint = symbol.src[0].arg
        self.holds(symbol.floormod(divisor).eq(0))
        bounds = -(-low // divisor), high // divisor, max(hint // divisor, 1)
        self._replace(
            symbol, self._derive(symbol.floordiv(divisor), symbol.dtype, *bounds) * divisor
        )

    def _replace(self, symbol: UOp, value: UOp) -> None:
        one = {symbol: value}
        self._solved = {old: new.substitute(one) for old, new in self._solved.items()} | one

    def conditions(self) -> list[UOp]:
        """The guards and the symbols' bounds."""
        bounds = [(x.src[0].arg.low <= x) & (x <= x.src[0].arg.high) for x in self.symbols]
        return [*bounds, *self.guards]

    def spelled_out(self, node: Size) -> UOp:
        """`node` in terms of the symbols whose values are given."""
        node = as_index(node)
        for symbol, expression in reversed(self.derived.items()):
            node = node.substitute({symbol: expression.cast(symbol.dtype)})
        return node

    def formulas(self, sizes: Sequence[Size]) -> Formulas:
        """From the symbols' values: whether the guards hold, and then each of `sizes`."""
        holds = conjunction(self.conditions())
        slots = {symbol: slot for slot, symbol in enumerate(self.symbols)}
        return Formulas([*map(self.spelled_out, (holds, *sizes))], slots)

    def reconcile(self, nodes: Iterable[UOp], fixed_on: Container[str]) -> None:
        """Has the `resolved` sizes of a graph's nodes fit each other, as their values do.

        Sizes on the devices `fixed_on` are pinned to their values.
        """
        shapes = dict.fromkeys(each for node in nodes for each in self._reconciled(node, fixed_on))
        while pending := self._unsolved_among({size for shape in shapes for size in shape}):
            difference = pending[0] - pending[1]
            if not (self._solve(difference) or self._solve_by_divisors(difference)):
                self.pin(pending)
        self._narrow(
            [tuple(map(self.resolved, shape)) for shape in shapes if UOp in map(type, shape)]
        )

    def _reconciled(self, node: UOp, fixed_on: Container[str]) -> Iterator[Shape]:
        yield node.shape
        is_input = node.op is Ops.PARAM or (node.op is Ops.RESHAPE and node.tag is self)
        is_input |= node.op is Ops.BUFFER and not node.src
        if is_input and node.dtype.is_float and len(node.shape) - node.shape.count(1) > 1:
            row = node.shape[-1]
            if isinstance(row, UOp) and row in self.aligned and self.resolved(row) is row:
                self._divide(row, ALIGNMENT)
        if node.device in fixed_on:
            self.pin(node.shape)
        if node.op is Ops.RESHAPE and node.tag is not self:
            before, after = (product(each.shape) for each in (node.src[0], node))
            if before != after and self.are_equal(before, after):
                yield before, 1
                yield after, 1
        elif node.op is Ops.EXPAND:
            broadcast(node.src[0].shape, node.shape)
        elif node.op is Ops.NAMED:
            self.pin(node.arg.ask(node.arg.operation.fixed_sizes, *node.src))
            for inner in toposort(each for name, each in node.arg.attributes if name == "body"):
                yield from self._reconciled(inner, fixed_on)
        elif node.op in (Ops.CALL, Ops.CUSTOM) or type(node.device) is tuple:
            self.pin(size for each in (node, *node.src) for size in each.shape)

    def _unsolved_among(self, sizes: set[Size]) -> tuple[UOp, UOp] | None:
        for pair in self._unsolved:
            if not sizes.isdisjoint(pair) and self.resolved(pair[0] - pair[1]) != 0:
                return pair
        return None

    def _narrow(self, shapes: list[Shape]) -> None:
        """Lowers the loosest bounds until no value can have too many elements."""
        symbols = self._symbols_in(size for shape in shapes for size in shape)
        variables = {each: each.src[0].arg for each in symbols}
        slots = {each: slot for slot, each in enumerate(symbols)}
        volumes = UOp.sink(*dict.fromkeys(as_index(product(shape)) for shape in shapes))
        leaves = toposort([volumes], lambda node: node not in slots)
        bounds = {x: x.const_like(x.vmax) for x in leaves if x.op in (Ops.DEFINE_VAR, Ops.BIND)}
        counts = Formulas(volumes.substitute(bounds).src, slots)  # a user's variables at their most
        if not symbols or max(counts([each.hint for each in variables.values()])) > _MOST_ELEMENTS:
            return
        while max(counts([each.high for each in variables.values()])) > _MOST_ELEMENTS:
            loosest = max(symbols, key=lambda each: variables[each].high / variables[each].hint)
            _, _, high, hint = old = variables[loosest]
            variables[loosest] = old._replace(high=max(high // 2, hint))
        for symbol, (_, low, high, hint) in variables.items():
            if high < symbol.vmax and self.holds(symbol <= high):
                self._replace(symbol, self._derive(symbol, symbol.dtype, low, high, hint))


_DIVISIONS = (Ops.FLOORDIV, Ops.FLOORMOD)

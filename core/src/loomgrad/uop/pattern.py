"""Patterns over nodes, and tables of rules."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias, TypeVar

from loomgrad.dtype import DType, Scalar
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import COMMUTATIVE, Ops
from loomgrad.uop.operators import Operators

Bindings: TypeAlias = dict[str, UOp]
DTypes: TypeAlias = DType | Iterable[DType] | None
Function = TypeVar("Function", bound=Callable[..., Any])


class UPat(Operators):
    """Matches a node. A `src` tuple is ordered and a list is not; a repeated name is one node."""

    def __init__(
        self,
        op: Ops | Iterable[Ops] | None = None,
        dtype: DTypes = None,
        src: Sequence[UPat] | None = None,
        arg: Any = None,
        name: str | None = None,
        allow_any_len: bool = False,
    ) -> None:
        self.op = None if op is None else frozenset([op] if isinstance(op, Ops) else op)
        self.dtype = frozenset([dtype] if isinstance(dtype, DType) else dtype) if dtype else None
        self.src, self.arg, self.name, self.allow_any_len = src, arg, name, allow_any_len
        self.alternatives: tuple[UPat, ...] = ()

    @staticmethod
    def var(name: str | None = None, dtype: DTypes = None) -> UPat:
        return UPat(dtype=dtype, name=name)

    @staticmethod
    def cvar(name: str | None = None, dtype: DTypes = None) -> UPat:
        return UPat(Ops.CONST, dtype, name=name)

    @staticmethod
    def const(dtype: DTypes, b: Scalar) -> UPat:
        return UPat(Ops.CONST, dtype, arg=b)

    @staticmethod
    def any(*src: UPat) -> UPat:
        either = UPat()
        either.alternatives = src
        return either

    def named(self, name: str) -> UPat:
        copy = UPat(self.op, self.dtype, self.src, self.arg, name, self.allow_any_len)
        copy.alternatives = self.alternatives
        return copy

    def const_like(self, b: Scalar) -> UPat:
        return UPat.const(None, b)

    def alu(self, op: Ops, *others: UPat | Scalar) -> UPat:
        src = [self, *map(self.ufix, others)]
        return UPat(op, src=src if op in COMMUTATIVE else tuple(src))

    def cast(self, dtype: DTypes = None) -> UPat:
        return UPat(Ops.CAST, dtype, (self,))

    @cached_property
    def _orders(self) -> list[Sequence[UPat]]:
        if isinstance(self.src, list):
            return list(itertools.permutations(self.src))
        return [self.src or ()]

    def match(self, node: UOp, bound: Bindings) -> list[Bindings]:
        """Every way to extend `bound` so that this pattern matches `node`."""
        if (
            (self.op is not None and node.op not in self.op)
            or (self.dtype is not None and node.dtype not in self.dtype)
            or (self.arg is not None and node.arg != self.arg)
        ):
            return []
        if self.name is not None:
            if bound.get(self.name, node) is not node:
                return []
            bound = {**bound, self.name: node}
        if self.alternatives:
            return [found for option in self.alternatives for found in option.match(node, bound)]
        if self.src is None:
            return [bound]
        spare = len(node.src) - len(self.src)
        if spare < 0 or (spare and not self.allow_any_len):
            return []
        matches = []
        for order in self._orders:
            partial = [bound]
            for pattern, source in zip(order, node.src, strict=False):
                partial = [found for so_far in partial for found in pattern.match(source, so_far)]
                if not partial:
                    break
            matches += partial
        return matches


class Rule:
    """A pattern, and the function that gets its named nodes and returns a replacement or None."""

    def __init__(self, pattern: UPat, function: Callable[..., Any]) -> None:
        self.pattern, self.function = pattern, function
        self.name: str = getattr(function, "__name__", repr(function))

    @cached_property
    def wants_context(self) -> bool:
        return "ctx" in inspect.signature(self.function).parameters

    def apply(self, node: UOp, ctx: Any) -> Any:
        for bound in self.pattern.match(node, {}):
            found = (
                self.function(ctx=ctx, **bound) if self.wants_context else self.function(**bound)
            )
            if found is not None and found is not node:
                return found
        return None


class PatternMatcher:
    """An ordered table of rules. `+` joins tables.

    >>> rules = PatternMatcher([(UPat.var("x") * 2, lambda x: x + x)])
    >>> rules.rewrite(UOp.variable("n", 0, 9) * 2)
    (n+n)
    """

    def __init__(self, patterns: Iterable[tuple[UPat, Callable[..., Any]]] = ()) -> None:
        self.rules = [Rule(pattern, function) for pattern, function in patterns]
        self._by_op: dict[Ops, list[Rule]] = {}

    def rule(self, *patterns: UPat) -> Callable[[Function], Function]:
        """Adds the decorated function to the table, once for each pattern."""

        def add(function: Function) -> Function:
            self.rules += [Rule(pattern, function) for pattern in patterns]
            self._by_op.clear()
            return function

        return add

    def __add__(self, other: PatternMatcher) -> PatternMatcher:
        return PatternMatcher((rule.pattern, rule.function) for rule in self.rules + other.rules)

    def rules_for(self, op: Ops) -> list[Rule]:
        """The rules that could match a node with this op."""
        if op not in self._by_op:
            self._by_op[op] = [r for r in self.rules if r.pattern.op is None or op in r.pattern.op]
        return self._by_op[op]

    def first_match(self, uop: UOp, ctx: Any = None) -> tuple[Rule, Any] | None:
        """The first rule that replaces `uop`, and its replacement."""
        rules = self._by_op.get(uop.op)
        for rule in self.rules_for(uop.op) if rules is None else rules:
            if (result := rule.apply(uop, ctx)) is not None:
                return rule, result
        return None

    def rewrite(self, uop: UOp, ctx: Any = None) -> Any:
        """Tries the rules on one node."""
        found = self.first_match(uop, ctx)
        return found[1] if found else None

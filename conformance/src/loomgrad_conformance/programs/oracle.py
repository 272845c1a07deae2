"""Runs a program on the reference, and works out how closely a device must match it."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.compare import TOLERANCES, allowance
from loomgrad_conformance.inputs import Random
from loomgrad_conformance.programs.program import PARAMETER, Program, Statement
from loomgrad_conformance.reference import Array
from loomgrad_conformance.reference.tape import Node, Values
from loomgrad_conformance.reference.views import Cell

_LARGEST_FLOAT = 1000
_GRID = 64  # exact floats are multiples of 1 / _GRID, so that their sums are exact in any order
_MOST_ELEMENTS = 12000


class UnfitError(Exception):
    """A statement is not valid where it stands, or has no one right answer."""

    def __init__(self, statement: Statement) -> None:
        super().__init__(statement.text)
        self.statement = statement


@dataclass(frozen=True)
class Facts:
    """What is known of a cell's contents."""

    is_input: bool = False
    exact: bool = True
    tracked: bool = False  # it depends on the parameter
    kinked: bool = False  # its gradient may turn on a rounding error
    coarsest: DType = dtypes.float64  # of the floats that went into it


class Expectation(NamedTuple):
    label: str
    dtype: DType
    values: Values
    allowed: Any


class Oracle:
    """With `noise`, each inexact value is disturbed by as much as rounding might."""

    def __init__(self, program: Program, noise: Random | None = None) -> None:
        self.program, self._noise = program, noise
        self._facts: dict[Cell, Facts] = {}
        self.state = {name: self._input(name, values) for name, values in program.state.items()}
        self.scope: dict[str, Any] = {}
        self.copied: set[str] = set()

    def _input(self, name: str, values: Values) -> Array:
        array = Array.of(values)
        coarsest = array.dtype if array.dtype.is_float else dtypes.float64
        self._facts[array.cell] = Facts(True, tracked=name == PARAMETER, coarsest=coarsest)
        return array

    def facts(self, name: str) -> Facts:
        return self._facts[self.scope[name].cell]

    def begin(self, call: int) -> None:
        given = {
            name: self._input(name, each[call]) for name, each in self.program.arguments.items()
        }
        self.scope = {**self.state, **given, "n": self.program.sizes[call]}
        if self.program.holder:
            self.scope["k"] = self.program.numbers[call]

    def step(self, statement: Statement) -> None:
        """Runs a statement, or raises UnfitError and changes nothing."""
        scope = dict(self.scope)
        before = [
            (scope[name].cell, scope[name].cell.node) for name in statement.reads if name in scope
        ]
        try:
            operands = [self.facts(name) for name in statement.reads]
            exec(statement.text, {"Tensor": Array}, scope)
            if statement.kind != "effect":
                self._judge(statement, scope[statement.names[0]], operands)
        except (UnfitError, KeyError, ValueError, TypeError, IndexError, OverflowError):
            for cell, node in before:
                cell.node = node
            raise UnfitError(statement) from None
        self.scope = scope

    def _judge(self, statement: Statement, result: Array, operands: list[Facts]) -> None:
        kind, dtype, cell = statement.kind, result.dtype, result.cell
        old, values = self._facts.get(cell), cell.node.value
        given_exact = all(each.exact for each in operands)
        tracked = any(each.tracked for each in operands) and dtype.is_float
        kinked = any(each.kinked for each in operands) or (kind == "kinked" and not given_exact)
        if (
            result.index.size > _MOST_ELEMENTS
            or result.ndim > 5
            or (dtype.is_float and not (np.abs(values) <= _LARGEST_FLOAT).all())
            or (not given_exact and (kind == "jumping" or not dtype.is_float))
            or (kind == "gradient" and (kinked or not operands[0].tracked))
        ):
            raise UnfitError(statement)
        if old is not None and statement.defines:  # a view
            return
        if ".detach()" in statement.text:
            tracked = not statement.defines and old is not None and old.tracked
        if old is not None:
            overlaps = np.unique(result.index).size < result.index.size
            if overlaps or (old.is_input and tracked):
                raise UnfitError(statement)
        exact = given_exact and kind not in ("rounding", "gradient")
        coarsest = [dtypes.float64, *(each.coarsest for each in operands)]
        if dtype.is_float:
            exact &= bool(
                ((values * _GRID % 1 == 0) & (values.astype(dtype.numpy) == values)).all()
            )
            coarsest.append(dtype)
        self._facts[cell] = Facts(
            old is not None and old.is_input,
            exact,
            tracked,
            kinked,
            max(coarsest, key=TOLERANCES.__getitem__),
        )
        if self._noise is not None and not exact:
            error = (np.abs(values) + 0.5) * self._noise.uniform(-1, 1, values.shape)
            disturbed = values + error * 2.0 ** -(dtype.mantissa_bits + 1)
            cell.node = Node(disturbed, (cell.node, np.asarray))

    def _expect(self, label: str, array: Array) -> Expectation:
        facts, values, allowed = self._facts[array.cell], array.numpy(), 0.0
        if not facts.exact:
            allowed = allowance(values, facts.coarsest, np.abs(values).max(initial=1.0))
        return Expectation(label, array.dtype, values, allowed)

    def run(self) -> list[Expectation]:
        """For each call its results and then its arguments; at the end, the state."""
        program, expectations = self.program, []
        for call in range(len(program.sizes)):
            self.begin(call)
            given = {name: self.scope[name] for name in program.arguments}
            for statement in program.statements:
                self.step(statement)
            self.copied = {name for name in program.results if self.facts(name).is_input}
            for name, array in [
                *((name, self.scope[name]) for name in program.results),
                *given.items(),
            ]:
                expectations.append(self._expect(f"{name} of call {call}", array))
            for name, new in program.rebound.items():
                self.state[name] = copy = self.scope[new].clone()
                self._facts[copy.cell] = dataclasses.replace(self.facts(new), is_input=True)
        return expectations + [
            self._expect(f"{name} at the end", x) for name, x in self.state.items()
        ]


def is_well_conditioned(program: Program, expectations: list[Expectation]) -> bool:
    """Whether rounding errors stay well inside the tolerance."""
    if not any(np.any(each.allowed) for each in expectations):
        return True
    for seed in range(3):
        try:
            disturbed = Oracle(program, np.random.default_rng(seed)).run()
        except UnfitError:
            return False
        for clean, noisy in zip(expectations, disturbed, strict=True):
            if (
                clean.dtype.is_float
                and (abs(clean.values - noisy.values) > clean.allowed / 2).any()
            ):
                return False
    return True

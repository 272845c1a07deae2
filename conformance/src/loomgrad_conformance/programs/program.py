"""A random program is Python text, which runs on tensors and on the reference's arrays alike."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from loomgrad_conformance.reference.tape import Values

PARAMETER = "p"  # the tensor that gradients are taken by; it is never written
LARGEST_N = 3  # the variable `n` runs from 1 to this
HOLDERS = ("m.{}", "m.inner.{}", 'm.table["{}"]', "m.table.setdefault(0, m.inner).{}", "Held.{}")
_HOLDER_SETUP = "class Held: pass\nm = Held(); m.inner, m.table = Held(), {}"

Kind = Literal["exact", "rounding", "kinked", "jumping", "gradient", "effect"]


@dataclass(frozen=True)
class Statement:
    """One line. Its first name is the one that it defines or writes to, unless it is an effect.

    On values with few bits, an exact, kinked or jumping operation gives one answer on any device.
    A kinked one's gradient, and a jumping one's value, can turn on an operand's last bit.
    """

    text: str
    kind: Kind = "exact"

    @cached_property
    def names(self) -> list[str]:
        return re.findall(rf"\b(?:[asv]\d+|{PARAMETER})\b", self.text)

    @property
    def defines(self) -> bool:
        return bool(re.match(r"v\d+ = ", self.text))

    @property
    def reads(self) -> list[str]:
        return self.names[self.defines :]


@dataclass(frozen=True, eq=False)
class Program:
    """A function that is called once for each of `sizes`, which are the values of `n`.

    Each call has new `arguments`, and `state` lasts from call to call. With `lazy`, nothing is read
    until after the last call.

    With a `holder`, the function finds its state and the number `k` in Python objects, under that
    pattern. `k` is set to one of `numbers` before each call, and the function ends by putting a
    copy of a value in the place of each state that is `rebound`.
    """

    arguments: dict[str, list[Values]]
    state: dict[str, Values]
    sizes: tuple[int, ...]
    statements: tuple[Statement, ...] = ()
    results: tuple[str, ...] = ()
    jit: bool = False
    lazy: bool = False
    holder: str = ""
    numbers: tuple[int, ...] = ()
    rebound: dict[str, str] = dataclasses.field(default_factory=dict)

    def without(self, dropped: Iterable[Statement]) -> Program:
        """Drops statements, and all that then lacks a definition or a use."""
        gone = {id(statement) for statement in dropped}
        known, kept = {*self.arguments, *self.state}, []
        for statement in self.statements:
            if id(statement) not in gone and known.issuperset(statement.reads):
                kept.append(statement)
                known.update(statement.names)
        results = tuple(name for name in self.results if name in known)
        rebound = {name: value for name, value in self.rebound.items() if value in known}
        used = {*results, *(name for statement in kept for name in statement.names)}
        used.update(rebound, rebound.values())
        return dataclasses.replace(
            self,
            arguments={name: each for name, each in self.arguments.items() if name in used},
            state={name: each for name, each in self.state.items() if name in used},
            statements=tuple(kept),
            results=results,
            rebound=rebound,
        )

    def place(self, name: str) -> str:
        return self.holder.format(name) if self.holder else name

    def setup(self) -> list[str]:
        """The lines that put the state where the function finds it."""
        held = [f"{self.place(name)} = {name}" for name in self.state]
        return [_HOLDER_SETUP, *held] if self.holder else []

    def before(self, call: int) -> list[str]:
        return [f"{self.place('k')} = {self.numbers[call]}"] if self.holder else []

    def final_state(self) -> str:
        return f"[{', '.join(map(self.place, self.state))}]"

    def function(self, copied: Iterable[str]) -> str:
        """The definition of `f`. Results that are views of its inputs are returned as copies."""
        results = [f"{name}.clone()" if name in copied else name for name in self.results]
        lines = [f"{name} = {self.place(name)}" for name in ("k", *self.state) if self.holder]
        lines += [each.text for each in self.statements]
        lines += [f"{self.place(name)} = {new}.clone()" for name, new in self.rebound.items()]
        lines.append(f"return [{', '.join(results)}]")
        head = f"def f({', '.join(['n', *self.arguments])}):"
        return "\n    ".join(["@TinyJit\n" * self.jit + head, *lines])

    def script(self, copied: Iterable[str]) -> str:
        """A program that a person can run."""
        lines = ["from loomgrad import Tensor, TinyJit, Variable", ""]
        for name, values in self.state.items():
            lines.append(f"{name} = {_literal(values)}" + ".requires_grad_()" * (name == PARAMETER))
        lines += [*self.setup(), self.function(copied), "calls = []"]
        for call, size in enumerate(self.sizes):
            given = ", ".join(_literal(each[call]) for each in self.arguments.values())
            bound = f'Variable("n", 1, {LARGEST_N}).bind({size})'
            lines += self.before(call)
            lines += [f"given = [{given}]", f"calls.append([*f({bound}, *given), *given])"]
            lines += ["[t.numpy() for t in calls[-1]]"] * (not self.lazy)
        lines.append(f"calls.append({self.final_state()})")
        return "\n".join([*lines, "print([[t.tolist() for t in call] for call in calls])"])


def _literal(values: Values) -> str:
    flat = values.astype(float) if values.dtype.name == "bfloat16" else values
    return (
        f'Tensor({flat.ravel().tolist()}, dtype="{values.dtype}").reshape({values.shape}).clone()'
    )

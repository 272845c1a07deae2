"""Runs a program on the device, and shrinks it if it fails."""

from __future__ import annotations

import dataclasses
import traceback
from collections.abc import Iterator
from typing import Any, NamedTuple

from loomgrad import Context, Device, Tensor, TinyJit, Variable
from loomgrad_conformance.compare import WrongResultError, compare, require
from loomgrad_conformance.inputs import feed
from loomgrad_conformance.programs.generate import generate
from loomgrad_conformance.programs.oracle import (
    Expectation,
    Oracle,
    UnfitError,
    is_well_conditioned,
)
from loomgrad_conformance.programs.program import LARGEST_N, PARAMETER, Program

_MOST_ATTEMPTS = 150


class DiscardedError(Exception):
    """Rounding errors could grow past the tolerance in this program, so it proves nothing."""


class _Failure(NamedTuple):
    error: Exception
    program: Program
    script: str


def check_seed(seed: int) -> None:
    """Runs a seed's program with templates and with plain loops. A failure shows a short script."""
    program = generate(seed, Device.default.target.supports)
    for noopt in (0, 1):
        with Context(NOOPT=noopt):
            if (failure := _attempt(program)) is not None:
                error, _, script = _shrink(failure)
                is_plain = isinstance(error, WrongResultError)
                cause = (
                    str(error) if is_plain else "".join(traceback.format_exception(error, limit=-4))
                )
                raise WrongResultError(
                    f"{cause.rstrip()}\nwith NOOPT={noopt}, shrunk to:\n{script}"
                )


def _attempt(program: Program) -> _Failure | None:
    oracle = Oracle(program)
    expectations = oracle.run()
    if not is_well_conditioned(program, expectations):
        raise DiscardedError("rounding errors could grow past the tolerance")
    try:
        _run(program, program.function(oracle.copied), iter(expectations))
    except Exception as error:
        return _Failure(error, program, program.script(oracle.copied))
    return None


def _run(program: Program, function: str, expectations: Iterator[Expectation]) -> None:
    state = {name: feed(values) for name, values in program.state.items()}
    if PARAMETER in state:
        state[PARAMETER].requires_grad_()
    scope: dict[str, Any] = {**state, "Tensor": Tensor, "TinyJit": TinyJit}
    exec("\n".join([*program.setup(), function]), scope)
    unread: list[Tensor] = []

    def read() -> None:
        while unread:
            tensor, (label, dtype, values, allowed) = unread.pop(0), next(expectations)
            require(tensor.dtype is dtype, f"{label} is {tensor.dtype.name}, not {dtype.name}")
            compare(label, tensor.numpy(), values, dtype, allowed)

    for call, size in enumerate(program.sizes):
        given = [feed(each[call]) for each in program.arguments.values()]
        exec("\n".join(program.before(call)), scope)
        unread += [*scope["f"](Variable("n", 1, LARGEST_N).bind(size), *given), *given]
        if not program.lazy:
            read()
    unread += eval(program.final_state(), scope)
    read()


def _shrink(failure: _Failure) -> _Failure:
    attempts = 0
    while True:
        for smaller in _simpler(failure.program):
            try:
                found = _attempt(smaller)
            except (UnfitError, DiscardedError, KeyError):
                continue
            if (attempts := attempts + 1) > _MOST_ATTEMPTS:
                return failure
            if found is not None and type(found.error) is type(failure.error):
                failure = found
                break
        else:
            return failure


def _simpler(program: Program) -> Iterator[Program]:
    statements = program.statements
    if len(program.sizes) > 1:
        yield dataclasses.replace(program, sizes=program.sizes[:1], jit=False)
    if program.jit:
        yield dataclasses.replace(program, jit=False)
    if len(statements) > 5:
        yield program.without(statements[len(statements) // 2 :])
    for statement in reversed(statements):
        yield program.without([statement])
    for name in program.results:
        results = tuple(each for each in program.results if each != name)
        yield dataclasses.replace(program, results=results).without([])
    yield from _with_a_value_given(program)
    if len(program.sizes) > 1:
        yield dataclasses.replace(program, sizes=program.sizes[:-1])


def _with_a_value_given(program: Program) -> Iterator[Program]:
    """Makes an argument of a value that a statement computed."""
    oracle = Oracle(program)
    oracle.begin(0)
    for statement in program.statements:
        oracle.step(statement)
        if statement.defines and oracle.facts(name := statement.names[0]).exact:
            array = oracle.scope[name]
            values = [array.numpy().astype(array.dtype.numpy)] * len(program.sizes)
            given = dataclasses.replace(program, arguments={**program.arguments, name: values})
            yield given.without([statement])

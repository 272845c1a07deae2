"""Makes the program of a seed."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from loomgrad.backend import DType, dtypes
from loomgrad_conformance.inputs import Random, whole
from loomgrad_conformance.programs.oracle import Oracle, UnfitError
from loomgrad_conformance.programs.program import HOLDERS, LARGEST_N, PARAMETER, Program, Statement
from loomgrad_conformance.programs.statements import Proposer
from loomgrad_conformance.reference.tape import Values

_SIZES = (1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 16, 17, 33)
_TILED_SIZES = (2, 3, 16, 19, 24, 32, 40, 64, 67)
_OTHER_DTYPES = (
    *dtypes.sints,
    dtypes.uint8,
    dtypes.bool,
    dtypes.float16,
    dtypes.bfloat16,
    dtypes.float64,
)


def generate(seed: int, supports: Callable[[DType], bool]) -> Program:
    """A seed gives one program on all devices that support the same dtypes."""
    random = np.random.default_rng(seed)
    extra = [_OTHER_DTYPES[at] for at in random.integers(len(_OTHER_DTYPES), size=2)]
    allowed = [dtypes.float32, dtypes.float32, dtypes.int32, *filter(supports, extra)]
    sizes = random.choice(_SIZES if random.random() < 0.75 else _TILED_SIZES, 3).tolist()

    def values(calls: int, dtype: DType | None = None) -> list[Values]:
        shape = random.choice(sizes, random.choice([1, 2, 2, 2, 3])).tolist()
        shape = shape[1:] if np.prod(shape) > 6000 else shape
        dtype = dtype or allowed[random.integers(len(allowed))]
        low, high = (0, 2) if dtype is dtypes.bool else (-3, 4)
        return [whole(*shape, low=low, high=high)(random, dtype) for _ in range(calls)]

    jit = bool(random.random() < 0.4)
    calls = 4 if jit else int(random.choice([1, 1, 3]))
    state = {f"s{number}": values(1)[0] for number in range(random.integers(3))}
    if random.random() < 0.5:
        state[PARAMETER] = values(1, dtypes.float32)[0]
    program = Program(
        {f"a{number}": values(calls) for number in range(random.integers(1, 3))},
        state,
        tuple(random.integers(1, LARGEST_N + 1, calls).tolist()),
        jit=jit,
        lazy=bool(random.integers(2)),
    )
    oracle = Oracle(program)
    oracle.begin(0)
    proposer = Proposer(random, oracle, allowed)
    statements: list[Statement] = []
    length = random.integers(4, 25)
    for _ in range(10 * length):
        if len(statements) == length:
            break
        with suppress(UnfitError, ValueError, IndexError):
            oracle.step(statement := proposer.propose())
            statements.append(statement)
    read = {name for statement in statements for name in statement.reads}
    alive = [name for name in oracle.scope if name[0] == "v"]
    results = tuple(name for name in alive if name not in read or random.random() < 0.15)
    program = dataclasses.replace(program, statements=tuple(statements), results=results)
    if jit and random.random() < 0.75:
        program = _with_python_state(program, oracle, random)
    while True:  # a statement that fitted the first call may not fit a later one
        try:
            Oracle(program).run()
        except UnfitError as unfit:
            program = program.without([unfit.statement])
        else:
            return program


def _with_python_state(program: Program, oracle: Oracle, random: Random) -> Program:
    """Has it read a number that changes, and rebind state to its values of the same form."""
    scope = oracle.scope
    tensors = [name for name in scope if name[0] in "asv"]
    numeric = [name for name in tensors if scope[name].dtype is not dtypes.bool]
    added = [Statement(f"v{1000 + at} = {name} + k") for at, name in enumerate(numeric)]
    statements = [each for each in added if random.random() < 0.2 or each.names[1][0] == "s"]
    sources = {name: name for name in tensors} | {
        each.names[0]: each.names[1] for each in statements
    }
    rebound = {}
    for name in (each for each in program.state if each != PARAMETER):
        form = scope[name].shape, scope[name].dtype
        alike = [
            new
            for new, like in sources.items()
            if (scope[like].shape, scope[like].dtype) == form and not oracle.facts(like).tracked
        ]
        if alike:
            rebound[name] = alike[random.integers(len(alike))]
    return dataclasses.replace(
        program,
        statements=(*program.statements, *statements),
        results=(*program.results, *[each.names[0] for each in statements]),
        holder=HOLDERS[random.integers(len(HOLDERS))],
        numbers=tuple(np.cumsum(random.random(len(program.sizes)) < 0.3).tolist()),
        rebound=rebound,
    )

"""Every case, by tier. A case's id starts with the name of its tier."""

from __future__ import annotations

from loomgrad.backend import Target
from loomgrad_conformance.cases import Case
from loomgrad_conformance.programs import resized
from loomgrad_conformance.programs.trial import check_seed
from loomgrad_conformance.tiers import (
    attention,
    contractions,
    counters,
    draws,
    dtypes,
    gates,
    linalg,
    maps,
    matrix,
    models,
    ops,
    reductions,
    runtime,
    signals,
    sizes,
    tiles,
    writes,
)

_PROGRAMS, _QUICK_PROGRAMS = 60, 10


def program_case(seed: int) -> Case:
    def run(_: object) -> None:
        resized.check_seed(seed)
        check_seed(seed)

    return Case(f"programs/{seed}", run, quick=seed < _QUICK_PROGRAMS)


def all_cases(target: Target) -> list[Case]:
    """The simplest first. Workgroups and matrix units have cases only if they are declared."""
    return [
        *runtime.cases(target),
        *gates.cases(target),
        *counters.cases(target),
        *dtypes.cases(),
        *ops.cases(),
        *matrix.cases(target),
        *maps.cases(),
        *reductions.cases(),
        *contractions.cases(),
        *attention.cases(),
        *draws.cases(),
        *tiles.cases(),
        *linalg.cases(),
        *signals.cases(),
        *sizes.cases(),
        *writes.cases(),
        *models.cases(),
        *map(program_case, range(_PROGRAMS)),
    ]

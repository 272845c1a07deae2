"""Every case, by tier. A case's id starts with the name of its tier."""

from __future__ import annotations

from loomgrad.backend import Target
from loomgrad_conformance.cases import Case
from loomgrad_conformance.tiers import contractions, maps, reductions


def all_cases(target: Target) -> list[Case]:
    """The simplest first. Only the cases of the matrix units depend on the target."""
    return [
        *maps.cases(),
        *reductions.cases(),
        *contractions.cases(),
    ]

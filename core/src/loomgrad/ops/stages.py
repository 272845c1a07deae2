"""Numbers that differ between the stages of an iterative operation."""

from __future__ import annotations

from loomgrad.uop.graph import UOp


def stage_number(value: int, limit: int) -> UOp:
    """`value`, from 0 to `limit`, given at launch, so that all stages share a compiled kernel."""
    bound = UOp.variable("stage", 0, max(limit, 1)).bind(value)
    return bound.replace(tag="stage")  # which sets it apart from the user's variables

"""Numbers that differ between the stages of an iterative operation."""

from __future__ import annotations

from loomgrad.dtype import dtypes
from loomgrad.uop.node import UOp


def stage_number(value: int, limit: int) -> UOp:
    """`value`, from 0 to `limit`, given at launch, so that all stages share a compiled kernel."""
    return UOp.variable("stage", 0, max(limit, 1), dtypes.index).bind(value)

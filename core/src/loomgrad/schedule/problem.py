"""What the scheduler is asked to do, as its passes hand it on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loomgrad.dtype import Scalar
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import UOp


@dataclass(frozen=True)
class Problem:
    graph: UOp
    """A SINK of the outputs."""
    inputs: tuple[UOp, ...]
    variables: tuple[UOp, ...]
    donated: tuple[int | None, ...]
    """For each output, the position of the input whose buffer it must end up in."""
    constants: frozenset[UOp]
    """The inputs that may be prepacked."""
    targets: Mapping[str, Target]
    materialized: frozenset[UOp] = frozenset()
    """The values that must get buffers of their own."""
    fixed_scalars: tuple[Scalar, ...] = ()
    """The values of the last `variables`, which the passes have added."""

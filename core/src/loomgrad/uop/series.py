"""Power series of floats."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops


def horner(x: UOp, coefficients: Sequence[float]) -> UOp:
    """The polynomial with these coefficients, the lowest power first, by Horner's rule."""
    total = x.const_like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.alu(Ops.MULACC, x, coefficient)
    return total

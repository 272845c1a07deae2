"""Chooses the constant operands that matmul kernels may prepack."""

from __future__ import annotations

from loomgrad.ops.products import dot_op
from loomgrad.ops.registry import is_call
from loomgrad.schedule.problem import Problem
from loomgrad.settings import PACK_LIMIT
from loomgrad.uop.shapes import capacity


def choose_prepacked(problem: Problem) -> None:
    """Takes constants in the order of their kernels, up to `PACK_LIMIT` bytes."""
    left = PACK_LIMIT.value
    for group in problem.groups if problem.constants else ():
        is_gemm = any(is_call(each, dot_op) and not each.tag for each in group.reductions)
        found = group.factors & problem.constants
        nbytes = sum(capacity(each.shape) * each.dtype.itemsize for each in found)
        if is_gemm and group.target.packs_weights and nbytes <= left:
            group.prepacked, left = found, left - nbytes

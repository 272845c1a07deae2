"""Chooses the constants that a product's kernel may pack ahead of time."""

from __future__ import annotations

from loomgrad.ops.products import dot_op
from loomgrad.ops.registry import is_call
from loomgrad.schedule.problem import Problem
from loomgrad.settings import PACK_LIMIT
from loomgrad.uop.shapes import capacity


def choose_prepacked(problem: Problem) -> None:
    """In the order of their kernels, as far as `PACK_LIMIT` allows."""
    left = PACK_LIMIT.value
    for group in problem.groups if problem.constants else ():
        is_gemm = any(is_call(each, dot_op) and not each.tag for each in group.reductions)
        found = group.factors & problem.constants
        nbytes = sum(capacity(each.shape) * each.dtype.itemsize for each in found)
        if is_gemm and group.target.packs_weights and nbytes <= left:
            group.prepacked, left = found, left - nbytes

"""Factorisations as single kernels, in which one workgroup has each matrix."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.claims import NamedKernel
from loomgrad.kernels.linalg import elimination, householder, secular
from loomgrad.kernels.workgroups import with_power_of_two_threads
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target

_KERNELS = {
    "cholesky": elimination.cholesky,
    "lu": elimination.lu,
    "row_order": elimination.row_order,
    "forward_substitution": elimination.forward_substitution,
    "triangularize": householder.triangularize,
    "tridiagonalize": householder.tridiagonalize,
    "bidiagonalize": householder.bidiagonalize,
    "divide_and_conquer": secular.divide_and_conquer,
}


def linalg_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    team = _KERNELS[kernel.name](kernel, with_power_of_two_threads(target))
    if team.is_suitable:
        yield Proposal(kernel.name.replace("_", " "), (team.b.finish(),))

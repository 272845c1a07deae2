"""SIMD templates for each class of kernel."""

from loomgrad.backend import Kernel, Proposal, Target


def propose(kernel: Kernel, target: Target) -> list[Proposal]:
    return []

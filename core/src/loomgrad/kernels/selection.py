"""Picks the shared template for a kernel."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.kernels.pointwise import pointwise_proposals
from loomgrad.kernels.reductions import reduction_proposals
from loomgrad.kernels.scans import scan_proposals
from loomgrad.kernels.scatters import scatter_proposals
from loomgrad.kernels.workgroups import with_power_of_two_threads
from loomgrad.plugin.kernels import (
    Attention,
    AttentionBackward,
    Contraction,
    Kernel,
    Map,
    Reduction,
    Scan,
    Scatter,
)
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target


def shared_proposals(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    """Best first. None where plain loops do as well, or the target has no workgroups."""
    if target.has_workgroups:
        yield from _by_class(kernel, with_power_of_two_threads(target))


def _by_class(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    match kernel:
        case Contraction():
            from loomgrad.kernels.gemm import gemm_proposals  # late, as is all the tile language

            yield from gemm_proposals(kernel, target)
            sums = Reduction(
                kernel.ranges, kernel.stores, kernel.ranges, kernel.k, (kernel.product,)
            )
            yield from reduction_proposals(sums, target)  # these need no LOCAL tiles
        case Attention() | AttentionBackward():
            from loomgrad.kernels.flash_attention import flash_attention_proposals

            yield from flash_attention_proposals(kernel, target)
        case Reduction():
            yield from reduction_proposals(kernel, target)
        case Scan() if kernel.prefix.src[1] is kernel.ranges[-1]:
            yield from scan_proposals(kernel, target)
        case Scatter():
            yield from scatter_proposals(kernel, target)
        case Map() if kernel.ranges:
            yield from pointwise_proposals(kernel, target)

"""Picks the shared template for a kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from loomgrad.kernels.flash_attention import streamed_proposals
from loomgrad.kernels.gemm import tiled_contractions
from loomgrad.kernels.pointwise import parallel_maps
from loomgrad.kernels.reductions import team_reductions
from loomgrad.kernels.scans import chunked_scans
from loomgrad.kernels.scatters import owned_scatters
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
    if target.max_threads > 1:
        yield from _by_class(kernel, _in_whole_teams(target))


def _in_whole_teams(target: Target) -> Target:
    """The templates divide workgroups by powers of two, and into subgroups."""
    threads = 1 << target.max_threads.bit_length() - 1
    if threads < target.subgroup_size:
        return replace(target, max_threads=threads, subgroup_size=threads, matrix_units=())
    return replace(target, max_threads=threads)


def _by_class(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    match kernel:
        case Contraction():
            yield from tiled_contractions(kernel, target)
            sums = Reduction(
                kernel.ranges, kernel.stores, kernel.ranges, kernel.k, (kernel.product,)
            )
            yield from team_reductions(sums, target)  # which need no room for tiles
        case Attention() | AttentionBackward():
            yield from streamed_proposals(kernel, target)
        case Reduction():
            yield from team_reductions(kernel, target)
        case Scan() if kernel.prefix.src[1] is kernel.ranges[-1]:
            yield from chunked_scans(kernel, target)
        case Scatter():
            yield from owned_scatters(kernel, target)
        case Map() if kernel.ranges:
            yield from parallel_maps(kernel, target)

"""Picks the shared template for a kernel."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.codegen.templates.attention import streamed_proposals
from loomgrad.codegen.templates.contractions import tiled_contractions
from loomgrad.codegen.templates.maps import parallel_maps
from loomgrad.codegen.templates.reductions import team_reductions
from loomgrad.codegen.templates.scans import chunked_scans
from loomgrad.codegen.templates.scatters import owned_scatters
from loomgrad.plugin.target import Target
from loomgrad.records.kernels import (
    Attention,
    Chain,
    Contraction,
    Kernel,
    Map,
    Reduction,
    Scan,
    Scatter,
)
from loomgrad.records.programs import Draft, Proposal, Source
from loomgrad.uop.node import toposort
from loomgrad.uop.op import Ops

_LEAST_LOCAL_BYTES = 16 << 10


def shared_proposals(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    """Best first. None where plain loops do as well, or the target has no workgroups."""
    if target.max_threads == 1 or target.local_bytes < _LEAST_LOCAL_BYTES:
        return
    for proposal in _by_class(kernel, target):
        if all(_buffers(each) <= target.max_buffers for each in proposal.functions):
            yield proposal


def _buffers(function: Draft | Source) -> int:
    """Scratch memory adds to the kernel's own, and may be too much for the target."""
    if isinstance(function, Source):
        return len(function.signature.buffers)
    return sum(node.op is Ops.GLOBAL for node in toposort(function.statements))


def _by_class(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    match kernel:
        case Contraction():
            yield from tiled_contractions(kernel, target)
        case Attention() | Chain():
            yield from streamed_proposals(kernel, target)
        case Reduction():
            yield from team_reductions(kernel, target)
        case Scan() if kernel.prefix.src[1] is kernel.ranges[-1]:
            yield from chunked_scans(kernel, target)
        case Scatter():
            yield from owned_scatters(kernel, target)
        case Map() if kernel.ranges:
            yield from parallel_maps(kernel, target)

"""Picks the shared template for a kernel."""

from __future__ import annotations

from collections.abc import Iterator

from loomgrad.kernels.pointwise import pointwise_proposals
from loomgrad.kernels.reductions import reduction_proposals
from loomgrad.kernels.scans import scan_proposals
from loomgrad.kernels.scatters import scatter_proposals
from loomgrad.kernels.simd.pointwise import vector_map
from loomgrad.kernels.simd.reductions import vector_reduction
from loomgrad.kernels.simd.scans import vector_scan
from loomgrad.kernels.simd.scatters import vector_scatters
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

_NARROWEST_VECTOR = 16  # bytes, which hold two of any dtype


def shared_proposals(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    """Best first. None where plain loops do as well, or with neither workgroups nor vectors."""
    if target.has_workgroups:
        yield from _for_workgroups(kernel, with_power_of_two_threads(target))
    elif target.vector_bytes >= _NARROWEST_VECTOR:
        yield from _for_vectors(kernel, target)


def _for_workgroups(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    match kernel:
        case Contraction():
            from loomgrad.kernels.gemm import gemm_proposals  # late, as is all the tile language

            yield from gemm_proposals(kernel, target)
            yield from reduction_proposals(kernel.as_reduction(), target)  # with no LOCAL tiles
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


def _for_vectors(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    match kernel:
        case Contraction():
            from loomgrad.kernels.gemm import serial_gemm_proposals

            yield from serial_gemm_proposals(kernel, target)
            yield vector_reduction(kernel.as_reduction(), target)
        case Attention() | AttentionBackward():
            from loomgrad.kernels.flash_attention import serial_flash_attention_proposals

            yield from serial_flash_attention_proposals(kernel, target)
        case Reduction():
            yield vector_reduction(kernel, target)
        case Scan():
            yield vector_scan(kernel, target)
        case Scatter():
            yield from vector_scatters(kernel, target)
        case Map() if kernel.ranges:
            yield vector_map(kernel, target)

"""SIMD templates for each class of kernel."""

from loomgrad.backend import (
    Attention,
    Contraction,
    Kernel,
    Map,
    Proposal,
    Reduction,
    Scan,
    Scatter,
    Target,
)
from loomgrad_cpu.templates.attention import streamed_attention
from loomgrad_cpu.templates.gemm import packed_contraction
from loomgrad_cpu.templates.maps import vector_map
from loomgrad_cpu.templates.reductions import vector_reduction
from loomgrad_cpu.templates.scans import vector_scan


def propose(kernel: Kernel, target: Target) -> list[Proposal]:
    match kernel:
        case Contraction():
            return [packed_contraction(kernel, target)]
        case Attention() if not kernel.row_stores:
            return [streamed_attention(kernel, target)]
        case Reduction():
            return [vector_reduction(kernel, target)]
        case Scan():
            return [vector_scan(kernel, target)]
        case Map() if kernel.ranges:
            return [vector_map(kernel, target)]
        case Scatter() if len(kernel.ordered) < len(kernel.ranges):
            return [vector_map(kernel, target)]
    return []

"""SIMD templates for each class of kernel."""

from collections.abc import Iterable

from loomgrad.backend import (
    Contraction,
    Kernel,
    Map,
    Proposal,
    Reduction,
    Scan,
    Scatter,
    Streamed,
    Target,
)
from loomgrad_cpu.templates.attention import streamed_sums
from loomgrad_cpu.templates.gemm import packed_contractions
from loomgrad_cpu.templates.maps import vector_map
from loomgrad_cpu.templates.reductions import vector_reduction
from loomgrad_cpu.templates.scans import vector_scan


def propose(kernel: Kernel, target: Target) -> Iterable[Proposal]:
    match kernel:
        case Contraction():
            return packed_contractions(kernel, target)
        case Streamed():
            return [streamed_sums(kernel, target)]
        case Reduction():
            return [vector_reduction(kernel, target)]
        case Scan():
            return [vector_scan(kernel, target)]
        case Map() if kernel.ranges:
            return [vector_map(kernel, target)]
        case Scatter() if len(kernel.ordered) < len(kernel.ranges):
            return [vector_map(kernel, target)]
    return []

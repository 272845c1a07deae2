"""SIMD templates for each class of kernel."""

from collections.abc import Iterator

from loomgrad.backend import (
    Contraction,
    FlashAttention,
    Kernel,
    Map,
    Proposal,
    Reduction,
    Scan,
    Scatter,
    Target,
)
from loomgrad_cpu.kernels.depthwise import depthwise
from loomgrad_cpu.kernels.flash_attention import streamed_sums
from loomgrad_cpu.kernels.flash_decoding import few_queries, has_few_queries
from loomgrad_cpu.kernels.gemm import packed_contractions
from loomgrad_cpu.kernels.gemv import dot_products
from loomgrad_cpu.kernels.pointwise import vector_map
from loomgrad_cpu.kernels.reductions import vector_reduction
from loomgrad_cpu.kernels.scans import vector_scan
from loomgrad_cpu.kernels.winograd import winograd


def propose(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    """The best first. The others are built only for BEAM."""
    match kernel:
        case Contraction():
            yield from dot_products(kernel, target)
            yield from winograd(kernel, target)
            yield from packed_contractions(kernel, target)
        case FlashAttention() if has_few_queries(kernel, target):
            yield from few_queries(kernel, target)
        case FlashAttention():
            yield streamed_sums(kernel, target)
        case Reduction():
            yield from depthwise(kernel, target)
            yield from dot_products(kernel, target)
            yield vector_reduction(kernel, target)
        case Scan():
            yield vector_scan(kernel, target)
        case Map() if kernel.ranges:
            yield vector_map(kernel, target)
        case Scatter() if len(kernel.ordered) < len(kernel.ranges):
            yield vector_map(kernel, target)

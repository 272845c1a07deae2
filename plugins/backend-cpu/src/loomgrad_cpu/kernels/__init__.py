"""The CPU's own kernels. For all others it has the shared SIMD ones."""

from collections.abc import Iterator

from loomgrad.backend import Contraction, FlashAttention, Kernel, Proposal, Reduction, Target
from loomgrad_cpu.kernels.depthwise import propose_depthwise
from loomgrad_cpu.kernels.flash_attention import propose_flash_attention
from loomgrad_cpu.kernels.flash_decoding import has_few_queries, propose_flash_decoding
from loomgrad_cpu.kernels.gemm import propose_gemm
from loomgrad_cpu.kernels.gemv import propose_gemv
from loomgrad_cpu.kernels.winograd import propose_winograd


def propose(kernel: Kernel, target: Target) -> Iterator[Proposal]:
    """Yields proposals, best first. All but the first are built only for autotuning (`BEAM`)."""
    match kernel:
        case Contraction():
            yield from propose_gemv(kernel, target)
            yield from propose_winograd(kernel, target)
            yield from propose_gemm(kernel, target)
        case FlashAttention() if has_few_queries(kernel, target):
            yield from propose_flash_decoding(kernel, target)
        case FlashAttention():
            yield propose_flash_attention(kernel, target)
        case Reduction():
            yield from propose_depthwise(kernel, target)
            yield from propose_gemv(kernel, target)

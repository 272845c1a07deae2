"""Winograd convolution F(2×2, 3×3): 3×3 convolutions and their gradients, in 2×2 output tiles.

A tile takes 16 multiplications for each pair of channels, where the direct sum takes 36. Larger
tiles would take fewer, but lose a digit and mix neighbouring windows: with these, a result depends
on its own window alone, so that zeros stay zeros and equal windows give equal results. Infinities
and NaN are where the direct sum has them: see `overflow`.
"""

from collections.abc import Iterator

from loomgrad.backend import Contraction, Proposal, Target, dtypes, volume, volume_hint
from loomgrad_cpu.dot_instructions import instruction_for
from loomgrad_cpu.kernels.windows import match_convolution
from loomgrad_cpu.kernels.winograd.convolution import WinogradConvolution
from loomgrad_cpu.kernels.winograd.weight_gradient import WinogradWeightGradient

_DIRECT_CYCLES = 0.7  # for each vector of products in the implicit GEMM, with its packing


def propose_winograd(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form and the estimate says that it pays."""
    if kernel.product.dtype is not dtypes.float32 or instruction_for(kernel, target):
        return
    if (windows := match_convolution(kernel)) is None or not windows.channels:
        return
    if not isinstance(volume(kernel.batch), int):
        return
    if any((axis.taps, axis.stride) != (3, 1) for axis in (windows.y, windows.x)):
        return
    kind = WinogradWeightGradient if windows.is_weight_gradient else WinogradConvolution
    template = kind(kernel, windows, target)
    vectors = volume_hint(kernel.ranges + kernel.k) / template.width
    if template.cycles < _DIRECT_CYCLES * vectors / target.cores:
        yield template.proposal()

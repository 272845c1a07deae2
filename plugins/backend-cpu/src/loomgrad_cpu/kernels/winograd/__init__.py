"""3×3 convolutions and their gradients by Winograd's method, in tiles of 2×2 results.

A tile takes 16 multiplications for each pair of channels, where the direct sum takes 36. Larger
tiles would take fewer, but lose a digit and mix neighbouring windows: with these, a result depends
on its own window alone, so that zeros stay zeros and equal windows give equal results.
Infinities and NaN are where the direct sum has them: see `extremes`.
"""

from collections.abc import Iterator

from loomgrad.backend import Contraction, Proposal, Target, dtypes, max_volume
from loomgrad_cpu.dot_instructions import unit_for
from loomgrad_cpu.kernels.windows import windows_of
from loomgrad_cpu.kernels.winograd.convolution import Convolution
from loomgrad_cpu.kernels.winograd.weight_gradient import FilterGradient

_DIRECT_CYCLES = 0.7  # that the direct sum takes for each vector of products, with its packing


def winograd(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """One proposal, if the kernel has this form and the estimate says that it pays."""
    if kernel.product.dtype is not dtypes.float32 or unit_for(kernel, target):
        return
    if (windows := windows_of(kernel)) is None or not windows.channels:
        return
    if any((slide.taps, slide.stride) != (3, 1) for slide in (windows.down, windows.across)):
        return
    template = (FilterGradient if windows.sums_positions else Convolution)(kernel, windows, target)
    vectors = max_volume(kernel.ranges + kernel.k) / template.width
    if template.cycles < _DIRECT_CYCLES * vectors / target.cores:
        yield template.proposal()

"""Experimental: kernels for a core with one thread and wide vectors, as a CPU or a DSP has.

These are the parts that such a backend's own kernels are made of.
"""

from loomgrad.kernels.simd.costs import (
    GATHER_CYCLES,
    access_cycles,
    group_count,
    vector_width,
    work_in,
)
from loomgrad.kernels.simd.loops import (
    CACHE_LINE,
    block_length,
    clamped,
    hoist_loads,
    parallel_for,
    prefetch,
    prefetch_ahead,
    vector_count,
)
from loomgrad.kernels.simd.pointwise import vector_map
from loomgrad.kernels.simd.reductions import draft_for
from loomgrad.kernels.simd.sizes import (
    balanced_size,
    choose,
    divide,
    divide_up,
    even_share,
    high_hint,
    largest,
    length_hint,
    low_hint,
    mean_tiles,
    padding_factor,
    smallest,
)

__all__ = [
    "CACHE_LINE",
    "GATHER_CYCLES",
    "access_cycles",
    "balanced_size",
    "block_length",
    "choose",
    "clamped",
    "divide",
    "divide_up",
    "draft_for",
    "even_share",
    "group_count",
    "high_hint",
    "hoist_loads",
    "largest",
    "length_hint",
    "low_hint",
    "mean_tiles",
    "padding_factor",
    "parallel_for",
    "prefetch",
    "prefetch_ahead",
    "smallest",
    "vector_count",
    "vector_map",
    "vector_width",
    "work_in",
]

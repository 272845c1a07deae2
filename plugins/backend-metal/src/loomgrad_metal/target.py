"""The Target of a GPU. Its simdgroup matrices serve the templates for tensor cores."""

from __future__ import annotations

from loomgrad.backend import TRANSCENDENTAL, MatrixUnit, Ops, Target, dtypes

SIMD_WIDTH = 32
BUFFER_SLOTS = 31  # a launch's scalars share one


def _elements(lane: int) -> tuple[tuple[int, int], ...]:
    """Eight lanes hold each 4×4 quarter of a matrix, two neighbours in a row to a lane."""
    quarter, within = divmod(lane, 8)
    row, column = quarter // 2 * 4 + within // 2, quarter % 2 * 4 + within % 2 * 2
    return (row, column), (row, column + 1)


_LAYOUT = tuple(map(_elements, range(SIMD_WIDTH)))
_UNITS = tuple(
    MatrixUnit(f"multiply_{dtype.name}", 8, 8, 8, dtype, dtypes.float32, _LAYOUT, _LAYOUT, _LAYOUT)
    for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32)
)


def target_for(
    apple_silicon: bool, cores: int, max_threads: int, shared_bytes: int, max_buffer_bytes: int
) -> Target:
    """On other GPUs the width of a SIMD group can change from kernel to kernel: none is used."""
    return Target(
        "apple7" if apple_silicon else "mac2",
        native_dtypes=frozenset(dtypes.all) - {dtypes.float64, *dtypes.fp8s},
        emulated_dtypes=frozenset(dtypes.fp8s),
        native_functions=TRANSCENDENTAL - {Ops.SIGMOID, Ops.ERF},
        vector_bytes=16,
        vector_registers=32,
        max_threads=max_threads,
        subgroup_size=SIMD_WIDTH if apple_silicon else 1,
        local_bytes=shared_bytes,
        cores=cores,
        cache_bytes=shared_bytes,
        max_buffers=BUFFER_SLOTS - 1,
        max_buffer_bytes=max_buffer_bytes,
        attention_width=128,
        attention_dropout=True,
        attention_queries=1 if apple_silicon else 2,
        matrix_units=_UNITS if apple_silicon else (),
    )

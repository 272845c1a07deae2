"""One hardware thread of a Hexagon V66, with 128-byte HVX vectors and its VTCM scratchpad."""

from __future__ import annotations

from loomgrad.backend import REQUIRED_DTYPES, Ops, Target, dtypes

TARGET = Target(
    "hexagonv66",
    native_dtypes=REQUIRED_DTYPES | {dtypes.int64, dtypes.uint64},
    emulated_dtypes=frozenset({*dtypes.fp8s, dtypes.float16, dtypes.bfloat16}),
    native_functions=frozenset({Ops.POW, Ops.FMOD}),
    vector_bytes=128,
    vector_registers=32,
    local_bytes=256 << 10,
    cache_bytes=512 << 10,
    max_buffers=128,
    max_buffer_bytes=1 << 30,
    divisible_memory=True,
    prologue_ops=3,
    attention_width=128,
)

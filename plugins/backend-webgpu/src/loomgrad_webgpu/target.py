"""The Target of an adapter."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from loomgrad.backend import REQUIRED_DTYPES, Ops, Target, dtypes

_CORES = {"DiscreteGPU": 64, "IntegratedGPU": 16}  # WebGPU does not tell, so these are typical
_METAL_BUFFERS = 31 - 2  # of Metal's slots, the uniform takes one and wgpu's table of sizes another


@dataclass(frozen=True)
class WebGPUTarget(Target):
    max_iterations: int | None = None
    """How often a thread may go round all its loops together, if the driver would stop it."""
    exact_division: bool = False
    """Whether the driver rounds quotients and square roots correctly, which WGSL does not ask."""
    has_int64: bool = False
    """Whether the adapter has 64-bit integers. If not, the renderer makes them of two words."""
    stores_components: bool = False
    """Whether a store to part of a vector leaves the rest alone, which WGSL does not promise."""
    packs_halves: bool = False
    """Whether `pack2x16float` rounds and overflows as IEEE 754 says, which WGSL does not ask."""


def target_for(
    kind: str,
    limits: Mapping[str, int],
    *,
    api: str = "",
    int64: bool = False,
    unpacks_halves: bool = False,
    packs_halves: bool = False,
    subgroup_size: int = 1,
    max_iterations: int | None = None,
) -> WebGPUTarget:
    """`kind` is the adapter's type, `api` its backend's, and `limits` has WebGPU's names."""
    threads = min(
        limits["max-compute-invocations-per-workgroup"], limits["max-compute-workgroup-size-x"], 256
    )
    nbytes = min(limits["max-storage-buffer-binding-size"], limits["max-buffer-size"], 2**31 - 1)
    local_bytes = limits["max-compute-workgroup-storage-size"]
    buffers = limits["max-storage-buffers-per-shader-stage"]
    # Even where there is an f16, the driver chooses how a cast to it rounds and overflows.
    halves = {dtypes.float16} if unpacks_halves else set()
    return WebGPUTarget(
        "wgsl",
        native_dtypes=REQUIRED_DTYPES | {dtypes.int64, dtypes.uint64} | halves,
        emulated_dtypes=frozenset(each for each in dtypes.floats if each.is_narrow_float) - halves,
        native_functions=frozenset({Ops.SIN, Ops.COS, Ops.POW, Ops.FMOD}),  # in library.wgsl
        vector_bytes=16,
        vector_registers=64,
        max_threads=1 << threads.bit_length() - 1,
        subgroup_size=subgroup_size,
        local_bytes=local_bytes,
        cores=_CORES.get(kind, 4),
        cache_bytes=local_bytes,
        max_buffers=min(buffers, _METAL_BUFFERS if api == "Metal" else 128),
        max_buffer_bytes=nbytes // 256 * 256,
        attention_width=128 if local_bytes >= 32 << 10 else 64,
        attention_dropout=True,
        attention_queries=1 if subgroup_size >= 16 else 2,
        max_iterations=max_iterations,
        exact_division=kind == "CPU",
        has_int64=int64,
        stores_components=api == "Vulkan",  # in SPIR-V, a component has a pointer of its own
        packs_halves=packs_halves,
    )

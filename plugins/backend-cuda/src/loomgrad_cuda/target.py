"""The Target of an architecture, with the fragment layouts of its tensor cores (mma.sync)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from loomgrad.backend import TRANSCENDENTAL, DeviceError, DType, MatrixUnit, Target, dtypes

WARP = 32
_SHARED_KIB = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99}


def _layout(
    count: int, place: Callable[[int, int, int], tuple[int, int]]
) -> tuple[tuple[tuple[int, int], ...], ...]:
    """`place` takes a thread's group of four, its position in that group, and an element."""
    return tuple(tuple(place(*divmod(lane, 4), i) for i in range(count)) for lane in range(WARP))


_ACCUMULATOR = _layout(4, lambda group, t, i: (group + 8 * (i // 2), 2 * t + i % 2))


def _sixteen_bit_unit(operand: DType) -> MatrixUnit:
    a = _layout(8, lambda group, t, i: (group + 8 * (i // 2 % 2), 2 * t + i % 2 + 8 * (i // 4)))
    b = _layout(4, lambda group, t, i: (2 * t + i % 2 + 8 * (i // 2), group))
    name = f"mma_m16n8k16_{operand.name}"
    return MatrixUnit(name, 16, 8, 16, operand, dtypes.float32, a, b, _ACCUMULATOR)


def _wide_unit(name: str, dtype: DType) -> MatrixUnit:
    a = _layout(4, lambda group, t, i: (group + 8 * (i % 2), t + 4 * (i // 2)))
    b = _layout(2, lambda group, t, i: (t + 4 * i, group))
    unit = MatrixUnit(f"mma_m16n8k8_{name}", 16, 8, 8, dtype, dtype, a, b, _ACCUMULATOR)
    return replace(unit, reduced_precision=name == "tf32")


_UNITS = (
    _sixteen_bit_unit(dtypes.float16),
    _sixteen_bit_unit(dtypes.bfloat16),
    _wide_unit("tf32", dtypes.float32),
    _wide_unit("float64", dtypes.float64),
)


def target_for(capability: tuple[int, int], multiprocessors: int, shared_bytes: int) -> Target:
    """`shared_bytes` is the most shared memory that a block can opt in to."""
    return Target(
        f"sm_{capability[0]}{capability[1]}{'a' if capability == (9, 0) else ''}",
        native_dtypes=frozenset(dtypes.all) - frozenset(dtypes.fp8s),
        emulated_dtypes=frozenset(dtypes.fp8s),  # the hardware's casts saturate; ours must not
        native_functions=TRANSCENDENTAL,
        vector_bytes=16,
        vector_registers=64,
        max_threads=1024,
        subgroup_size=WARP,
        groups_can_wait=True,
        barriers_order_globals=True,
        local_bytes=shared_bytes,
        cores=multiprocessors,
        cache_bytes=shared_bytes,
        max_buffers=128,
        divisible_memory=True,
        attention_width=256,
        attention_dropout=True,
        attention_queries=1,
        channels_last=capability >= (8, 0),
        matrix_units=_UNITS if capability >= (8, 0) else (),
        async_copies=capability >= (8, 0),
        loads_matrices=capability >= (8, 0),
        bank_bytes=128,
    )


def as_older(target: Target, capability: tuple[int, int], arch: str) -> Target:
    """With the kernels that an older `arch` gets, if one is named, still compiled for this GPU."""
    if not (arch := arch.strip().lower()):
        return target
    if arch not in _SHARED_KIB or (older := divmod(int(arch[3:]), 10)) > capability:
        raise DeviceError(
            f"LOOM_CUDA_ARCH={arch} is not valid: expected one of {', '.join(_SHARED_KIB)} that is"
            f" no newer than this GPU's {target.arch}"
        )
    shared_bytes = min(_SHARED_KIB[arch] << 10, target.local_bytes)
    return replace(target_for(older, target.cores, shared_bytes), arch=target.arch.rstrip("a"))

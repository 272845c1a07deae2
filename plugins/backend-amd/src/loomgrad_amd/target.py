"""The Target of a chip, with the fragment layouts of its tensor cores (WMMA and MFMA)."""

from __future__ import annotations

import re
from collections.abc import Callable

from loomgrad.backend import TRANSCENDENTAL, DType, MatrixUnit, Ops, Target, dtypes

# Maps a lane's quarter or half of the wave, and one of its elements, to a k or an accumulator row.
_Place = Callable[[int, int], int]


def _unit(name: str, operand: DType, wave: int, share: int, k: _Place, row: _Place) -> MatrixUnit:
    """On every chip, a lane has one row of A and one column of B and C: its number modulo 16."""
    lanes = [divmod(lane, 16) for lane in range(wave)]
    a = tuple(tuple((line, k(part, i)) for i in range(share)) for part, line in lanes)
    b = tuple(tuple(place[::-1] for place in held) for held in a)
    c = tuple(tuple((row(part, i), line) for i in range(256 // wave)) for part, line in lanes)
    depth = a[-1][-1][1] + 1
    return MatrixUnit(f"{name}_{operand.name}", 16, 16, depth, operand, dtypes.float32, a, b, c)


def _runs_of(length: int) -> _Place:
    return lambda part, i: part * length + i


def _units(chip: str) -> list[MatrixUnit]:
    narrow = dtypes.float16, dtypes.bfloat16
    if re.fullmatch(r"gfx11[05]\w", chip):  # both halves of the wave hold all of A and B
        whole, alternating = (lambda _, i: i), (lambda part, i: 2 * i + part)
        return [_unit("wmma_gfx11", dtype, 32, 16, whole, alternating) for dtype in narrow]
    if re.fullmatch(r"gfx120\w", chip):
        return [_unit("wmma_gfx12", dtype, 32, 8, _runs_of(8), _runs_of(8)) for dtype in narrow]
    if chip in ("gfx90a", "gfx942", "gfx950"):
        half = "mfma_widened" if chip == "gfx90a" else "mfma"
        units = (half, dtypes.float16, 4), ("mfma", dtypes.bfloat16, 4), ("mfma", dtypes.float32, 1)
        return [_unit(name, dtype, 64, n, _runs_of(n), _runs_of(4)) for name, dtype, n in units]
    return []


def target_for(arch: str, wave: int, multiprocessors: int, shared_bytes: int) -> Target:
    """`arch` is a chip with any features, such as gfx942:sramecc+:xnack-."""
    units = _units(arch.partition(":")[0])
    return Target(
        arch,
        native_dtypes=frozenset(dtypes.all) - frozenset(dtypes.fp8s),
        emulated_dtypes=frozenset(dtypes.fp8s),
        native_functions=TRANSCENDENTAL - {Ops.SIGMOID},
        vector_bytes=16,
        vector_registers=64,
        max_threads=1024,
        subgroup_size=wave,
        barriers_order_globals=True,
        local_bytes=shared_bytes,
        cores=multiprocessors,
        cache_bytes=shared_bytes,
        max_buffers=128,
        divisible_memory=True,
        attention_width=128,
        attention_dropout=True,
        attention_queries=1,
        matrix_units=tuple(unit for unit in units if len(unit.c_layout) == wave),
        bank_bytes=128,
    )

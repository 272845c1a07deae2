"""Tiled GEMM with a software pipeline and split-K, on tensor cores or on plain arithmetic.

Any expression can be an operand: a cast, a transposed view, or a convolution's padded windows,
which makes this an implicit GEMM. The kernel's stores are the fused epilogue.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from loomgrad import tile
from loomgrad.codegen.fragments import matrix_unit_for
from loomgrad.dtype import DType, accumulator_of
from loomgrad.kernels.reductions import reduction_draft
from loomgrad.kernels.split_k import split_contraction
from loomgrad.kernels.workgroups import aligned_width, uncoalesced_cost
from loomgrad.plugin.kernels import Contraction, Ranges
from loomgrad.plugin.programs import Draft, Proposal
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.tile.blocks import simt_threads
from loomgrad.tile.dots import usable_unit
from loomgrad.tile.fused import TilePoint, serial_drafts, workgroup_draft
from loomgrad.tile.local_tiles import CHUNK_BYTES, tile_bytes
from loomgrad.tile.lowering import TooLargeError
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import volume, volume_hint

_LONGEST_K = 1 << 14  # longer ones are split, which also keeps them accurate
_SHORTEST_K = 256
_OUTPUTS_FOR_A_CORE = 2 * 128 * 128  # with fewer at a time, or with fewer threads, a core waits
_THREADS_FOR_A_CORE = 512
_TILE_SIZES = (128, 64, 32, 16)
_ALTERNATIVES = 6
_FEWEST_LINES = 4  # of an operand, with which packing the other one pays


class _Plan(NamedTuple):
    m: int
    n: int
    k: int
    stages: int
    threads: int
    unit: MatrixUnit | None

    def groups(self, kernel: Contraction) -> int:
        """At typical sizes."""
        tiles_m = math.ceil(volume_hint(kernel.m) / self.m)
        return volume_hint(kernel.batch) * tiles_m * math.ceil(volume_hint(kernel.n) / self.n)

    def dtype(self, kernel: Contraction) -> DType:
        return self.unit.operand if self.unit else accumulator_of(kernel.product.dtype)


def _gemm(
    kernel: Contraction, dtype: DType, blocks: Sequence[int | None], stages: int | None = None
) -> None:
    sizes = [TilePoint()(volume(each)) for each in (kernel.batch, kernel.n, kernel.m, kernel.k)]
    m, n, k = blocks
    for matrix, columns, rows in tile.grid(*sizes[:3], blocks=(1, n, m)):
        point = TilePoint().at(kernel.batch, matrix)
        total = tile.zeros(rows, columns, dtype=accumulator_of(dtype))
        for depth in tile.range(sizes[3], block=k, stages=stages):
            a = _operand(point, kernel.a, kernel.m, rows, kernel.k, depth, dtype)
            b = _operand(point, kernel.b, kernel.n, columns, kernel.k, depth, dtype)
            total += a @ b.T
        point = point.at(kernel.m, rows[:, None]).at(kernel.n, columns[None, :])
        point.knowing(kernel.product, total).store(kernel.stores)


def _operand(
    point: TilePoint,
    x: UOp,
    own: Ranges,
    lines: tile.Tile,
    k: Ranges,
    depth: tile.Tile,
    dtype: DType,
) -> tile.Tile:
    """Lines by depth, and read in whichever order coalesces."""
    if _is_along_k(x, own, k):
        return point.at(own, lines[:, None]).at(k, depth[None, :]).load(x, dtype)
    return point.at(k, depth[:, None]).at(own, lines[None, :]).load(x, dtype).T


def _is_along_k(x: UOp, own: Ranges, k: Ranges) -> bool:
    across = uncoalesced_cost([x], own[-1])
    return uncoalesced_cost([x], k[-1]) <= across and (volume_hint(k[-1:]) >= 8 or across > 0)


def _is_copied(x: UOp, own: Ranges, k: Ranges, target: Target) -> bool:
    """Whether its tiles can go to local memory asynchronously, in whole chunks."""
    if not target.async_copies or x.op is not Ops.LOAD:
        return False
    along = (k if _is_along_k(x, own, k) else own)[-1]
    is_whole = aligned_width([x], along, target) * x.dtype.itemsize == CHUNK_BYTES
    return is_whole and along not in x.src[2].ranges


def _draft(kernel: Contraction, plan: _Plan, target: Target) -> Draft:
    body = functools.partial(
        _gemm, kernel, plan.dtype(kernel), (plan.m, plan.n, plan.k), plan.stages
    )
    draft = workgroup_draft(kernel, body, plan.threads, plan.unit, target)
    # Left alone, a compiler may take a few registers too many for two of the largest SIMT tiles.
    operands = (kernel.a, kernel.m), (kernel.b, kernel.n)
    is_tight = not plan.unit and 2 * plan.m * plan.n == _OUTPUTS_FOR_A_CORE
    is_lean = all(_is_copied(*x, kernel.k, target) for x in operands)
    return dataclasses.replace(draft, resident=2) if is_tight and is_lean else draft


def serial_gemm_proposals(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """For one thread with vectors, which packs its blocks into local memory."""
    if min(map(volume_hint, (kernel.m, kernel.n))) >= _FEWEST_LINES:
        body = functools.partial(_gemm, kernel, accumulator_of(kernel.product.dtype), [None] * 3)
        for draft in serial_drafts(kernel, body, target):
            yield Proposal("simd GEMM", (draft,))


def gemm_proposals(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    """For each tile shape, best first: the heuristic's split-K factor, and one alternative."""
    k = volume_hint(kernel.k)
    fewest = k // _LONGEST_K
    offered = matrix_unit_for((kernel.a.dtype, kernel.b.dtype), kernel.product.dtype, target)
    for plan in _plans(kernel, usable_unit(offered), target) or _plans(kernel, None, target):
        at_once = min(_THREADS_FOR_A_CORE // plan.threads, _OUTPUTS_FOR_A_CORE // (plan.m * plan.n))
        capacity = at_once * target.cores // plan.groups(kernel)
        filling, most = min(capacity, k // _SHORTEST_K), 2 * k // _SHORTEST_K
        is_worth_splitting = filling >= 4 or k >= 8 * _SHORTEST_K
        choices = (filling, min(2 * filling, most)) if is_worth_splitting else (1, filling)
        for parts in dict.fromkeys(max(each, fewest, 1) for each in choices):
            with suppress(TooLargeError):
                yield _proposal(kernel, plan, parts, target)


def _proposal(kernel: Contraction, plan: _Plan, parts: int, target: Target) -> Proposal:
    name = f"tensor core GEMM ({plan.unit.name})" if plan.unit else "tiled GEMM"
    if parts == 1:
        return Proposal(name, (_draft(kernel, plan, target),))
    partial, combining = split_contraction(kernel, parts)
    drafts = _draft(partial, plan, target), reduction_draft(combining, target)
    return Proposal(f"split-K {name}", drafts)


def _plans(kernel: Contraction, unit: MatrixUnit | None, target: Target) -> list[_Plan]:
    """Operands that need no registers on their way leave room for deeper steps and larger warps."""
    operands = (kernel.a, kernel.m), (kernel.b, kernel.n)
    is_copied = unit is not None and all(_is_copied(*x, kernel.k, target) for x in operands)
    dtype = unit.operand if unit else accumulator_of(kernel.product.dtype)
    is_deep = is_copied and volume_hint(kernel.k) * dtype.itemsize > 256
    depth = max((128 if is_deep else 64) // dtype.itemsize, unit.k if unit else 1)
    stages, plans = 3 if is_copied else 2, []
    for m, n in ((m, n) for m in _TILE_SIZES for n in _TILE_SIZES if max(m, n) <= 4 * min(m, n)):
        threads = simt_threads(min(m, n), target)
        if unit is not None:
            across = 4 if m * n > 64 * 64 and not is_copied else 2
            threads = min(2, m // unit.m) * min(across, n // unit.n) * target.subgroup_size
        nbytes = sum(tile_bytes(dtype, (x, depth), target if unit else None) for x in (m, n))
        fits = stages * nbytes <= target.local_bytes and 0 < threads <= target.max_threads
        is_held = m * n * kernel.product.dtype.itemsize <= min(1 << 16, 512 * threads)
        if fits and is_held and nbytes <= 4 * threads * target.vector_registers * stages:
            plans.append(_Plan(m, n, depth, stages, threads, unit))

    def estimated_time(plan: _Plan) -> float:
        """A step costs its products and its loads. Split-K makes up for too few workgroups."""
        parts = max(1, volume_hint(kernel.k) // 1024)
        waves = max(plan.groups(kernel) / target.cores, 1 / parts)
        step = plan.m * plan.n + (64 if unit else 16) * (plan.m + plan.n)
        return (math.ceil(waves) if waves > 1 else waves) * step

    return sorted(plans, key=estimated_time)[:_ALTERNATIVES]

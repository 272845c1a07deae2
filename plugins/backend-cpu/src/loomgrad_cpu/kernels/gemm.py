"""Packed GEMM in the manner of GotoBLAS and BLIS, with split-K. Convolutions are implicit GEMMs.

Cache blocks of A and B are packed, and a microkernel multiplies them in registers. The fused
epilogue runs on each strip of results while that is still in the cache. All that it reads and
writes is prefetched between the multiplications, which hides even an optimizer's whole update.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from loomgrad.backend import (
    ELEMENTWISE,
    TRANSCENDENTAL,
    TRUE,
    Builder,
    Contraction,
    Draft,
    Ops,
    Point,
    Proposal,
    Ranges,
    Size,
    Target,
    UOp,
    accesses_in,
    as_index,
    ceil_div,
    exact_quotient,
    kernel_name,
    lanes,
    load,
    split_contraction,
    stride_of,
    tidy,
    toposort,
    upper,
    volume,
    volume_hint,
)
from loomgrad.kernels.simd import (
    CACHE_LINE,
    block_length,
    choose,
    divide,
    divide_up,
    draft_for,
    high_hint,
    largest,
    parallel_for,
    prefetch,
    smallest,
)
from loomgrad_cpu.kernels.amx import AmxMicrokernel
from loomgrad_cpu.kernels.blocking import Blocking, blockings
from loomgrad_cpu.kernels.packing import KBlock, PackedA, PackedB, prepack
from loomgrad_cpu.kernels.vnni import VnniMicrokernel

_MIN_FLOPS_PER_CORE = 1 << 19


def propose_gemm(kernel: Contraction, target: Target) -> Iterator[Proposal]:
    m, n, k, batch = map(volume_hint, (kernel.m, kernel.n, kernel.k, kernel.batch))
    useful = max(1, upper(_useful_cores(kernel)))
    target = dataclasses.replace(target, cores=min(target.cores, useful))
    if batch < target.cores and k >= 4096 and k >= 8 * max(m, n):
        parts, combine = split_contraction(kernel, 2 * target.cores)
        first = _drafts(next(blockings(parts, target)), target)
        yield Proposal("cpu split-k gemm", (*first, draft_for(combine, target)))
    for blocking in blockings(kernel, target):
        yield Proposal("cpu gemm", _drafts(blocking, target))
    if (best := next(blockings(kernel, target))).plan.prepacked:  # its copy may be over a limit
        not_prepacked = best._replace(plan=best.plan._replace(prepacked=False))
        yield Proposal("cpu gemm", _drafts(not_prepacked, target))


def _useful_cores(kernel: Contraction) -> Size:
    return divide(2 * volume(kernel.ranges + kernel.k), _MIN_FLOPS_PER_CORE)


def _drafts(blocking: Blocking, target: Target) -> tuple[Draft, ...]:
    product = _Gemm(blocking, target).build()
    return (prepack(blocking, target), product) if blocking.plan.prepacked else (product,)


def _epilogue_streams(kernel: Contraction, columns: Ranges, target: Target) -> list[UOp]:
    """The epilogue's contiguous accesses that are too large for the cache, as loads to prefetch."""
    found = (
        load(*access.src[:2])
        for access in accesses_in(kernel.stores)
        if high_hint(volume(access.ranges)) * access.src[0].dtype.itemsize > target.cache_bytes // 2
        and all(node.op is not Ops.LOAD for node in access.src[1].toposort())
        and stride_of(access, columns) == 1
    )
    return list(dict.fromkeys(found))


class _Gemm:
    def __init__(self, blocking: Blocking, target: Target) -> None:
        plan, self.tile, self.k_blocking, self.tasks = blocking
        self.kernel, self.columns, self.width = plan.kernel, plan.columns, plan.columns.width
        self.words = plan.words
        kernel, tile, tasks = self.kernel, self.tile, self.tasks
        self.all_tiles = ceil_div(volume(kernel.m), tile.rows)
        self.all_panels = ceil_div(self.columns.vectors, tile.vectors)
        self.all_blocks = divide_up(self.all_panels, tasks.panels)
        self.row_tasks = divide_up(self.all_tiles, tasks.tiles)
        self.count = tidy(self.row_tasks * divide_up(self.all_blocks, tasks.blocks))
        groups = largest(smallest(volume(kernel.batch) * self.count, 32 * target.cores), 1)
        is_shared = as_index(smallest(_useful_cores(kernel), target.cores)) > 1
        self.b = b = Builder(kernel_name(kernel), choose(is_shared, groups, 1))
        self.blocks = as_index(self.k_blocking.blocks)

        self.packed_b = PackedB(b, blocking)
        sum_rows = tile.rows * (upper(tasks.tiles) if self.blocks.vmax > 1 else 1)
        self.row_vectors = upper(tasks.panels) * tile.vectors
        self.sums = b.local(kernel.product.dtype, sum_rows * self.row_vectors * self.width)
        self.a = PackedA(b, blocking, target)
        self.streams = _epilogue_streams(kernel, self.columns.inner, target)
        self.row_lines = math.ceil(tile.vectors * target.vector_bytes / CACHE_LINE)

    def build(self) -> Draft:
        b, tasks = self.b, self.tasks
        if self.blocks.op is not Ops.CONST:  # the epilogue is in a branch, however short k is
            for node in toposort(self.kernel.stores, lambda node: node is not self.kernel.product):
                if node.dtype.is_float and node.op in ELEMENTWISE and not node.ranges:
                    b.emit(node)
        with parallel_for(b, self.kernel.batch, self.count) as (point, task):
            first_block = task.floordiv(self.row_tasks) * tasks.blocks
            with (
                b.loop(block_length(tasks.blocks, self.all_blocks, first_block)) as iteration,
                b.loop(self.blocks) as number,
            ):
                self._multiply_block(
                    point,
                    KBlock.of(self.kernel.k, self.k_blocking, number),
                    first_tile=task.floormod(self.row_tasks) * tasks.tiles,
                    first_panel=(first_block + iteration) * tasks.panels,
                    packs_a=iteration.eq(0),
                )
        return b.finish()

    def _multiply_block(
        self, point: Point, block: KBlock, first_tile: UOp, first_panel: UOp, packs_a: UOp
    ) -> None:
        b, a, rows = self.b, self.a, self.tile.rows
        tiles = block_length(self.tasks.tiles, self.all_tiles, first_tile)
        panels = block_length(self.tasks.panels, self.all_panels, first_panel)
        is_last = block.number.eq(self.blocks - 1)
        packed = self.packed_b.slot(point, block.number, first_panel)
        if not self.packed_b.plan.prepacked:
            self.packed_b.pack(point, block, first_panel, panels)
        with b.loop(ceil_div(tiles, a.strip)) as strip:
            start, slot = strip * a.strip, a.slot(block, strip)
            count = (tiles - start).minimum(a.strip) if a.strip > 1 else as_index(1)
            with b.when(packs_a):
                a.pack(point, block, slot, (first_tile + start) * rows, count)
            with b.loop(count) as within:
                top = (first_tile + start + within) * rows
                sum_row = (start + within) * choose(self.blocks > 1, rows, 0)
                with b.loop(panels) as panel:
                    call = (start + within) * panels + panel
                    ahead = partial(self.packed_b.prefetch_next, point, block, first_panel, call)
                    steps = self._k_loop(point, block, top, first_panel + panel, ahead)
                    corner = as_index(self._start_of_sum(sum_row, panel * self.tile.vectors))
                    if (instruction := self.words.instruction) and instruction.amx_size > 1:
                        amx = AmxMicrokernel(b, instruction, self.tile)
                        with steps as step:
                            a_at = partial(a.amx_operand, slot + within, step)
                            amx.add(a_at, partial(self.packed_b.amx_operand, packed + panel, step))
                        self._accumulate_amx(amx, corner, block)
                    else:
                        microkernel = VnniMicrokernel(b, self.sums.dtype, self.words, *self.tile)
                        with steps as step:
                            factor_at = partial(a.read, point, block, slot + within, top, step)
                            vector_at = partial(self.packed_b.read, packed + panel, step)
                            microkernel.add(factor_at, vector_at)
                        for (row, vector), total in microkernel.items():
                            self._accumulate(total, corner + self._sum_offset(row, vector), block)
                with b.when(is_last):
                    self._epilogue(point, top, sum_row, first_panel)

    @contextmanager
    def _k_loop(
        self, point: Point, block: KBlock, top: UOp, panel: UOp, ahead: Callable[[UOp], None]
    ) -> Iterator[UOp]:
        """The microkernel's loop over a block of k, in chunks with prefetches between them."""
        b, steps = self.b, ceil_div(block.size, self.words.amx_size)
        # At a symbolic size, the last block may be far shorter than the others.
        size = self.k_blocking.size if isinstance(volume(self.kernel.k), int) else block.size
        most = largest(ceil_div(size, self.words.amx_size), 1)
        lines = self.tile.rows * self.row_lines if self.streams else 1
        length = largest(divide_up(most, largest(smallest(lines, divide(size, 16)), 1)), 1)
        if isinstance(share := divide_up(lines, largest(divide_up(most, length), 1)), UOp):
            b.emit(share)  # nothing is hoisted out of a branch
        with b.loop(divide_up(steps, length)) as chunk:
            if self.streams:
                with b.when(block.number.eq(self.blocks - 1)):
                    self._prefetch_results(point, top, panel, chunk, share)
            with b.loop(block_length(length, steps, chunk * length)) as rest:
                yield (step := (chunk * length + rest) * self.words.amx_size)
                ahead(step)

    def _prefetch_results(
        self, point: Point, top: UOp, panel: UOp, chunk: UOp, share: Size
    ) -> None:
        """Prefetches one chunk's `share` of the cache lines that a tile's epilogue will access."""
        lines = self.tile.rows * self.row_lines
        with self.b.loop((lines - chunk * share).minimum(share)) as number:
            line = chunk * share + number
            here = point.at(self.kernel.m, top + line.floordiv(self.row_lines), TRUE)
            vector = line.floormod(self.row_lines) * math.ceil(self.tile.vectors / self.row_lines)
            here = self.columns.at(here, panel * self.tile.vectors + vector, 0, TRUE)
            for access in here.all(self.streams):
                prefetch(self.b, access)

    def _start_of_sum(self, row: Size, vector: Size) -> Size:
        return (row * self.row_vectors + vector) * self.width

    def _sum_offset(self, row: Size, vector: Size) -> UOp:
        return lanes(self.width) + self._start_of_sum(row, vector)

    def _accumulate(self, total: UOp, offset: UOp, block: KBlock) -> None:
        if self.blocks.vmax > 1:
            total += self.b.read(self.sums, offset, block.number > 0)
        self.b.write(self.sums, offset, total)

    def _accumulate_amx(self, amx: AmxMicrokernel, corner: UOp, block: KBlock) -> None:
        b, (rows, vectors), width = self.b, self.tile, self.width
        if self.blocks.vmax == 1:
            amx.store(self.sums, corner, self.row_vectors * width)
            return
        latest = b.local(self.sums.dtype, rows * vectors * width)
        amx.store(latest, as_index(0), vectors * width)
        with b.loop(rows) as row:
            for vector in range(vectors):
                total = b.read(latest, (row * vectors + vector) * width + lanes(width))
                self._accumulate(total, corner + self._sum_offset(row, vector), block)

    def _epilogue(self, point: Point, top: UOp, sum_row: UOp, first_panel: UOp) -> None:
        b, kernel, first_vector = self.b, self.kernel, first_panel * self.tile.vectors
        most = tidy(self.tasks.panels * self.tile.vectors)
        # Unrolling by two hides the latency of a polynomial.
        is_costly = any(node.op in TRANSCENDENTAL for node in kernel.nodes)
        is_even = exact_quotient(most, 2) is not None
        unroll = 2 if is_costly and is_even and not self.columns.outer else 1
        vectors = block_length(most, self.columns.vectors, first_vector)
        with (
            b.loop(block_length(self.tile.rows, volume(kernel.m), top)) as row,
            b.loop(ceil_div(vectors, unroll)) as step,
        ):
            vector, across = step * unroll, lanes(unroll * self.width)
            total = b.read(self.sums, self._start_of_sum(sum_row + row, vector) + across)
            here = point.at(kernel.m, top + row, TRUE).knowing(kernel.product, total)
            here = self.columns.at(here, first_vector + vector, across, TRUE)
            b.store_all(here.all(kernel.stores))

"""Brings the operands of dots into local memory, in a software pipeline where a loop allows.

A plain load is copied asynchronously, some steps ahead, if the target can. Any other expression is
computed into registers one step ahead, and stored to the other half of a double buffer.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from loomgrad.codegen.decompose.access import is_aligned
from loomgrad.codegen.strides import accesses_in
from loomgrad.dtype import DType, dtypes
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.target import Target
from loomgrad.tile.ir import Node
from loomgrad.tile.layouts import Layout, blocked, elements_in, register_of
from loomgrad.tile.local_tiles import CHUNK_BYTES, LocalTile, local_tile
from loomgrad.tile.lowering import Index, Sizes, TooLargeError
from loomgrad.tile.planning import Plan
from loomgrad.tile.workgroup import Workgroup
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div

_COPIED_BYTES = (4, 8, 16)
_TRANSPOSING_THREADS = 4  # along a line that is stored as a column: more would share few banks


class Needs(NamedTuple):
    """What a dot asks of an operand's copy. It holds zeros beyond the operand, up to `sizes`."""

    sizes: tuple[int, int]
    dtype: DType
    is_row_major: bool
    """Otherwise it may follow the order of its source."""
    may_swizzle: bool


class _Copy(NamedTuple):
    """How the threads read an operand. An order is 1 for row-major, and -1 for column-major."""

    stage: Node
    needs: Needs
    layout: Layout
    read_order: int
    kept_order: int
    is_async: bool = False
    words: int = 0
    """The registers that it takes on its way."""
    is_bare: bool = False
    """Whether it is a load with no gate, whose value nothing needs until it is stored."""

    @property
    def key(self) -> object:
        """Equal for operands that can be one copy, as a tile and its transpose can."""
        source, sign = _untransposed(self.stage)
        return source, self.needs.sizes[::sign], self.needs.dtype, sign * self.kept_order


class Staged(NamedTuple):
    tile: LocalTile
    order: int
    buffer: UOp = ZERO

    def offset(self, row: UOp, column: UOp) -> UOp:
        return self.tile.offset(self.buffer, *(row, column)[:: self.order])


def _untransposed(stage: Node) -> tuple[Node, int]:
    source, sign = stage.inputs[0], 1
    while source.kind == "view" and source.arg == (1, 0):
        source, sign = source.inputs[0], -sign
    return source, sign


def _plain_load(value: UOp, width: int) -> UOp | None:
    """`value` as one load that an asynchronous copy can make."""
    value, gate = value.simplify(), TRUE
    while value.op is Ops.WHERE and value.src[2] is value.const_like(0):
        value, gate = value.src[1], gate & value.src[0]
    if value.op is not Ops.LOAD or value.src[0].op is not Ops.GLOBAL:
        return None
    load = value.with_src(*value.src[:2], (value.src[2] & gate).simplify())
    is_whole = bool(load.src[1].shape) == (width > 1) and is_aligned(load)
    return load if is_whole and width * load.dtype.itemsize in _COPIED_BYTES else None


class WorkgroupWithStages(Workgroup):
    def __init__(
        self, kernel: Kernel, plan: Plan, sizes: Sizes, target: Target, threads: int, stages: int
    ) -> None:
        super().__init__(kernel, plan, sizes, target, threads)
        self.stages = stages
        self.staged: dict[Node, Staged] = {}
        self.pipelined: set[Node] = set()
        self._has_unseen_stores = False

    def needs(self, stage: Node) -> Needs:
        raise NotImplementedError

    def operand(self, stage: Node, index: Index) -> UOp:
        return self.exists(stage, index).where(self.compute(stage, index), 0)

    def is_from_registers(self, stage: Node) -> bool:
        return any(x in self.registers and x.axes[1:] for x in self.plan.inlined(stage.inputs[0]))

    def stage(self, stage: Node) -> None:
        """Copies an operand now."""
        copy = self._copy_of(stage)
        self.staged[stage] = staged = self._allocate(copy, 1)
        self.b.barrier()
        for index in self._places(copy):
            self._put(copy, staged, index, self.operand(stage, index))
        self._has_unseen_stores = True

    def await_stages(self) -> None:
        if self._has_unseen_stores:
            self.b.barrier()
        self._has_unseen_stores = False

    def _copy_of(self, stage: Node) -> _Copy:
        b, needs, (source, order) = self.b, self.needs(stage), _untransposed(stage)
        if self.is_from_registers(stage) and len(stage.axes) == 2 and order == 1:
            layout = self.layout_of(stage.axes)
            if all(x.capacity >= size for x, size in zip(layout, needs.sizes, strict=True)):
                return _Copy(stage, needs, layout, 1, 1)
        order *= -1 if source.kind != "evaluate" and self.is_column_major(source) else 1
        kept = 1 if needs.is_row_major else order
        widest = min(self.target.vector_bytes, CHUNK_BYTES) // needs.dtype.itemsize
        width, across = min(max(widest, 1), 8), None if kept == order else _TRANSPOSING_THREADS
        while True:
            layout = blocked(needs.sizes[::order], b.thread, b.threads, width, across)
            width = layout[1].width
            with self.probing(needs.sizes[::order], width) as index:
                value = self.operand(stage, index[::order]).cast(needs.dtype).simplify()
            if width == 1 or all(map(is_aligned, accesses_in([value]))):
                break
            width //= 2
        is_async = self.target.async_copies and kept == order
        is_async = is_async and _plain_load(value, width) is not None
        words = elements_in(layout) // width * ceil_div(width * needs.dtype.itemsize, 4)
        is_bare = value.op is Ops.LOAD and value.src[2] is TRUE
        return _Copy(stage, needs, layout, order, kept, is_async, 0 if is_async else words, is_bare)

    def _allocate(self, copy: _Copy, buffers: int) -> Staged:
        sizes, dtype, _, may_swizzle = copy.needs
        bank_bytes = self.target.bank_bytes if may_swizzle else 0
        tile = local_tile(self.local, dtype, sizes[:: copy.kept_order], buffers, bank_bytes)
        return Staged(tile, copy.kept_order)

    def _places(self, copy: _Copy) -> Iterator[Index]:
        with self.each(copy.layout) as index:
            yield index[:: copy.read_order]

    def _is_own(self, copy: _Copy, index: Index) -> UOp:
        inside = (run.start < size for run, size in zip(index, copy.needs.sizes, strict=True))
        return (self.is_owner(copy.layout) & next(inside) & next(inside)).simplify()

    def _put(self, copy: _Copy, staged: Staged, index: Index, value: UOp) -> None:
        offset, gate = staged.offset(*[x.positions for x in index]), self._is_own(copy, index)
        for run, size in zip(index, copy.needs.sizes, strict=True):
            gate &= TRUE if size % run.width == 0 else run.positions < size
        self.b.write(staged.tile.memory, offset, value.cast(copy.needs.dtype), gate)

    @contextmanager
    def steps(self, loop: Node, count: UOp) -> Iterator[None]:
        was_unseen, stages = self._has_unseen_stores, loop.arg.stages or self.stages
        ahead = self.plan.loadable_ahead(loop) if stages > 1 else []
        with self._pipeline(loop, count, ahead, stages) if ahead else super().steps(loop, count):
            yield
        self._has_unseen_stores |= was_unseen  # there may have been no step

    @contextmanager
    def _pipeline(self, loop: Node, count: UOp, ahead: list[Node], stages: int) -> Iterator[None]:
        """One barrier in a step shows its tiles to all, and frees those of the step before."""
        b = self.b
        self.move(loop, UOp.variable("step", 0, max(int(count.vmax) - 1, 0)))
        wanted = [*map(self._copy_of, ahead)]
        copies = list({each.key: each for each in wanted}.values())
        if sum(each.words for each in copies) > self.target.vector_registers:
            raise TooLargeError(f"the operands of {self.program.name} do not fit the registers")
        buffers = {each.key: stages if each.is_async else 2 for each in copies}
        places = {each.key: self._allocate(each, buffers[each.key]) for each in copies}
        copied = [each for each in copies if each.is_async]
        held = {
            each: b.private(each.needs.dtype, elements_in(each.layout))
            for each in copies
            if not each.is_async
        }

        def place(copy: _Copy, step: UOp) -> Staged:
            return Staged(places[copy.key].tile, copy.kept_order, step.floormod(buffers[copy.key]))

        def move(step: UOp) -> UOp:
            """To a step that exists, so that the bounds of its positions hold."""
            self.move(loop, step.minimum(count - 1).maximum(0).simplify())
            return (step < count).simplify()

        def start_copies(step: UOp) -> None:
            exists = move(step)
            for copy in copied:
                self._start_copy(copy, place(copy, step), exists)
            b.effect(Ops.COPY_COMMIT, dtypes.void)

        def load_registers(step: UOp, may_repeat: bool = False) -> None:
            """A branch keeps loads early, but would also wait for those that it computes with."""
            exists = move(step)
            with b.when(TRUE if may_repeat and not all(x.is_bare for x in held) else exists):
                for copy, memory in held.items():
                    for index in self._places(copy):
                        value = self.operand(copy.stage, index).cast(memory.dtype)
                        b.write(memory, register_of(copy.layout, index[:: copy.read_order]), value)

        b.barrier()
        if copied:
            with b.loop(stages - 1, unroll=True) as step:
                start_copies(step)
        if held:
            load_registers(as_index(0))
        with b.loop(count) as step:
            self.end_statement()
            for copy, memory in held.items():
                for index in self._places(copy):
                    value = b.read(memory, register_of(copy.layout, index[:: copy.read_order]))
                    self._put(copy, place(copy, step), index, value)
            if copied:
                b.effect(Ops.COPY_WAIT, dtypes.void, arg=stages - 2)
            b.barrier()
            self._has_unseen_stores = False
            if copied:
                start_copies(step + (stages - 1))
            if held:
                load_registers(step + 1, may_repeat=True)
            self.move(loop, step)
            self.staged |= {each.stage: place(each, step) for each in wanted}
            self.pipelined.update(ahead)
            yield
        if copied:
            b.effect(Ops.COPY_WAIT, dtypes.void, arg=0)
        self.spare += [each.tile.memory for each in places.values()]

    def _start_copy(self, copy: _Copy, staged: Staged, gate: UOp) -> None:
        for index in self._places(copy):
            width = math.prod(run.width for run in index)
            value = gate.where(self.operand(copy.stage, index).cast(copy.needs.dtype), 0)
            if (load := _plain_load(value, width)) is None:
                self._put(copy, staged, index, value)
                continue
            memory, offsets, inside = load.src
            source = offsets.substitute({x: ZERO for x in offsets.toposort() if x.op is Ops.IOTA})
            to = staged.tile.memory, staged.offset(*[run.start for run in index])
            with self.b.when(self._is_own(copy, index)):
                self.b.effect(Ops.COPY_ASYNC, dtypes.void, memory, source, inside, *to, arg=width)

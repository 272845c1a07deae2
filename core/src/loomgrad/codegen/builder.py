"""`Builder`, with which templates write their programs, and helpers for vectors."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Self

from loomgrad.dtype import DType, Scalar, dtypes
from loomgrad.plugin.kernels import FlashAttention, Kernel
from loomgrad.plugin.programs import Draft
from loomgrad.uop.args import Axis, Memory, Shuffle, Size
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, load, store
from loomgrad.uop.scalar import identity_of
from loomgrad.uop.shapes import tidy, upper
from loomgrad.uop.tensors import iota

_FIRST_NUMBER = 1000  # above those of a kernel's own ranges and buffers


def lanes(count: int) -> UOp:
    """The vector 0, 1, ... count - 1. Any expression of it is a vector too."""
    return iota(count) if count > 1 else ZERO


def shuffle(a: UOp, b: UOp, picks: Iterable[int], width: int) -> UOp:
    """The chosen lanes of `a` followed by `b`, each `width` wide. A scalar fills its lanes."""
    return UOp(Ops.SHUFFLE, a.dtype, (a, b), Shuffle(width, tuple(picks)))


def transpose(rows: list[UOp], width: int) -> list[UOp]:
    """Transposes `width` vectors of `width` lanes, by swapping ever larger off-diagonal blocks."""
    block = 1
    while block < width:
        low = [lane + (width - block if lane & block else 0) for lane in range(width)]
        high = [lane + block for lane in low]
        rows = [
            shuffle(rows[at & ~block], rows[at | block], high if at & block else low, width)
            for at in range(width)
        ]
        block *= 2
    return rows


def reduce_lanes(vector: UOp, op: Ops, width: int) -> UOp:
    """Combines `width` lanes pairwise. Their number must be a power of two."""
    while half := width // 2:
        low, high = (shuffle(vector, vector, range(at, at + half), width) for at in (0, half))
        vector, width = low.alu(op, high), half
    return vector


def scan_lanes(vector: UOp, op: Ops, width: int) -> UOp:
    """The inclusive scan of `width` lanes. Their number must be a power of two."""
    identity = vector.const_like(identity_of(op, vector.dtype))
    for distance in (1 << power for power in range(width.bit_length() - 1)):
        earlier = [lane - distance if lane >= distance else width for lane in range(width)]
        vector = vector.alu(op, shuffle(vector, identity, earlier, width))
    return vector


def multiply_add(a: UOp, b: UOp, c: UOp) -> UOp:
    return a.alu(Ops.MULACC, b, c) if a.dtype.is_float else a * b + c


def scratch(
    dtype: DType, size: Size, number: int = 0, prepacked: bool = False, *, steady: bool = False
) -> UOp:
    """Global memory that the functions of one proposal share.

    If `prepacked`, one function fills it from constants alone, and runs only when they change.
    API version 1 calls that `steady`.
    """
    used = size if isinstance(size := tidy(size), UOp) else None
    memory = Memory(_FIRST_NUMBER + number, upper(size), prepacked or steady, used)
    return UOp(Ops.GLOBAL, dtype, (), memory)


def is_constant(operand: UOp) -> bool:
    """Whether it is made of stored values that seldom change, such as a model's weights."""
    given = [node for node in operand.toposort() if node.op in (Ops.GLOBAL, Ops.DEFINE_VAR)]
    return bool(given) and all(node.op is Ops.GLOBAL and node.arg.constant for node in given)


def kernel_name(kernel: Kernel, suffix: str = "") -> str:
    """The kernel's class and sizes, as an identifier."""
    reduced = next((node.src[1:] for node in kernel.nodes if node.op is Ops.REDUCE), ())
    keys = (kernel.keys,) if isinstance(kernel, FlashAttention) else ()
    axes = dict.fromkeys(kernel.ranges + keys + reduced)
    sizes = [str(size) if isinstance(size := extent(axis), int) else "n" for axis in axes] or ["1"]
    return "_".join([type(kernel).__name__.lower(), *sizes, *filter(None, [suffix])])


class Builder:
    """Collects statements in order. Expressions need no statement: they are placed where used.

    If `groups` is symbolic, `self.groups` is its bound, and only the first `self.active` run.
    """

    def __init__(self, name: str, groups: Size = 1, threads: int = 1) -> None:
        self.active, groups = tidy(groups), upper(tidy(groups))
        self.name, self.groups, self.threads = name, groups, threads
        self.group = UOp(Ops.GROUP_ID, dtypes.index, (), groups) if groups > 1 else ZERO
        self.thread = UOp(Ops.THREAD_ID, dtypes.index, (), threads) if threads > 1 else ZERO
        self._statements: list[UOp] = []
        self._numbers = itertools.count(_FIRST_NUMBER)

    def finish(self) -> Draft:
        if isinstance(self.active, int):
            return Draft(self.name, tuple(self._statements), self.groups, self.threads)
        body, self._statements = self._statements, []
        with self.when(self.group < self.active):  # a runtime is free to launch them all
            self._statements += body
        active = self.active if len(self._statements) > len(body) else None
        return Draft(self.name, tuple(self._statements), self.groups, self.threads, active)

    @property
    def place(self) -> int:
        return len(self._statements)

    @contextmanager
    def back_at(self, place: int) -> Iterator[None]:
        """The block's statements go to an earlier `place`, such as before the open loops."""
        self._statements, later = self._statements[:place], self._statements[place:]
        yield
        self._statements += later

    def emit(self, node: UOp) -> UOp:
        """Computes `node` here, before the statements that follow."""
        self._statements.append(node)
        return node

    def effect(self, op: Ops, dtype: DType, *src: UOp, arg: object = None) -> UOp:
        """Emits a node that happens here and once, even if an equal one came before."""
        return self.emit(UOp(op, dtype, src, arg, tag=next(self._numbers)))

    @contextmanager
    def loop(self, count: Size, unroll: bool = False) -> Iterator[UOp]:
        """Runs the block `count` times, which may be none."""
        if (count := tidy(count)) == 1:
            yield ZERO
            return
        axis = Axis(next(self._numbers), unroll)
        yield (index := self.emit(UOp(Ops.RANGE, dtypes.index, (as_index(count),), axis)))
        self.emit(UOp(Ops.END, dtypes.void, (index,)))

    @contextmanager
    def when(self, condition: UOp) -> Iterator[None]:
        if (condition := condition.simplify()) is TRUE:
            yield
            return
        branch = self.effect(Ops.IF, dtypes.void, condition)
        yield
        self.emit(UOp(Ops.END, dtypes.void, (branch,)))

    def local(self, dtype: DType, size: int) -> UOp:
        return UOp(Ops.LOCAL, dtype, (), Memory(next(self._numbers), size))

    def private(self, dtype: DType, size: int) -> UOp:
        return UOp(Ops.PRIVATE, dtype, (), Memory(next(self._numbers), size))

    def read(self, memory: UOp, offset: Size, gate: UOp = TRUE) -> UOp:
        """What `memory` holds now. Unlike a kernel's own loads, this is never moved or shared."""
        return self.effect(Ops.LOAD, memory.dtype, *load(memory, offset, gate).src)

    def write(self, memory: UOp, offset: Size, value: UOp, gate: UOp = TRUE) -> None:
        self.effect(Ops.STORE, dtypes.void, *store(memory, offset, value, gate).src)

    def store_all(self, stores: Iterable[UOp]) -> None:
        """Performs a kernel's stores at one point; any of them may replace what another reads."""
        ready = [(each.src, self.emit(each.src[3])) for each in stores]
        for (memory, offset, gate, _), value in ready:
            self.write(memory, offset, value, gate)

    def barrier(self) -> None:
        self.effect(Ops.BARRIER, dtypes.void)

    def register(self, dtype: DType, initial: Scalar, width: int = 1) -> Register:
        register = Register(self, self.private(dtype, width))
        register.set(UOp.const(dtype, initial))
        return register

    def accumulator(self, reduction: UOp, width: int = 1) -> Accumulator:
        """A register that starts and combines as this REDUCE or PREFIX does."""
        return Accumulator(self, self.private(reduction.dtype, width), reduction.arg).clear()


@dataclass
class Register:
    """A variable of one thread."""

    builder: Builder
    memory: UOp

    def get(self) -> UOp:
        return self.builder.read(self.memory, lanes(self.memory.arg.size))

    def set(self, value: UOp) -> None:
        self.builder.write(self.memory, lanes(self.memory.arg.size), value)


@dataclass
class Accumulator(Register):
    op: Ops

    @property
    def identity(self) -> UOp:
        return self.memory.const_like(identity_of(self.op, self.memory.dtype))

    def clear(self) -> Self:
        self.set(self.identity)
        return self

    def fresh(self) -> Self:
        """A new register like this one, set to its op's identity."""
        memory = self.builder.private(self.memory.dtype, self.memory.arg.size)
        return replace(self, memory=memory).clear()

    def absorb(self, other: Self) -> None:
        self.take(other.get())

    def take(self, value: UOp, gate: UOp = TRUE) -> None:
        if gate is TRUE and (self.op, value.op) == (Ops.ADD, Ops.MUL):
            self.set(multiply_add(value.src[0], value.src[1], self.get()))
        else:
            self.set(self.get().alu(self.op, gate.where(value, self.identity)))

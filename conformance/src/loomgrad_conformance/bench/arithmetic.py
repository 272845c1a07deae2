"""The ceilings of arithmetic: independent chains of multiply-adds, which never leave registers.

Operands come from memory, so nothing folds. They are small whole numbers, so each chain counts its
own steps exactly, and a loop that was cut short gives a wrong result.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from loomgrad import Device
from loomgrad.backend import (
    Builder,
    DType,
    MatrixUnit,
    Ops,
    UOp,
    dtypes,
    lanes,
    multiply_add,
    scratch,
)
from loomgrad_conformance.bench.probes import Probe, highest, threads_of, widths_of
from loomgrad_conformance.bench.results import Ceiling
from loomgrad_conformance.bench.timing import Timer, power_of_two_below
from loomgrad_conformance.reference.tape import Values

_UNROLLED, _LONG_ENOUGH, _MOST_STEPS = 4, 1024, 4096
_LARGEST_OUTPUT = 32 << 20


class _Instruction(NamedTuple):
    """`apply(b, x, y, total)` adds `increment` to a total. Arrays have a row for each thread."""

    name: str
    apply: Callable[[Builder, UOp, UOp, UOp], UOp]
    operand: DType
    accumulator: DType
    x: Values
    y: Values
    increment: Values
    flops: int
    """Of a whole workgroup."""


def _multiply_add(dtype: DType, width: int, is_fused: bool) -> _Instruction:
    """Where there is no fused instruction, a MULACC may be a slow library call."""

    def apply(_: Builder, x: UOp, y: UOp, total: UOp) -> UOp:
        # The total is a factor, since x * y would be computed only once.
        return multiply_add(total, x, y) if is_fused else total * x + y

    ones = np.ones((threads_of(Device.default.target), width), int)
    name = "MULACC" if is_fused else "MUL and ADD"
    return _Instruction(name, apply, dtype, dtype, ones, ones, ones, 2 * ones.size)


def _matrix_product(unit: MatrixUnit) -> _Instruction:
    def apply(b: Builder, *operands: UOp) -> UOp:
        return b.effect(Ops.MMA, unit.accumulator, *operands, arg=unit)

    def dealt(matrix: Values, layout: object) -> Values:
        rows, columns = np.moveaxis(np.array(layout), -1, 0)
        return np.tile(matrix[rows, columns], (subgroups, 1))

    target, random = Device.default.target, np.random.default_rng(0)
    subgroups = max(threads_of(target) // target.subgroup_size, 1)
    a, b = random.integers(0, 2, (unit.m, unit.k)), random.integers(0, 2, (unit.k, unit.n))
    shares = dealt(a, unit.a_layout), dealt(b, unit.b_layout), dealt(a @ b, unit.c_layout)
    flops = 2 * unit.m * unit.n * unit.k * subgroups
    return _Instruction("MMA", apply, unit.operand, unit.accumulator, *shares, flops)


def _steps(instruction: _Instruction) -> int:
    """The most with which a total is still exact."""
    dtype = instruction.accumulator
    largest = 2**dtype.mantissa_bits if dtype.is_float else dtype.max // 2
    return power_of_two_below(min(largest // instruction.increment.max(), _MOST_STEPS))


def _chains(instruction: _Instruction, count: int, groups: int, work: int) -> Probe:
    """`work` makes the chains longer, and then the workgroups more."""
    name, apply, operand, accumulator, x, y, increment, flops = instruction
    steps, (threads, width) = min(work, _steps(instruction)), increment.shape
    groups, unrolled = groups * (work // steps), min(steps, _UNROLLED)
    starts = np.arange(increment.size).reshape(threads, width) % 7
    wide = dtypes.float32 if accumulator.is_float else dtypes.int32
    output = scratch(wide, groups * increment.size, 0)
    xs, ys = scratch(operand, x.size, 1), scratch(operand, y.size, 2)
    firsts = scratch(accumulator, starts.size, 3)
    b = Builder("multiplying", groups, threads)

    def share(row: UOp, size: int) -> UOp:
        return row * size + lanes(size)

    factors = b.read(xs, share(b.thread, x.shape[1])), b.read(ys, share(b.thread, y.shape[1]))
    totals = [b.register(accumulator, 0, width) for _ in range(count)]
    for number, total in enumerate(totals):  # apart, or a compiler would keep only one chain
        total.set(b.read(firsts, share(b.thread, width)) + number)
    with b.loop(steps // unrolled):
        for total in totals * unrolled:
            total.set(apply(b, *factors, total.get()))
    together = functools.reduce(operator.add, (total.get().cast(wide) for total in totals))
    b.write(output, share(b.group * threads + b.thread, width), together)
    sums = count * (starts + steps * increment) + sum(range(count))
    expected = np.broadcast_to(sums, (groups, threads, width))
    description, inputs = (
        f"{name}, threads {threads}, lanes {width}, chains {count}",
        {xs: x, ys: y, firsts: starts},
    )
    return Probe(description, flops * count * steps * groups, b, inputs, output, expected)


def _rate(
    instruction: _Instruction, count: int, output_bytes: int, timer: Timer
) -> tuple[float, str]:
    most = max(output_bytes // (4 * instruction.increment.size), 1)
    groups = min(4 * Device.default.target.cores, most)
    chains = functools.partial(_chains, instruction, count, groups)
    work = timer.grown(
        1, _steps(instruction) * (most // groups), lambda work: chains(work).seconds(timer.rough)
    )
    # Brief launches are seldom interrupted, but setting the chains up must stay a small part.
    probe = chains(max(work // timer.spare_factor, min(work, _LONG_ENOUGH)))
    return probe.amount / probe.seconds(timer.best), probe.description


def arithmetic_ceilings(buffer_bytes: int, timer: Timer) -> Iterator[Ceiling]:
    """Named after a dtype, or after a matrix unit."""
    target = Device.default.target
    # Enough chains hide an instruction's latency, and too many spill. Threads hide it too.
    counts = (
        (4, 8) if target.has_workgroups else (max(min(target.vector_registers * 3 // 4, 24), 1),)
    )
    kinds = {
        dtype.name: [
            _multiply_add(dtype, width, is_fused)
            for width in widths_of(target)
            for is_fused in (True, False)
        ]
        for dtype in (dtypes.float32, dtypes.float16)
        if dtype in target.native_dtypes
    }
    kinds |= {unit.name: [_matrix_product(unit)] for unit in target.matrix_units}
    for name, instructions in kinds.items():
        ways = itertools.product(instructions, counts)
        yield highest(
            name, "FLOP", (_rate(*way, min(buffer_bytes, _LARGEST_OUTPUT), timer) for way in ways)
        )

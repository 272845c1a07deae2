"""Memory, launches and the limits that the target declares. Every backend must pass these."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator

import numpy as np

from loomgrad import Device, Variable
from loomgrad.backend import Builder, DType, Ops, Target, dtypes, lanes, scratch
from loomgrad_conformance.cases import Case, agree, plain
from loomgrad_conformance.compare import compare, require
from loomgrad_conformance.direct import allocated, check_function, contents
from loomgrad_conformance.inputs import Random, feed, normal, whole
from loomgrad_conformance.reference import Array

_INT = dtypes.int32


def cases(target: Target) -> Iterator[Case]:
    yield from plain("runtime", copies_in_and_out, copy_in_takes_a_snapshot, partial_copies)
    yield from plain("runtime", copy_on_device, launches_run_in_order, copy_in_waits_for_launches)
    yield from plain("runtime", scalar_arguments, most_buffers, timing, empty_tensors)
    yield from plain("runtime", group_and_thread_ids, many_groups, loops_and_branches, long_loop)
    yield from plain("runtime", gated_accesses, vectors)
    yield from plain("runtime", copies_between_devices)
    if target.divisible_memory:
        yield from plain("runtime", parts_of_memory)
    if target.has_workgroups and target.local_bytes:
        yield from plain("runtime", barrier, all_local_memory)
    if target.subgroup_size > 1:
        yield from plain("runtime", subgroup_exchange, partial_subgroup)


def copies_in_and_out(random: Random) -> None:
    for size in (1, 3, 4, 255, 4099, 1 << 20):
        data = random.integers(0, 256, size, np.uint8)
        with allocated(data) as handle:
            compare(f"a copy of {size} bytes", contents(handle, data), data, dtypes.uint8)


def copy_in_takes_a_snapshot(random: Random) -> None:
    data = random.integers(0, 256, 1 << 16, np.uint8)
    with allocated(given := data.copy()) as handle:
        given[:] = 0
        compare("memory whose source changed", contents(handle, data), data, dtypes.uint8)


def partial_copies(random: Random) -> None:
    data, new = random.integers(0, 256, (2, 512), np.uint8)
    with allocated(data) as handle:
        Device.default.allocator.copy_in(handle, new[:100].data)
        compare("the start", contents(handle, new[:7]), new[:7], dtypes.uint8)
        compare("the whole", contents(handle, data), np.r_[new[:100], data[100:]], dtypes.uint8)


def copy_on_device(random: Random) -> None:
    old, new = random.integers(0, 256, (2, 4096), np.uint8)
    with allocated(old) as target, allocated(new) as source:
        Device.default.allocator.copy(target, source, 1028)
        compare("the target", contents(target, old), np.r_[new[:1028], old[1028:]], dtypes.uint8)


def parts_of_memory(random: Random) -> None:
    allocator = Device.default.allocator
    old, new = random.integers(0, 256, (2, 4096), np.uint8)
    with allocated(old) as handle:
        first, last = (allocator.part(handle, offset, 1024) for offset in (1024, 3072))
        allocator.copy_in(first, new[:1024].data)
        allocator.copy(last, first, 1024)
        compare("a part", contents(last, new[:1024]), new[:1024], dtypes.uint8)
        expected = np.r_[old[:1024], new[:1024], old[2048:3072], new[:1024]]
        compare("the whole", contents(handle, old), expected, dtypes.uint8)


def copies_between_devices(random: Random) -> None:
    """Each source is overwritten as soon as it is copied. With no peer, the copy is local."""
    here, values = Device.default, whole(20011)(random, _INT)
    backend = here.name.partition(":")[0]
    present = [info for info in here.hooks.loomgrad_devices() for _ in range(info.partitions)]
    peers = (at for at, info in enumerate(present) if info.priority == here.info.priority)
    peer = next((at for at in peers if at != here.index), here.index)
    x, copies = feed(values), []
    for _ in range(4):
        copies.append(x.to(f"{backend}:{peer}").realize())
        x.assign(x + 1).realize()
    agree([each.to(here.name) for each in copies], [Array.of(values + n) for n in range(4)])


def launches_run_in_order(random: Random) -> None:
    values = whole(4099)(random, _INT)
    x = feed(values)
    for _ in range(50):
        x, values = (x.flip(0) * 3 + 1).realize(), values[::-1] * 3 + 1
    agree(x, Array.of(values))


def copy_in_waits_for_launches(random: Random) -> None:
    """Each input's memory is freed, and filled with the next input, before anything is read."""
    inputs = whole(8, 20011)(random, _INT)
    agree([(feed(x) + 1).realize() for x in inputs], [Array.of(x + 1) for x in inputs])


def scalar_arguments(random: Random) -> None:
    """A literal that keeps changing becomes an argument of the launch, as a variable is."""
    numbers, floats = whole(9)(random, _INT), whole(9)(random, dtypes.float32)
    for step in range(6):
        shift = Variable("shift", -(2**30), 2**30).bind(value := (step - 3) * 2**28)
        got = feed(numbers) * (step - 7) + shift, feed(floats) * (step + 2.5)
        expected = numbers * (step - 7) + value, floats * np.float32(step + 2.5)
        agree(got, [Array.of(each) for each in expected])


def most_buffers(random: Random) -> None:
    count = min(Device.default.target.max_buffers, 64)
    output, *inputs = (scratch(_INT, 1, number) for number in range(count))
    values = whole(len(inputs), 1, high=1000)(random, _INT)
    b = Builder("most_buffers")
    b.write(output, 0, functools.reduce(operator.add, (b.read(each, 0) for each in inputs)))
    check_function(b, dict(zip(inputs, values, strict=True)), output, values.sum(0))


def timing(random: Random) -> None:
    x = feed(normal(1000)(random, dtypes.float32)) + 1
    seconds = Device.default.runtime.time(x.realize)
    require(0 <= seconds < math.inf, f"a launch took {seconds} seconds")


def empty_tensors(random: Random) -> None:
    values = np.zeros((0, 3), np.float32)
    x, expected = feed(values), Array.of(values)
    agree([x + 1, x.sum(0), x.T @ x], [expected, expected.sum(0), expected.T @ expected])


def _numbered(groups: int, threads: int) -> None:
    output, b = scratch(_INT, groups * threads), Builder("numbered", groups, threads)
    b.write(output, b.group * threads + b.thread, (b.group * 2048 + b.thread).cast(_INT))
    check_function(b, {}, output, np.arange(groups)[:, None] * 2048 + np.arange(threads))


def group_and_thread_ids(random: Random) -> None:
    for threads in {min(37, most := Device.default.target.max_threads), most}:
        _numbered(5, threads)


def many_groups(random: Random) -> None:
    """More than some interfaces allow along one axis."""
    _numbered(70001, 1)


def loops_and_branches(random: Random) -> None:
    """The loops' lengths differ between threads, and may be zero."""
    threads = min(8, Device.default.target.max_threads)
    output, b = scratch(_INT, 3 * threads), Builder("branching", 3, threads)
    position, total = b.group * threads + b.thread, b.register(_INT, 0)
    with b.loop(position) as i, b.when((i & 1).eq(0)), b.loop(i + 1) as j:
        total.set(total.get() + j.cast(_INT))
    b.write(output, position, total.get())
    sums = [sum(i * (i + 1) // 2 for i in range(0, end, 2)) for end in range(3 * threads)]
    check_function(b, {}, output, np.array(sums))


def long_loop(random: Random) -> None:
    """Some drivers silently stop a loop after 65,535 turns: that must not give a wrong sum."""
    values = whole(70001, low=0)(random, _INT)
    agree(feed(values).cumsum(0)[-1], Array.of(values).sum())


def gated_accesses(random: Random) -> None:
    """A closed gate leaves memory alone, even where the offset is a valid one."""
    values = whole(16, low=1, high=99)(random, _INT)
    output, source, b = scratch(_INT, 16), scratch(_INT, 16, 1), Builder("gated", 16)
    is_odd = (b.read(source, b.group) & 1).eq(1)
    b.write(output, b.group, b.read(source, 15 - b.group, is_odd) + 1, b.group < 11)
    expected = np.where(np.arange(16) < 11, np.where(values & 1, values[::-1], 0) + 1, -1)
    check_function(b, {source: values, output: np.full(16, -1)}, output, expected)


def vectors(random: Random) -> None:
    """Aligned, shifted, strided, gathered and masked accesses at the declared width."""
    width = max(1, Device.default.target.vector_bytes // 4)
    values = whole(8 * width, low=0, high=8 * width)(random, _INT)
    output, source = scratch(_INT, 2 * width), scratch(_INT, 8 * width, 1)
    b = Builder("vectors", 2)
    at, positions = b.group * width + lanes(width), np.arange(2 * width)
    first = b.read(source, at)
    total = first + b.read(source, at + 1) * 3 + b.read(source, at * 3, at < width + 1) * 5
    b.write(output, at, total + b.read(source, first.cast(dtypes.index)), at < 2 * width - 1)
    expected = values[positions] + values[positions + 1] * 3 + values[values[positions]]
    expected += values[positions * 3] * 5 * (positions < width + 1)
    check_function(b, {source: values}, output, expected * (positions < 2 * width - 1))


def barrier(random: Random) -> None:
    threads = min(Device.default.target.max_threads, Device.default.target.local_bytes // 4, 256)
    values = whole(3, threads, high=99)(random, _INT)
    output, source = scratch(_INT, values.size), scratch(_INT, values.size, 1)
    b = Builder("reversing", 3, threads)
    shared, mine = b.local(_INT, threads), b.register(_INT, 0)
    with b.loop(5) as turn:
        given = b.read(source, b.group * threads + b.thread) * (turn.cast(_INT) + 1)
        b.write(shared, b.thread, given)
        b.barrier()
        mine.set(mine.get() + b.read(shared, threads - 1 - b.thread))
        b.barrier()
    b.write(output, b.group * threads + b.thread, mine.get())
    check_function(b, {source: values}, output, values[:, ::-1] * 15)


def all_local_memory(random: Random) -> None:
    """Two arrays fill the declared size, and neither they nor the workgroups overlap."""
    target = Device.default.target
    threads = min(target.max_threads, 16)
    rows = target.local_bytes // (8 * 16)
    output, b = scratch(_INT, 2 * threads), Builder("filling", 2, threads)
    up, down = b.local(_INT, rows * 16), b.local(_INT, rows * 16)
    total = b.register(_INT, 0)
    with b.loop(rows) as row:
        b.write(up, row * 16 + b.thread, (row + b.thread + b.group).cast(_INT))
        b.write(down, row * 16 + b.thread, (row * -3).cast(_INT))
    b.barrier()
    with b.loop(rows) as row:
        at = row * 16 + threads - 1 - b.thread
        total.set(total.get() + b.read(up, at) + b.read(down, at))
    b.write(output, b.group * threads + b.thread, total.get())
    expected = rows * (np.arange(2)[:, None] + np.arange(threads)[::-1] - (rows - 1))
    check_function(b, {}, output, expected)


def subgroup_exchange(random: Random) -> None:
    target = Device.default.target
    for dtype in filter(target.supports, (_INT, dtypes.float32, dtypes.int64, dtypes.float64)):
        _exchange(random, dtype, min(2 * target.subgroup_size, target.max_threads))


def partial_subgroup(random: Random) -> None:
    """A workgroup may end part of the way through a subgroup."""
    _exchange(random, _INT, max(2, Device.default.target.subgroup_size // 4))


def _exchange(random: Random, dtype: DType, threads: int) -> None:
    span = min(threads, Device.default.target.subgroup_size)
    masks = [1 << bit for bit in range(span.bit_length() - 1)]
    values = random.integers(1 << 23, size=threads) << 7 * (dtype.itemsize - 4)
    output, source = scratch(dtype, len(masks) * threads), scratch(dtype, threads, 1)
    b = Builder("exchanging", 1, threads)
    mine = b.read(source, b.thread)
    for row, mask in enumerate(masks):
        b.write(output, row * threads + b.thread, b.effect(Ops.SUBGROUP_XOR, dtype, mine, arg=mask))
    expected = np.stack([values[np.arange(threads) ^ mask] for mask in masks])
    check_function(b, {source: values}, output, expected)

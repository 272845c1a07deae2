"""Format 1 laid a symbolic size out by its bound. Its tensors and recordings become dense."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from loomgrad.dtype import DType
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.steps import Launch, Schedule
from loomgrad.runtime.buffer import Buffer
from loomgrad.runtime.shards import AnyBuffer, Shards
from loomgrad.uop.args import Memory, Shape
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.indexing import fresh_index, ranges_in
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import load, ravel, store
from loomgrad.uop.shapes import capacity, tidy, upper, with_size
from loomgrad.uop.simplify import bound_value


def shape_of_part(shape: Shape, devices: int, axis: int | None) -> Shape:
    return shape if axis is None else with_size(shape, axis, upper(shape[axis]) // devices)


def dense_buffer(buffer: AnyBuffer, dtype: DType, shape: Shape) -> AnyBuffer:
    if isinstance(buffer, Shards):
        part = shape_of_part(shape, *buffer.sharding[:2])
        return Shards([_dense(each, dtype, part) for each in buffer.parts], buffer.sharding)
    return _dense(buffer, dtype, shape)


def _dense(buffer: Buffer, dtype: DType, shape: Shape) -> Buffer:
    padded = buffer.to_array(tuple(map(upper, shape)), np.dtype(f"V{dtype.itemsize}"))
    return Buffer.from_array(buffer.device, padded[tuple(slice(bound_value(n)) for n in shape)])


class Padded(NamedTuple):
    """The buffer of an input or an output whose shape is symbolic."""

    slot: int
    dtype: DType
    shape: Shape


def with_dense_ends(schedule: Schedule, ends: list[Padded], slots: Mapping[UOp, int]) -> Schedule:
    """Its kernels get padded copies. `slots` are those of the variables among the scalars."""
    buffers = [*schedule.buffers, *[schedule.buffers[each.slot] for each in ends]]
    copies = {each.slot: at for at, each in enumerate(ends, len(schedule.buffers))}

    def copied(end: Padded, is_dense: bool) -> Launch:
        binds = [x for x in toposort(map(as_index, end.shape)) if x.op is Ops.BIND]
        given = {x: x.src[0].replace(tag=slots[x]) if x in slots else x.src[1] for x in binds}
        shape = tuple(tidy(as_index(size).substitute(given)) for size in end.shape)
        index, bounds = fresh_index(shape, 0), tuple(map(upper, end.shape))
        target, source = (
            UOp(Ops.GLOBAL, end.dtype, (), Memory(n, capacity(bounds))) for n in (0, 1)
        )
        offsets = [ravel(index, shape), ravel(index, bounds)][:: 1 if is_dense else -1]
        kernel = Kernel(ranges_in(index), (store(target, offsets[0], load(source, offsets[1])),))
        pair = (end.slot, copies[end.slot])[:: 1 if is_dense else -1]
        return Launch(
            kernel, buffers[end.slot].device, pair, tuple(x.tag for x in kernel.variables)
        )

    steps = [
        *[copied(each, False) for each in ends if each.slot < schedule.inputs],
        *[
            x._replace(buffers=tuple(copies.get(at, at) for at in x.buffers))
            for x in schedule.steps
        ],
        *[copied(each, True) for each in ends if each.slot in schedule.outputs],
    ]
    return dataclasses.replace(schedule, buffers=tuple(buffers), steps=tuple(steps))

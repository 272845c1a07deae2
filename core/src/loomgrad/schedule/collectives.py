"""Collectives, built from ordinary copies and kernels. A value has a part on each device."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from loomgrad.uop import tensors
from loomgrad.uop.args import Size, Slice
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import capacity, upper, with_size

_RING_BYTES = 1 << 18  # below this, the steps of a ring cost more than its smaller traffic saves


def narrow(x: UOp, axis: int, start: Size, size: Size) -> UOp:
    slices = [Slice(0, whole) for whole in x.shape]
    slices[axis] = Slice(start, size)
    return tensors.shrink(x, slices)


def share(x: UOp, axis: int, number: int, devices: int) -> UOp:
    size = upper(x.shape[axis]) // devices
    return narrow(x, axis, number * size, size)


def join(parts: Sequence[UOp], axis: int, device: str) -> UOp:
    """The parts concatenated on `device`."""
    shape = with_size(parts[0].shape, axis, sum(upper(part.shape[axis]) for part in parts))
    blank = tensors.empty(shape, parts[0].dtype)
    whole, start = tensors.to_device(blank, device), 0
    for part in parts:
        region = narrow(blank, axis, start, part.shape[axis])
        whole = tensors.update(whole, region, tensors.to_device(part, device))
        start += upper(part.shape[axis])
    return whole


def all_reduce(parts: Sequence[UOp], op: Ops, devices: Sequence[str]) -> list[UOp]:
    """The parts combined. Every device gets the same bits, so that replicas never drift."""
    shape = parts[0].shape
    large = capacity(shape) * parts[0].dtype.itemsize >= _RING_BYTES
    if large and len(devices) > 2 and all(isinstance(size, int) for size in shape):
        return [tensors.reshape(each, shape) for each in _ring(parts, op, devices)]
    return [
        functools.reduce(lambda a, b: a.alu(op, b), [tensors.to_device(x, device) for x in parts])
        for device in devices
    ]


def _ring(parts: Sequence[UOp], op: Ops, devices: Sequence[str]) -> list[UOp]:
    """Ring all-reduce: a reduce-scatter of n chunks, and then an all-gather."""
    count, size = len(devices), capacity(parts[0].shape)
    flat = [tensors.reshape(part, (size,)) for part in parts]
    held: list[list[UOp]] = [[] for _ in devices]
    for first in range(count):
        start, stop = size * first // count, size * (first + 1) // count
        chunk = narrow(flat[first], 0, start, stop - start)
        for step in range(1, 2 * count - 1):
            at = (first + step) % count
            chunk = tensors.to_device(chunk, devices[at])
            if step < count:
                chunk = chunk.alu(op, narrow(flat[at], 0, start, stop - start))
            if step >= count - 1:
                held[at].append(chunk)
    return [join(chunks, 0, device) for chunks, device in zip(held, devices, strict=True)]

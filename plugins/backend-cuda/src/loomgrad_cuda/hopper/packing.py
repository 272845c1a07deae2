"""Copies operands whose strides the copy engine refuses, where the product repays that."""

from __future__ import annotations

import dataclasses

from loomgrad.backend import (
    Builder,
    Contraction,
    Draft,
    Point,
    Ranges,
    Strided,
    UOp,
    as_index,
    extent,
    kernel_name,
    lanes,
    load,
    max_volume,
    scratch,
)
from loomgrad_cuda.hopper.operands import DEPTH, operand_of

_FEWEST_USES = 512  # of each element
_FEWEST_PRODUCTS = 1 << 30  # under this, the copy's launch costs more than it saves
_THREADS, _VECTOR = 256, 8


def pack_operands(kernel: Contraction) -> tuple[Contraction, list[Draft]]:
    """The contraction as it is after the copies, and the functions that make them."""
    if max_volume(kernel.ranges + kernel.k) < _FEWEST_PRODUCTS:
        return kernel, []
    packed = {}
    drafts: list[Draft] = []
    for node, own, other in ((kernel.a, kernel.m, kernel.n), (kernel.b, kernel.n, kernel.m)):
        access = Strided.of(node)
        if (
            access is not None
            and operand_of(node, own, kernel.k) is None
            and max_volume(other) >= _FEWEST_USES
            and max_volume(node.ranges) <= access.buffer.arg.size  # windows would be copied often
        ):
            along_k = abs(access.strides.get(kernel.k[-1], 0)) < abs(access.strides[own[-1]])
            across, line = (own, kernel.k) if along_k else (kernel.k, own)
            name = kernel_name(kernel, f"pack{len(drafts)}")
            packed[node], draft = _pack(name, node, kernel.batch + across, line, len(drafts))
            drafts.append(draft)
    parts = UOp.sink(kernel.a, kernel.b, kernel.product, *kernel.stores).substitute(packed).src
    a, b, product = parts[:3]
    return dataclasses.replace(kernel, a=a, b=b, product=product, stores=parts[3:]), drafts


def _pack(name: str, node: UOp, across: Ranges, line: Ranges, number: int) -> tuple[UOp, Draft]:
    """A load from a copy whose lines start at multiples of 128 bytes, and the function for it."""
    vectors = -(-max_volume(line) // DEPTH) * DEPTH // _VECTOR
    count = max_volume(across) * vectors
    memory = scratch(node.dtype, count * _VECTOR, number)
    b = Builder(name, -(-count // _THREADS), _THREADS)
    index = b.group * _THREADS + b.thread
    point = Point().at(across, index.floordiv(vectors))
    point = point.at(line, index.floormod(vectors) * _VECTOR + lanes(_VECTOR))
    b.write(memory, index * _VECTOR + lanes(_VECTOR), point(node), index < count)
    offset = _position(across) * (vectors * _VECTOR) + _position(line)
    return load(memory, offset.simplify()), b.finish()


def _position(ranges: Ranges) -> UOp:
    position = as_index(0)
    for axis in ranges:
        position = position * extent(axis) + axis
    return position

"""`argsort` on a target without workgroups: an LSD radix sort of each row, which is stable.

For a few leaders, a bound on the last of them first filters the row.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import cast

from loomgrad.codegen.builder import Builder, lanes, reduce_lanes, scratch
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.dtype import DType, dtypes
from loomgrad.kernels.workgroups import clamped
from loomgrad.ops.sorting import radix_key
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import TRUE, ZERO, UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import unravel
from loomgrad.uop.shapes import ceil_div, product, size_hint, upper

_SHORTEST = 128  # elements in a row; a sorting network over many shorter ones is as fast
_LONG = 1 << 16  # from here on a digit has 11 bits, and not 8
_CORES_PER_ROW = 8  # with more, the network wins, since it spreads one row over them all
_BUCKETS_PER_LEADER = 3
_GRAIN_SIZE = 1 << 13  # elements, below which waking a thread does not pay


class _Pairs:
    """A group's keys and positions, in two halves between which the passes alternate."""

    def __init__(self, b: Builder, dtype: DType, length: UOp, bits: int) -> None:
        self.b, self.length, self.bits, self.first = b, length, bits, b.group * 2 * length
        kinds = enumerate((dtype, dtypes.int32))
        self.keys, self.positions = (scratch(x, b.groups * 2 * length, at) for at, x in kinds)

    def sort(self, count: UOp) -> UOp:
        """Sorts the first `count` pairs, and gives the offset of the half in which they end."""
        b, bits, passes = self.b, self.bits, ceil_div(8 * self.keys.dtype.itemsize, self.bits)
        histograms, half = b.private(dtypes.int32, passes << bits), b.register(dtypes.int32, 0)

        def bucket(key: UOp, number: UOp) -> UOp:
            digit = (key >> (number * bits).cast(key.dtype)) & (1 << bits) - 1
            return number * (1 << bits) + digit.cast(dtypes.index)

        def start(which: UOp) -> UOp:
            return self.first + (which & 1).cast(dtypes.index) * self.length

        with b.loop(passes << bits) as each:
            b.write(histograms, each, UOp.const(dtypes.int32, 0))
        with b.loop(count) as at:
            key = b.read(self.keys, self.first + at)
            for each in (bucket(key, as_index(number)) for number in range(passes)):
                b.write(histograms, each, b.read(histograms, each) + 1)
        with b.loop(passes) as number:
            source, target = (start(half.get() + other) for other in (0, 1))
            alike = b.read(histograms, bucket(b.read(self.keys, source, count > 0), number))
            with b.when(alike.cast(dtypes.index) < count):  # or this digit orders nothing
                total = b.register(dtypes.int32, 0)
                with b.loop(1 << bits) as digit:
                    size = b.read(histograms, each := number * (1 << bits) + digit)
                    b.write(histograms, each, total.get())
                    total.set(total.get() + size)
                with b.loop(count) as at:
                    key = b.read(self.keys, source + at)
                    rank = b.read(histograms, each := bucket(key, number))
                    b.write(histograms, each, rank + 1)
                    place = target + clamped(rank, self.length)
                    b.write(self.keys, place, key)
                    b.write(self.positions, place, b.read(self.positions, source + at))
                half.set(half.get() + 1)
        return start(half.get())


def serial_sort_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    (x,), result = kernel.operands, cast(Array, kernel.results[0])
    (*outer, length), count = x.shape, result.shape[-1]
    rows, hint = product(outer), size_hint(length)
    is_few = isinstance(count, int) and 4 * _BUCKETS_PER_LEADER * count <= hint
    is_shared = target.cores > _CORES_PER_ROW * size_hint(rows) and not is_few
    if hint < _SHORTEST or is_shared or upper(length) >> 30:
        return
    groups = min(size_hint(rows), target.cores, size_hint(x.size) // _GRAIN_SIZE)
    b, dtype = Builder("argsort", max(groups, 1)), radix_key(x.node, False)[0].dtype
    width = max(target.vector_bytes // dtype.itemsize, 1)
    pairs = _Pairs(b, dtype, as_index(length), 11 if hint >= _LONG and not is_few else 8)
    with b.loop(ceil_div(rows - b.group, b.groups)) as turn:
        row = unravel(turn * b.groups + b.group, tuple(outer))

        def key_at(position: UOp, gate: UOp) -> UOp:
            element = x.point_at((*row, position), gate)(x.node)
            return gate.where(radix_key(element, kernel.attributes["descending"])[0], dtype.max)

        if is_few:
            kept = _filter(pairs, key_at, width, upper(count))
        else:
            kept = as_index(length)
            for position, gate in _vectors(b, kept, width):
                b.write(pairs.keys, pairs.first + position, key_at(position, gate), gate)
                b.write(pairs.positions, pairs.first + position, position.cast(dtypes.int32), gate)
        first = pairs.sort(kept)
        for rank, gate in _vectors(b, as_index(count), width):
            found = b.read(pairs.positions, first + rank, gate)
            b.store_all(kernel.store_at(0, result.point_at((*row, rank), gate), gate, found))
    yield Proposal("filtered radix sort" if is_few else "serial radix sort", (b.finish(),))


def _vectors(b: Builder, size: UOp, width: int) -> Iterator[tuple[UOp, UOp]]:
    """Yields positions and their gate: in a loop over whole vectors, and again for a tail."""
    with b.loop(whole := size.floordiv(width)) as step:
        yield step * width + lanes(width), TRUE
    if (rest := size.floormod(width).simplify()) is not ZERO:
        yield whole * width + lanes(width), lanes(width) < rest


def _filter(pairs: _Pairs, key_at: Callable[[UOp, UOp], UOp], width: int, count: int) -> UOp:
    """Keeps the keys that are no greater than the `count`th of the buckets' least, and counts them.

    At least `count` keys are that small, and seldom many more.
    """
    b, length, most = pairs.b, pairs.length, pairs.keys.const_like(pairs.keys.dtype.max)
    vectors = 1 << (ceil_div(_BUCKETS_PER_LEADER * count, width) - 1).bit_length()
    buckets = length.minimum(vectors * width)
    with b.loop(buckets) as at:
        b.write(pairs.keys, pairs.first + at, most)
    for position, gate in _vectors(b, length, width):
        start = (position - lanes(width)).simplify().floordiv(width).floormod(vectors) * width
        place = pairs.first + start + lanes(width)
        least = b.read(pairs.keys, place, gate).minimum(key_at(position, gate))
        b.write(pairs.keys, place, least, gate)
    bound = b.read(pairs.keys, pairs.sort(buckets) + count - 1, length >= count)
    kept = b.register(dtypes.int32, 0)
    for position, gate in _vectors(b, length, width):
        any_kept = reduce_lanes(key_at(position, gate), Ops.MIN, width) <= bound
        with b.when(any_kept), b.loop(width) as lane:
            own = (position - lanes(width)).simplify() + lane
            key, inside = key_at(own, own < length), own < length
            place = pairs.first + clamped(kept.get(), length)
            b.write(pairs.keys, place, key, inside)
            b.write(pairs.positions, place, own.cast(dtypes.int32), inside)
            kept.set(kept.get() + (inside & (key <= bound)).cast(dtypes.int32))
    return clamped(kept.get(), length + 1)

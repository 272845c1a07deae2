"""Vectorises an expression whose lanes are at any fixed positions in a block.

`Point` would make a gather of each load. Here the offsets are worked out when the kernel is built,
so that a load is a few short contiguous ones and a shuffle.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from loomgrad.backend import (
    ELEMENTWISE,
    DType,
    Intrinsic,
    Linear,
    Ops,
    Point,
    Ranges,
    Scalar,
    UOp,
    apply_op,
    as_index,
    conjunction,
    conjuncts,
    dtypes,
    extent,
    lanes,
    load,
    shuffle,
    upper,
)
from loomgrad_cpu.intrinsics import REINTERPRET

_MODULAR = (Ops.ADD, Ops.SUB, Ops.MUL, Ops.AND, Ops.OR, Ops.XOR)
_NEAR = 16  # elements, within which one load may pass over gaps


class IrregularError(Exception):
    """The expression has a form that cannot be vectorised this way."""


class LaneTable:
    """A lane for each of `positions` along `block`. The other ranges stay as they are."""

    def __init__(self, block: Ranges, positions: Sequence[int]) -> None:
        index = np.unravel_index(positions, [upper(extent(axis)) for axis in block])
        self.block, self.width = frozenset(block), len(positions)
        self._numbers = {axis: at.tolist() for axis, at in zip(block, index, strict=True)}

    def is_fixed(self, node: UOp) -> bool:
        """Whether its value in each lane is known now."""
        is_computed = node.op in ELEMENTWISE and all(map(self.is_fixed, node.src))
        return node in self._numbers or node.op is Ops.CONST or is_computed

    def numbers(self, node: UOp) -> list[Scalar]:
        if not self.is_fixed(node):
            raise IrregularError
        if node.op is Ops.CONST:
            return [node.arg] * self.width
        if node not in self._numbers:
            operands = zip(*map(self.numbers, node.src), strict=True)
            result = functools.cache(functools.partial(_applied, node))
            self._numbers[node] = list(map(result, operands))
        return list(self._numbers[node])

    def values(self, node: UOp) -> UOp:
        if self.block.isdisjoint(node.ranges):
            return node
        if self.is_fixed(node):
            return _constants(node.dtype, self.numbers(node))
        if node.op is Ops.LOAD:
            return self._load(node)
        if node.op is Ops.BITCAST and node.dtype.itemsize > 1:  # LLVM joins its bytes' loads
            return _joined(self._scalars(node))
        if node.op is Ops.WHERE and self.is_fixed(node.src[0]):
            chosen, other = map(self.values, node.src[1:])
            return _blended(other, chosen, list(map(bool, self.numbers(node.src[0]))))
        if node.op not in ELEMENTWISE:
            raise IrregularError
        return node.with_src(*map(self.values, node.src))

    def low_bytes(self, node: UOp) -> UOp:
        """An integer modulo 256, computed in bytes."""
        if self.is_fixed(node):
            return _constants(dtypes.uint8, [int(each) & 255 for each in self.numbers(node)])
        if node.op is Ops.CAST and node.src[0].dtype.is_int and node.src[0].dtype.itemsize == 1:
            return self.values(node.src[0]).cast(dtypes.uint8)
        if node.op is Ops.MUL and is_one_bit(node.src[0]):
            return self._is_set(*node.src[0].src[0].src).where(self.low_bytes(node.src[1]), 0)
        is_byte_shift = node.op is Ops.SHR and _is_byte(node.src[0])
        if node.op in _MODULAR or (is_byte_shift and max(self.numbers(node.src[1])) < 8):
            first, second = map(self.low_bytes, node.src)
            return first.alu(node.op, second)
        raise IrregularError

    def _is_set(self, word: UOp, number: UOp) -> UOp:
        """Tested by a mask, since x86 cannot shift each byte by an amount of its own."""
        bits, size = list(map(int, self.numbers(number))), word.dtype.itemsize
        if _is_byte(word) and max(bits) < 8:
            tested = self.low_bytes(word)
        else:
            scalars, count = self._scalars(word), self.width // size
            picks = [lane // size * size + bit // 8 for lane, bit in enumerate(bits)]
            if any(each is not scalars[lane // size * size] for lane, each in enumerate(scalars)):
                raise IrregularError
            words = _joined(scalars[::size])
            words, kind = shuffle(words, words, range(count), count), (self.width,)
            split = UOp(Ops.INTRINSIC, dtypes.uint8, (words,), Intrinsic(REINTERPRET, kind))
            tested = shuffle(split, split, picks, self.width)
        masks = _constants(dtypes.uint8, [1 << bit % 8 for bit in bits])
        return (tested & masks).eq(masks)

    def _scalars(self, node: UOp) -> list[UOp]:
        axes = list(self.block & node.ranges)

        @functools.cache
        def at(*index: int) -> UOp:
            return Point(dict(zip(axes, map(as_index, index), strict=True)))(node).simplify()

        return [at(*[self._numbers[axis][lane] for axis in axes]) for lane in range(self.width)]

    def _load(self, node: UOp) -> UOp:
        memory, offset, gate = node.src
        form = Linear.of(offset)
        own = {atom: factor for atom, factor in form.terms.items() if self.block & atom.ranges}
        base = Linear({x: y for x, y in form.terms.items() if x not in own}).node()
        offsets = list(map(int, self.numbers(Linear(own, form.constant).node())))
        fixed = [each for each in conjuncts(gate) if self.block & each.ranges]
        others = [each for each in conjuncts(gate) if each not in fixed]
        is_read, gate = self.numbers(conjunction(fixed)), conjunction(others)
        value = UOp.const(node.dtype, 0)
        for run in _runs(sorted({at for at, read in zip(offsets, is_read, strict=True) if read})):
            part = load(memory, base + run.start + lanes(len(run)), gate)
            picks = [at - run.start if at in run else 0 for at in offsets]
            taken = [bool(read) and at in run for at, read in zip(offsets, is_read, strict=True)]
            value = _blended(value, shuffle(part, part, picks, len(run)), taken)
        return value


def is_one_bit(node: UOp) -> bool:
    """Whether it is `word >> number & 1`."""
    return node.op is Ops.AND and node.src[0].op is Ops.SHR and node.src[1] is node.const_like(1)


def _is_byte(node: UOp) -> bool:
    return bool(node.vmin >= 0 and node.vmax <= 255)


def _applied(node: UOp, operands: tuple[Scalar, ...]) -> Scalar:
    if node.op is Ops.BITCAST:
        raise IrregularError
    if node.op is Ops.CAST:
        return node.dtype.convert(operands[0])
    return apply_op(node.op, node.dtype, *operands)


def _runs(offsets: list[int]) -> list[range]:
    found: list[range] = []
    for at in offsets:
        is_near = found and (at == found[-1].stop or at - found[-1].start < _NEAR)
        start = found.pop().start if is_near else at
        found.append(range(start, at + 1))
    return found


def _blended(a: UOp, b: UOp, takes_b: Sequence[bool]) -> UOp:
    width = len(takes_b)
    return shuffle(a, b, [lane + width * taken for lane, taken in enumerate(takes_b)], width)


def _joined(scalars: Sequence[UOp]) -> UOp:
    value, *others = dict.fromkeys(scalars)
    for other in others:
        value = _blended(value, other, [each is other for each in scalars])
    return value


def _constants(dtype: DType, numbers: Sequence[Scalar]) -> UOp:
    return _joined([UOp.const(dtype, each) for each in numbers])

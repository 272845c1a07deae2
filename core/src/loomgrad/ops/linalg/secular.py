"""Cuppen's divide and conquer, for the eigenvectors of a tridiagonal matrix.

The matrix is a diagonal one plus a term z zᵀ for each pair of neighbouring rows. Each level joins
pairs of blocks by one such term, whose eigenvalues are the roots of the secular equation. The
eigenvectors are orthogonal, since z is recomputed from those roots as by Gu and Eisenstat.

Nothing is deflated. Instead, poles are kept apart and z from zero, by far less than a rounding
error, so that all columns take the same steps.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias

from loomgrad.dtype import dtypes, signed_of
from loomgrad.ops.linalg.matrices import (
    elements,
    filled,
    identity,
    iterate,
    matrix_operation,
    numbers,
    reduced,
    sizes_of,
)
from loomgrad.ops.products import matmul
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.scalar import identity_of

Vector: TypeAlias = Callable[[UOp], UOp]
"""Gives the element at a position, which is an int32 or a whole float."""

SCALE = 2.0**80
"""Eigenvalues are kept this much larger, so that no root's distance from its pole underflows."""

_BISECTED = 3  # bits of a root's mantissa


class Problem:
    """A symmetric tridiagonal matrix, or Bᵀ B for a bidiagonal B, which is then never formed.

    The last element `above` the diagonal is zero.
    """

    def __init__(self, diagonal: Vector, above: Vector, size: int, is_bidiagonal: bool) -> None:
        self.diagonal, self.above = diagonal, above
        self.size, self.is_bidiagonal = size, is_bidiagonal

    def leaf(self, j: UOp) -> UOp:
        """What is left of the diagonal without the terms."""
        own = self.diagonal(j)
        if self.is_bidiagonal:
            return self.above(j).eq(0).where(own * own, 0) * SCALE
        before = (j > 0).where(self.above(j - 1).alu(Ops.ABS), 0)
        return (own - self.above(j).alu(Ops.ABS) - before) * SCALE

    def term(self, j: UOp) -> tuple[UOp, UOp]:
        """The elements j and j + 1 of the z that joins those rows."""
        above = self.above(j)
        if self.is_bidiagonal:
            return above.eq(0).where(0, self.diagonal(j)), above
        root = above.alu(Ops.ABS).alu(Ops.SQRT)
        return root, (above < 0).where(-root, root)


class Level(ABC):
    """One level, whose blocks have `width` columns. A subclass says how its loops run."""

    def __init__(self, problem: Problem, number: UOp) -> None:
        self.problem, self.width = problem, number.const_like(2) << number

    @abstractmethod
    def each(self, compute: Callable[[UOp], Sequence[UOp]]) -> list[Vector]:
        """Stores the floats that `compute` gives for each position."""

    @abstractmethod
    def over_block(self, op: Ops, j: UOp, term: Vector) -> UOp:
        """Reduces `term` over the positions in the block of `j`."""

    @abstractmethod
    def repeat(self, count: int, step: Callable[[UOp, UOp], UOp], first: UOp) -> UOp:
        """The last of the values that `step(number, previous)` gives."""

    def shares_block(self, i: UOp, j: UOp) -> UOp:
        return (i ^ j) < self.width

    def merge(
        self, values: Vector, vectors: Callable[[UOp, UOp], UOp]
    ) -> tuple[Vector, Callable[[UOp], Vector]]:
        """The joined blocks' eigenvalues, ascending, and the columns to multiply `vectors` by."""
        self._sort(values, vectors)
        self.origins, self.offsets = self.each(self._root)
        (self.weights,) = self.each(self._recomputed_weight)
        values, scales = self.each(self._value_and_scale)

        def column(j: UOp) -> Vector:
            entry, scale = self._eigenvector(j), scales(j)
            return lambda i: self.shares_block(i, j).where(flushed(entry(self.ranks(i)) * scale), 0)

        return values, column

    def _sort(self, values: Vector, vectors: Callable[[UOp, UOp], UOp]) -> None:
        def rank(j: UOp) -> list[UOp]:
            def precedes(i: UOp) -> UOp:
                other = values(i)
                return ((other < own) | (other.eq(own) & (i < j))).cast(own.dtype)

            own = values(j)
            return [self.over_block(Ops.ADD, j, precedes) + (j & -self.width).cast(own.dtype)]

        def pole_and_weight(j: UOp) -> list[UOp]:
            place, middle = j.cast(dtype := values(j).dtype), (j & -self.width) + (self.width >> 1)
            source = self.over_block(
                Ops.ADD, j, lambda i: self.ranks(i).eq(place).where(i.cast(dtype), 0)
            )
            first, second = self.problem.term(middle - 1)
            z = first * vectors(middle - 1, source) + second * vectors(middle, source)
            least = 2.0 ** (2 - 2 * dtype.mantissa_bits)
            z = (z.alu(Ops.ABS) > least).where(z, least)
            z *= SCALE**0.5
            return [values(source), place * _separation(z), z, z * z]

        (self.ranks,) = self.each(rank)
        self.poles, self.shifts, self.weights, self.squares = self.each(pole_and_weight)

    def _is_last(self, j: UOp) -> UOp:
        return (j | self.width - 1).minimum(self.problem.size - 1).eq(j)

    def _distances(self, origin: UOp) -> Vector:
        """From one pole to each. Equal poles lie apart by their shifts."""
        pole, shift = self.poles(origin), self.shifts(origin)
        return lambda i: (self.poles(i) - pole) + (self.shifts(i) - shift)

    def _secular(self, j: UOp, distances: Vector, offset: UOp) -> UOp:
        return self.over_block(Ops.ADD, j, lambda i: self.squares(i) / (distances(i) - offset)) + 1

    def _root(self, j: UOp) -> list[UOp]:
        """The pole nearest to the root after pole `j`, and the root's offset from it.

        Bisection finds the offset's exponent and first bits. No pole is nearer than the offset's
        size, so from there each step of Newton's method squares the relative error.
        """
        distances, is_last = self._distances(j), self._is_last(j)
        half = is_last.where(2.0**125, distances(j + 1) * 0.5)
        is_before = is_last.logical_not() & (self._secular(j, distances, half) < 0)
        origin, sign = is_before.where(j + 1, j), is_before.where(half.const_like(-1), 1)
        distances, dtype = self._distances(origin), half.dtype
        most = half.bitcast(signed_of(dtype))

        def bisect(number: UOp, bits: UOp) -> UOp:
            more = bits | bits.const_like(1 << 8 * dtype.itemsize - 2) >> number.cast(bits.dtype)
            more = (more > most).where(bits, more)
            value = self._secular(j, distances, more.bitcast(dtype) * sign)
            return (value * sign <= 0).where(more, bits)

        def newton(_: UOp, size: UOp) -> UOp:
            def slope(i: UOp) -> UOp:
                inverse = 1 / (distances(i) - offset)
                return (self.squares(i) * inverse) * (offset * inverse)

            offset = size * sign
            change = self._secular(j, distances, offset) / self.over_block(Ops.ADD, j, slope)
            return (size - size * change).maximum(low).minimum(high)

        bits = self.repeat(dtype.exponent_bits + _BISECTED, bisect, most.const_like(0))
        low = bits.bitcast(dtype)
        high = (bits + (1 << dtype.mantissa_bits - _BISECTED)).bitcast(dtype).minimum(half)
        steps = (dtype.mantissa_bits // (_BISECTED + 1)).bit_length()
        return [origin.cast(dtype), self.repeat(steps, newton, (low + high) * 0.5) * sign]

    def _recomputed_weight(self, j: UOp) -> list[UOp]:
        """Löwner's formula: the z for which the roots are exact. Only the last factor exceeds 1."""
        distances, weight = self._distances(j), self.weights(j)

        def factor(i: UOp) -> UOp:
            gap = (i < j).where(distances(i), self._is_last(i).where(1, distances(i + 1)))
            return (distances(self.origins(i)) + self.offsets(i)) / gap

        size = self.over_block(Ops.MUL, j, factor).alu(Ops.SQRT)
        return [(weight < 0).where(-size, size)]

    def _eigenvector(self, j: UOp) -> Vector:
        """In sorted order, and of a length whose square is within range."""
        distances, offset = self._distances(self.origins(j)), self.offsets(j)
        return lambda i: self.weights(i) * (offset / (offset - distances(i)))

    def _value_and_scale(self, j: UOp) -> list[UOp]:
        entry, offset = self._eigenvector(j), self.offsets(j)
        square = self.over_block(Ops.ADD, j, lambda i: (x := entry(i)) * x)
        offset = (offset.alu(Ops.ABS) < _separation(offset)).where(0, offset)
        return [self.poles(self.origins(j)) + offset, 1 / square.alu(Ops.SQRT)]


def _separation(like: UOp) -> float:
    return float(SCALE * 2.0 ** (-2 * like.dtype.mantissa_bits - 14))


def flushed(x: UOp) -> UOp:
    """An eigenvector's element, or zero if negligible: products of those would be denormal."""
    return (x.alu(Ops.ABS) < 2.0 ** (-4 - x.dtype.mantissa_bits)).where(0, x)


def level_count(size: int) -> int:
    return (size - 1).bit_length()


def _reader(x: UOp) -> Vector:
    """Of a row for each matrix. Out of range, it reads zero."""
    return lambda at: elements(x, UOp.const(dtypes.int32, 0), _position(at))


def _position(at: UOp) -> UOp:
    return tensors.reshape(at.cast(dtypes.int32), at.shape or (1, 1))


class _MaskedLevel(Level):
    """All levels have one shape: a column meets every position, and is masked to its block."""

    def __init__(self, problem: Problem, number: UOp, matrix: UOp) -> None:
        super().__init__(problem, number)
        self.matrix, (self.i, self.j) = matrix, numbers(matrix)

    def as_row(self, x: UOp) -> UOp:
        x = tensors.to_device(x, self.matrix.device)
        return tensors.expand(x, filled(self.matrix, 1, self.problem.size).shape)

    def each(self, compute: Callable[[UOp], Sequence[UOp]]) -> list[Vector]:
        return [_reader(tensors.contiguous(self.as_row(x))) for x in compute(self.j)]

    def over_block(self, op: Ops, j: UOp, term: Vector) -> UOp:
        terms = self.shares_block(self.i, j).where(term(self.i), identity_of(op, self.matrix.dtype))
        return reduced(tensors.expand(terms, self.matrix.shape), op, -2)

    def repeat(self, count: int, step: Callable[[UOp, UOp], UOp], first: UOp) -> UOp:
        return iterate(count, lambda *given: [step(*given)], self.as_row(first))[0]


@matrix_operation("divide_and_conquer")
def divide_and_conquer(diagonal: UOp, above: UOp, *, is_bidiagonal: bool) -> list[UOp]:
    """A row of the ascending eigenvalues of a `Problem`, and its eigenvectors as columns."""
    _, size = sizes_of(diagonal)
    problem = Problem(_reader(diagonal), _reader(above), size, is_bidiagonal)

    def step(number: UOp, values: UOp, vectors: UOp) -> list[UOp]:
        level = _MaskedLevel(problem, number, vectors)
        merged, column = level.merge(
            _reader(values), lambda *index: elements(vectors, *map(_position, index))
        )
        return [merged(level.j), flushed(matmul(vectors, column(level.j)(level.i)))]

    state = [problem.leaf(numbers(diagonal)[1]), identity(diagonal, size, size)]
    values, vectors = iterate(level_count(size), step, *state) if size > 1 else state
    return [values * (1 / SCALE), vectors]


divide_and_conquer.register_types(
    lambda x, _, is_bidiagonal: [(x.shape, x.dtype), ((*x.shape[:-2], *x.shape[-1:] * 2), x.dtype)]
)

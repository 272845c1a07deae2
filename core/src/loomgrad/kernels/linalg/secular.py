"""Divide and conquer, in which each loop and each product covers only its own block."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loomgrad.codegen.builder import lanes
from loomgrad.codegen.claims import NamedKernel
from loomgrad.dtype import dtypes
from loomgrad.kernels.linalg.teams import Matrix, Team
from loomgrad.kernels.workgroups import clamped
from loomgrad.ops.linalg.secular import SCALE, Level, Problem, Vector, flushed, level_count
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import upper

_VECTORS = 10  # that a level stores


def _position(at: UOp, size: int) -> UOp:
    return clamped(at.cast(dtypes.int32), size)


def _reader(x: Matrix, size: int) -> Vector:
    return lambda at: x[_position(at, size)]


def _block(position: UOp, width: UOp, size: int) -> tuple[UOp, UOp]:
    """Where the run of `width` positions around one starts, and how many it has under `size`."""
    start = clamped(position.cast(dtypes.int32) & -width, size)
    return start, clamped(width, size + 1).minimum(size - start)


class _BlockedLevel(Level):
    def __init__(self, problem: Problem, number: UOp, team: Team, memory: Matrix) -> None:
        super().__init__(problem, number)
        self.team, self.unused = team, [memory.part(at, _VECTORS) for at in range(_VECTORS)]
        self.span = self.width.maximum(team.alignment)
        """The columns that hold whole blocks and whole tiles."""

    def each(self, compute: Callable[[UOp], Sequence[UOp]]) -> list[Vector]:
        team, size = self.team, self.problem.size
        with team.across(team.padded(size)) as at:
            self.first = team.first(at)
            stored = [(self.unused.pop(), x) for x in compute(at.cast(dtypes.int32))]
            for memory, value in stored:
                memory[at] = value
        team.sync()
        return [_reader(memory, size) for memory, _ in stored]

    def over_block(self, op: Ops, j: UOp, term: Vector) -> UOp:
        team, total = self.team, self.team.partial(op)
        start, count = _block(self.first, self.width.maximum(team.width), self.problem.size)
        with team.b.loop(count) as step:
            i = (start + step).cast(dtypes.int32)
            total.take(term(i), self.shares_block(i, j))
        return total.get()

    def repeat(self, count: int, step: Callable[[UOp, UOp], UOp], first: UOp) -> UOp:
        value = self.team.b.register(first.dtype, 0, self.team.width)
        value.set(first)
        with self.team.b.loop(count) as number:
            value.set(step(number.cast(dtypes.int32), value.get()))
        return value.get()

    def multiply(
        self, old: Matrix, column: Callable[[UOp], Vector], u: Matrix, new: Matrix
    ) -> None:
        """`new` becomes `old` times the merge's columns, which are first stored in `u`."""
        team, size = self.team, self.problem.size
        with team.across(u.columns) as at:
            entry = column(at.cast(dtypes.int32))
            start, count = _block(team.first(at), self.span, size)
            with team.b.loop(count) as step:
                u[start + step, at] = entry((start + step).cast(dtypes.int32))
        team.sync()
        with team.tiles(clamped(self.span, u.rows + 1), u.columns, is_deep=True) as (down, along):
            row, at = _block(along, self.span, u.rows)[0] + down, along + lanes(team.width)
            with team.b.when(row + team.height <= u.rows):
                start, depth = _block(row, (self.width >> 1).maximum(team.height), size)
                zeros = [u.memory.const_like(0)] * team.height
                tile = team.products(
                    zeros, depth, lambda r, k: old[row + r, start + k], lambda k: u[start + k, at]
                )
                for r, value in enumerate(tile):
                    new[row + r, at] = flushed(value)
        team.sync()


def divide_and_conquer(kernel: NamedKernel, target: Target) -> Team:
    size = upper(kernel.operands[0].shape[-1])
    team, levels = Team(kernel, target, size), level_count(size)
    memory, given = team.vectors(_VECTORS, size), team.vectors(3, size)
    diagonal, above, values = (given.part(at, 3) for at in range(3))
    u, both = team.matrix(size, size), team.matrix(size, size, 2)
    is_bidiagonal = kernel.attributes["is_bidiagonal"]
    problem = Problem(_reader(diagonal, size), _reader(above, size), size, is_bidiagonal)
    team.fill(diagonal, team.operand(0))
    team.fill(above, team.operand(1))
    team.fill(both, lambda row, at: row.eq(at).cast(team.dtype))
    team.sync()
    team.fill(values, lambda _, at: problem.leaf(at.cast(dtypes.int32)))
    team.sync()
    with team.b.loop(levels) as number:
        level = _BlockedLevel(problem, number.cast(dtypes.int32), team, memory)
        old, new = both.part(number % 2), both.part((number + 1) % 2)
        merged, column = level.merge(
            _reader(values, size), lambda row, at: old[_position(row, size), _position(at, size)]
        )
        team.fill(values, lambda _, at: merged(at))
        level.multiply(old, column, u, new)
    team.put_all(0, lambda _, at: values[ZERO, at] * (1 / SCALE))
    team.put_all(1, lambda row, at: both.part(levels % 2)[row, at])
    return team

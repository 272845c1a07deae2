"""Householder reductions, with one pass over the matrix for each reflector.

A reflection takes products v wᵀ from the matrix. They are left pending, and are applied by the pass
that multiplies the matrix by the next reflector.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from loomgrad.codegen.builder import multiply_add
from loomgrad.codegen.claims import NamedKernel
from loomgrad.kernels.linalg.teams import Matrix, Team
from loomgrad.ops.linalg.householder import reflection, reflector
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div, upper


def _zeros(team: Team, length: int, count: int = 1) -> Matrix:
    vectors = team.vectors(count, length)
    team.fill(vectors, lambda *_: vectors.memory.const_like(0))
    return vectors


def _find_reflector(team: Team, u: Matrix, lead: UOp, element: Callable[[UOp], UOp]) -> UOp:
    """Leaves in `u` the reflector for a vector from the position `lead` on, and gives β."""
    tail = team.partial(Ops.ADD)
    with team.across(u.columns) as at:
        u[at] = x = element(at)
        tail.take(x * x, at > lead)
    squares = team.total(tail)
    beta, scale = reflection((lead < u.columns).where(u[lead.minimum(u.columns - 1)], 0), squares)
    team.sync()
    with team.across(u.columns) as at:
        u[at] = reflector(u[at], at, lead, beta, scale)
    team.sync()
    return beta


def _sweep(
    team: Team,
    m: Matrix,
    start: UOp,
    pending: Sequence[tuple[Matrix, Matrix]],
    u: Matrix,
    p: Matrix,
) -> None:
    """From row and column `start` on, takes each pending x yᵀ from `m`, and adds mᵀ u to `p`."""
    start, height = team.aligned(start), team.height
    with team.b.loop(ceil_div(m.rows - start, height)) as step:
        rows = [start + step * height + r for r in range(height)]
        factors = [[-x[row] for x, _ in pending] for row in rows]
        weights = [u[row] for row in rows]
        with team.across(m.columns, start) as at:
            others, total = [y[at] for _, y in pending], p[at]
            tile = [m[row, at] for row in rows]
            for row, value, own, weight in zip(rows, tile, factors, weights, strict=True):
                for x, y in zip(own, others, strict=True):
                    value = multiply_add(x, y, value)
                m[row, at], total = value, multiply_add(weight, value, total)
            p[at] = total
    team.sync()


def _move(team: Team, source: Matrix, target: Matrix) -> None:
    """Leaves zeros behind."""
    with team.across(source.columns) as at:
        target[at], source[at] = source[at], 0


def _put_row(team: Team, result: int, row: UOp, x: Matrix) -> None:
    with team.across(x.columns) as at:
        team.put(result, row, at, x[at])


def triangularize(kernel: NamedKernel, target: Target) -> Team:
    rows, columns = map(upper, kernel.operands[0].shape[-2:])
    team = Team(kernel, target, max(columns, min(rows, 256)))
    u, v, p, w = (_zeros(team, length) for length in (rows, rows, columns, columns))
    m = team.matrix(rows, columns)
    team.fill(m, team.operand(0))
    team.sync()
    with team.b.loop(min(rows, columns)) as j:
        own = w[j]
        _find_reflector(team, u, j, lambda at: m[at, j] - v[at] * own)
        _sweep(team, m, (j - 1).maximum(0), [(v, w)], u, p)
        _put_row(team, 1, j, u)
        _move(team, u, v)
        _move(team, p, w)
        team.sync()
    team.put_all(0, lambda row, at: (at >= row).where(m[row, at] - v[row] * w[at], 0))
    return team


def tridiagonalize(kernel: NamedKernel, target: Target) -> Team:
    """Both triangles are kept, so that no sum runs across the members."""
    size = upper(kernel.operands[0].shape[-1])
    b = (team := Team(kernel, target, size)).b
    u, v, p, w = (_zeros(team, size) for _ in range(4))
    m = team.matrix(size, size)
    team.fill(m, team.operand(0))
    team.sync()
    with b.loop(size) as j:
        own_v, own_w = v[j], w[j]
        diagonal = m[j, j] - own_v * own_w * 2
        beta = _find_reflector(team, u, j + 1, lambda at: m[j, at] - own_v * w[at] - own_w * v[at])
        with b.when(b.thread.eq(0)):
            team.put(0, ZERO, j, diagonal)
            team.put(1, ZERO, j, beta)
        _sweep(team, m, j + 1, [(v, w), (w, v)], u, p)
        overlap = team.partial(Ops.ADD)
        with team.across(u.columns) as at:
            overlap.take(u[at] * p[at])
        half = team.total(overlap) * 0.5
        with team.across(u.columns) as at:
            v[at] = own = u[at]
            w[at], p[at] = p[at] - own * half, 0
            team.put(2, j, at, own)
        team.sync()
    return team


def bidiagonalize(kernel: NamedKernel, target: Target) -> Team:
    """The matrix and its transpose take turns: a row of one gives a reflector for the other."""
    size = upper(kernel.operands[0].shape[-1])
    b = (team := Team(kernel, target, size)).b
    u, p, vs, ws = (_zeros(team, size, count) for count in (1, 1, 2, 2))
    both = team.matrix(size, size, 2)
    team.fill(both.part(0), team.operand(0))
    team.sync()
    team.fill(both.part(1), lambda row, at: both[at, row])
    team.sync()
    with b.loop(size) as j, b.loop(2) as side:
        m, v, w = (each.part(side) for each in (both, vs, ws))
        other, other_v, other_w = (each.part(1 - side) for each in (both, vs, ws))
        own = other_v[j]
        beta = _find_reflector(team, u, j + side, lambda at: other[j, at] - own * other_w[at])
        for result in range(2):
            with b.when(b.thread.eq(0) & side.eq(result)):
                team.put(result, ZERO, j, beta)
        with b.when(side.eq(1)):
            _put_row(team, 2, j, u)
        _sweep(team, m, j + side, [(v, w), (other_w, other_v)], u, p)
        _move(team, u, v)
        _move(team, p, w)
        team.sync()
    return team

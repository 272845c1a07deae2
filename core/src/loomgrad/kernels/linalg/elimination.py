"""Blocked Cholesky, LU and triangular solves.

Within a panel, each row takes the updates of the rows before it as it is reached, as in Crout's
method. Then the rest of the matrix takes the whole panel's, in register tiles.
"""

from __future__ import annotations

from collections.abc import Callable

from loomgrad.codegen.builder import lanes
from loomgrad.codegen.claims import NamedKernel
from loomgrad.dtype import dtypes
from loomgrad.kernels.linalg.teams import Element, Matrix, Team
from loomgrad.kernels.workgroups import clamped
from loomgrad.ops.linalg.elimination import before_swap
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Size
from loomgrad.uop.graph import TRUE, ZERO, UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div, upper

_PANEL = 32  # rows, which every alignment divides
_PART = 64  # right-hand sides for one workgroup


def _less_products(
    team: Team, first: UOp, count: UOp, left: Callable[[UOp], UOp], right: Callable[[UOp], UOp]
) -> UOp:
    """It rounds as `_update` does, so that equal rows cancel exactly."""
    return team.products([first], count, lambda _, k: -left(k), right)[0]


def _update(
    team: Team,
    m: Matrix,
    panel: UOp,
    left: Element,
    start: Size = 0,
    is_needed: Callable[[UOp, UOp], UOp] = lambda *_: TRUE,
) -> None:
    """Takes `left` times a panel's rows from the rows after it, from the column `start` on."""
    top = panel + _PANEL
    if m.rows > _PANEL:
        team.sync()
        with team.tiles(m.rows - top, m.columns - start) as (down, along):
            row, column = top + down, along + start
            columns = column + lanes(team.width)
            with team.b.when(is_needed(row, column)):
                tile = [m[row + r, columns] for r in range(team.height)]
                tile = team.products(
                    tile, _PANEL, lambda r, k: -left(row + r, k), lambda k: m[panel + k, columns]
                )
                for r, value in enumerate(tile):
                    m[row + r, columns] = value
    team.sync()


def cholesky(kernel: NamedKernel, target: Target) -> Team:
    """It works on Lᵀ, whose rows are contiguous."""
    size = upper(kernel.operands[0].shape[-1])
    b = (team := Team(kernel, target, size)).b
    own, m = team.vectors(1, size), team.matrix(size, size)
    with team.across(m.columns) as at:  # down a strip, whose rows in `m` stay in the cache
        top = team.aligned(team.first(at))
        with b.loop(m.rows - top) as row:
            m[at, top + row] = team.operand(0)(top + row, at)
    team.sync()
    with b.loop(ceil_div(size, _PANEL)) as number:
        panel = number * _PANEL
        with b.loop((size - panel).minimum(_PANEL)) as done:
            j = panel + done
            with team.across(m.columns, team.aligned(j)) as at:
                own[at] = _less_products(
                    team, m[j, at], done, lambda k: m[panel + k, j], lambda k: m[panel + k, at]
                )
            team.sync()
            root = own[j].alu(Ops.SQRT)
            with team.across(m.columns, team.aligned(j)) as at:
                m[j, at] = (at >= j).where(own[at] / root, 0)
            team.sync()

        def is_upper(row: UOp, column: UOp) -> UOp:
            return row < column + team.width

        _update(team, m, panel, lambda row, k: m[panel + k, row], panel + _PANEL, is_upper)
    with team.across(m.columns) as at:
        with b.loop(top := team.first(at).minimum(size)) as row:
            team.put(0, row, at, m.memory.const_like(0))
        with b.loop(size - top) as row:
            team.put(0, top + row, at, (at <= top + row).where(m[at, top + row], 0))
    return team


def lu(kernel: NamedKernel, target: Target) -> Team:
    """A panel's columns of L are computed as rows, in which the pivots are sought."""
    rows, columns = map(upper, kernel.operands[0].shape[-2:])
    b, count = (team := Team(kernel, target, max(rows, columns))).b, min(rows, columns)
    lower, m = team.vectors(min(count, _PANEL), rows), team.matrix(rows, columns)
    team.fill(m, team.operand(0))
    team.sync()
    with b.loop(ceil_div(count, _PANEL)) as number:
        panel = number * _PANEL
        depth = (count - panel).minimum(_PANEL)
        with team.across(m.rows, panel) as at, b.loop(depth) as k:
            lower[k, at] = m[at, panel + k]
        team.sync()
        with b.loop(depth) as done:
            j = panel + done
            with team.across(m.rows, team.aligned(j)) as at:
                lower[done, at] = _less_products(
                    team, lower[done, at], done, lambda k: m[panel + k, j], lambda k: lower[k, at]
                )
            best = _largest(team, lower.part(done, lower.rows), j, rows)
            with b.when(b.thread.eq(0)):
                team.put(1, ZERO, j, best.cast(dtypes.int32))
            with team.across(m.columns) as at:
                m[j, at], m[best, at] = m[best, at], m[j, at]
            with team.across(depth, width=1) as k:
                lower[k, j], lower[k, best] = lower[k, best], lower[k, j]
            team.sync()
            with team.across(m.columns, team.aligned(j)) as at:
                old = m[j, at]
                new = _less_products(
                    team, old, done, lambda k: lower[k, j], lambda k: m[panel + k, at]
                )
                m[j, at] = (at >= j).where(new, old)
            team.sync()
            pivot = m[j, j]
            with team.across(m.rows, team.aligned(j)) as at:
                lower[done, at] /= pivot.eq(0).where(1, pivot)
            team.sync()
        with team.across(m.rows, panel) as at, b.loop(depth) as k:
            m[at, panel + k] = (at > panel + k).where(lower[k, at], m[at, panel + k])
        if count > _PANEL:
            _update(team, m, panel, lambda row, k: lower[k, row], panel + _PANEL)
    team.sync()
    team.put_all(0, lambda *index: m[index])
    return team


def _largest(team: Team, x: Matrix, start: UOp, stop: int) -> UOp:
    """The first position of the largest size between `start` and `stop`; `start` beside a NaN."""
    largest, first = team.partial(Ops.MAX), team.partial(Ops.MIN, dtypes.int32)
    with team.across(x.columns, team.aligned(start)) as at:
        largest.take(x[at].alu(Ops.ABS), (at >= start) & (at < stop))
    size = team.total(largest)
    with team.across(x.columns, team.aligned(start)) as at:
        first.take(at.cast(dtypes.int32), (at >= start) & x[at].alu(Ops.ABS).eq(size))
    found = team.total(first)
    return clamped((found < stop).where(found, start.cast(dtypes.int32)), stop)


def row_order(kernel: NamedKernel, target: Target) -> Team:
    """Each row is followed back through all the swaps."""
    rows, count = kernel.attributes["rows"], kernel.operands[0].shape[-1]
    b = (team := Team(kernel, target, rows)).b
    with team.across(team.padded(rows)) as at:
        place = b.register(dtypes.int32, 0, team.width)
        place.set(at.cast(dtypes.int32))
        with b.loop(count) as step:
            j = count - 1 - step
            place.set(before_swap(place.get(), j.cast(dtypes.int32), team.operand(0)(ZERO, j)))
        team.put(0, ZERO, at, place.get())
    return team


def forward_substitution(kernel: NamedKernel, target: Target) -> Team:
    size, sides = map(upper, kernel.operands[1].shape[-2:])
    # A GPU's further threads share the updates' rows.
    team = Team(kernel, target, max(min(size, 256), min(sides, _PART)), ceil_div(sides, _PART))
    b, a, first = team.b, team.operand(0), team.part * _PART
    m = team.matrix(size, min(sides, _PART))
    team.fill(m, lambda row, at: team.operand(1)(row, first + at))
    with b.loop(ceil_div(size, _PANEL)) as number:
        panel = number * _PANEL
        with b.loop((size - panel).minimum(_PANEL)) as done, team.across(m.columns) as at:
            j = panel + done
            x = _less_products(
                team, m[j, at], done, lambda k: a(j, panel + k), lambda k: m[panel + k, at]
            )
            m[j, at] = x = x if kernel.attributes["is_unit"] else x / a(j, j)
            team.put(0, j, first + at, x)
        _update(team, m, panel, lambda row, k: a(row.minimum(size - 1), panel + k))
    return team

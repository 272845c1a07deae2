"""The grid of a kernel's programs, and the loops within one. Both go in blocks."""

from __future__ import annotations

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from loomgrad.dtype import dtypes
from loomgrad.tile.ir import Loop, Node
from loomgrad.tile.tiles import Tile, as_operand, constant, make
from loomgrad.tile.tracing import active_trace

_MOST_STAGES = 8
_FARTHEST = 1 << 30  # of an end that comes from data, so that positions fit 32 bits


class Block(Tile):
    """The positions of one step of a loop: a tile with one axis, or none for a block of 1."""

    __slots__ = ()

    @property
    def start(self) -> Tile:
        return make("start", dtypes.index, (), [self])

    @property
    def stop(self) -> Tile:
        return make("stop", dtypes.index, (), [self])


def grid(*sizes: int | Tile, blocks: Sequence[int | None] | None = None) -> Iterator[Any]:
    """A loop whose steps run at once, each as one program. It gives a `Block` for each size."""
    trace = active_trace()
    if trace.has_grid or trace.open_loops or not sizes:
        raise ValueError("a kernel has one grid, of at least one size, outside its other loops")
    trace.has_grid, blocks = True, [None] * len(sizes) if blocks is None else blocks
    if len(blocks) != len(sizes):
        raise ValueError(f"a grid of {len(sizes)} sizes cannot have {len(blocks)} blocks")
    ends = [(_end(0), _end(x if _is_symbolic(x) else operator.index(x))) for x in sizes]
    return _steps(ends, [_loop(each, True) for each in blocks])


def range(
    start: Tile | int,
    stop: Tile | int | None = None,
    *,
    block: int | None = None,
    stages: int | None = None,
) -> Any:
    """A loop within one program, whose steps run in order. Its ends may be scalar tiles.

    On a GPU, the operands of its dots are loaded up to `stages` - 1 steps ahead.
    """
    if not active_trace().open_loops:
        raise ValueError("tile.range must be inside the loop over tile.grid")
    if stages is not None and not 1 <= (stages := operator.index(stages)) <= _MOST_STAGES:
        raise ValueError(f"a loop has from 1 to {_MOST_STAGES} stages, not {stages}")
    start, stop = (0, start) if stop is None else (start, stop)
    return _steps([(_end(start), _end(stop))], [_loop(block, False)._replace(stages=stages)])


def _is_symbolic(size: object) -> bool:
    """Whether it is a size of the kernel that a template builds, which is known at launch."""
    return isinstance(size, Tile) and size.node.kind == "evaluate" and not size.node.inputs


def _loop(size: int | None, is_grid: bool) -> Loop:
    if size is not None and (size := operator.index(size)) < 1:
        raise ValueError(f"a block needs at least one position, not {size}")
    return Loop(size, is_grid)


def _end(given: Tile | int) -> Node:
    if isinstance(end := as_operand(given), int) and abs(end) <= dtypes.int32.max:
        return constant(end, dtypes.index).node
    if not isinstance(end, Tile) or end.shape or not end.dtype.is_int:
        raise TypeError(f"a loop's end must be an integer of 32 bits or a scalar tile, not {end!r}")
    if end.node.dtype is not dtypes.index:
        end = end.maximum(max(-_FARTHEST, end.dtype.min)).minimum(min(_FARTHEST, end.dtype.max))
    return end.cast(dtypes.index).node


def _steps(ends: Sequence[tuple[Node, Node]], loops: Sequence[Loop]) -> Iterator[Any]:
    trace, steps = active_trace(), []
    for _ in "first", "second":
        nodes = [trace.add("loop", dtypes.index, (), *x) for x in zip(ends, loops, strict=True)]
        for node in nodes:
            node.shape = () if node.arg.size == 1 else (node,)
        with trace.step(nodes) as step:
            yield tuple(map(Block, nodes)) if nodes[1:] else Block(nodes[0])
        steps.append(step)
    trace.close_loops(*steps)

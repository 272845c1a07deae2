"""The gradient of attention's bias in tiles: its scores are summed over the batch, not stored."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import cast

from loomgrad import tile
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.dtype import dtypes
from loomgrad.ops.flash import apply_body
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target
from loomgrad.tile.proposals import inputs_of, traced_proposals
from loomgrad.tile.tiles import Tile, elementwise
from loomgrad.uop.graph import UOp

_MOST_TERMS = 256  # in one accumulator


def _digits(number: Tile, sizes: Sequence[int]) -> list[Tile]:
    return [number // math.prod(sizes[at + 1 :]) % size for at, size in enumerate(sizes)]


def _read(x: tile.Input, *index: Tile | slice) -> Tile:
    """With broadcasting."""
    pairs = zip(index[len(index) - x.ndim :], x.shape, strict=True)
    return x[tuple(0 if size == 1 and isinstance(at, Tile) else at for at, size in pairs)]


def summed_scores(
    operands: Sequence[tile.Input], shape: tuple[int, ...], summed: Sequence[int], score: UOp
) -> None:
    out, (*kept, queries, keys) = tile.output(shape, score.dtype), shape
    for matrix, rows, columns in tile.grid(math.prod(kept), queries, keys, blocks=(1, None, None)):
        total, own = tile.zeros(rows, columns), _digits(matrix, kept)
        for step in tile.range(math.prod(summed), block=1):
            batch = [x + y for x, y in zip(own, _digits(step, summed), strict=True)]
            products = [
                _read(a, *batch, rows, slice(None)) @ _read(b, *batch, columns, slice(None)).T
                for a, b in (operands[:2], operands[2:4])
            ]
            captured = [_read(x, *batch, rows[:, None], columns[None, :]) for x in operands[4:]]
            total += elementwise(lambda *x: apply_body(score, x), *products, *captured)
        out[(*own, rows, columns)] = total


def summed_scores_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    operands, score = inputs_of(kernel), kernel.attributes["score"]
    shape = cast("tuple[int, ...]", cast(Array, kernel.results[0]).shape)
    if not operands or score.dtype is not dtypes.float32 or 1 in shape[-2:]:
        return
    batches = [(1,) * (len(shape) - x.ndim) + x.shape for x in operands]
    sizes = [max(each) for each in zip(*batches, strict=True)][:-2]
    summed = [size // kept for size, kept in zip(sizes, shape, strict=False)]
    widths = [each.shape[-1] for each in operands[:4]]
    if (
        math.prod(summed) <= _MOST_TERMS
        and 1 < min(widths) <= max(widths) <= target.attention_width
    ):
        yield from traced_proposals(
            kernel, target, lambda: summed_scores(operands, shape, summed, score)
        )

"""Proposes attention.cu for softmax attention and for its gradients."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from loomgrad.backend import (
    Attention,
    FlashAttention,
    Point,
    Proposal,
    Target,
    UOp,
    kernel_name,
    max_volume,
)
from loomgrad_cuda.hopper.blocks import at_vector, one_by_one
from loomgrad_cuda.hopper.epilogue import Epilogue
from loomgrad_cuda.hopper.holes import OWN_BYTES, Holes, type_name, wgmma
from loomgrad_cuda.hopper.operands import BLOCK, DEPTH, Operand, suits_wgmma
from loomgrad_cuda.hopper.scores import add_limits, add_scores
from loomgrad_cuda.hopper.windows import size_of

_TILE = 128  # queries
_FEWEST_QUERIES = 32
_WIDEST = 128  # the sums of a wider head would not fit in registers
_REGISTERS = 192  # of a thread's, for products, weights and sums
_STAGES = (2, 3), (2, 2), (1, 2)  # of queries, and of keys and values


class _Matrix(NamedTuple):
    operand: Operand
    rows: UOp
    depth: UOp

    @property
    def sides(self) -> dict[UOp, int]:
        return {self.rows: BLOCK, self.depth: BLOCK}

    def fetch(self, kernel: FlashAttention, sizes: str, name: str, row: str, k: str = "k") -> str:
        """C++ that fetches it, given C++ for where a block starts along its rows and depth."""
        starts = one_by_one(kernel.batch).starts("tile.matrix") | {self.rows: row, self.depth: k}
        corner = f"[&](int row, int k) {{ return {self.operand.corner(self.sides, starts)}; }}"
        return f"fetch<{sizes}>(to, maps.{name}, barrier, {corner});"


def _matrix(node: UOp, rows: UOp, depth: UOp) -> _Matrix | None:
    operand = Operand.of(node, (rows,), (depth,))
    return _Matrix(operand, rows, depth) if operand and not operand.windows else None


def propose_attention(kernel: FlashAttention, target: Target) -> Iterator[Proposal]:
    ranges = (*kernel.ranges, kernel.keys, *(product.depth for product in kernel.products))
    if (
        len(kernel.width) != 1
        or max_volume(kernel.queries) < _FEWEST_QUERIES
        or not all(
            suits_wgmma((p.query, p.key, kernel.value), p.node, ranges) for p in kernel.products
        )
    ):
        return
    wanted = [(product.query, kernel.queries[0], product.depth) for product in kernel.products]
    wanted += [(product.key, kernel.keys, product.depth) for product in kernel.products]
    wanted += [(kernel.value, kernel.width[0], kernel.keys)]
    matrices = [matrix for each in wanted if (matrix := _matrix(*each))]
    if len(matrices) == len(wanted) and max(_sizes(kernel, BLOCK)) <= _WIDEST:
        for keys in (128, 64):
            yield from _proposal(kernel, target, matrices, keys)


def _sizes(kernel: FlashAttention, unit: int) -> tuple[int, int]:
    """The depth of the products and the width of the values, in whole units."""
    depth = max(size_of(product.depth) for product in kernel.products)
    return -(-depth // unit) * unit, -(-max_volume(kernel.width) // unit) * unit


def _proposal(
    kernel: FlashAttention, target: Target, operands: Sequence[_Matrix], keys: int
) -> Iterator[Proposal]:
    """One that takes so many keys at a time, if they fit in registers and in shared memory."""
    products, itemsize = len(kernel.products), kernel.value.dtype.itemsize
    (depth, width), (used_depth, used_width) = _sizes(kernel, BLOCK), _sizes(kernel, DEPTH)
    if (products * keys + keys // 2 + width) // 2 > _REGISTERS:
        return
    for query_stages, stages in _STAGES:
        elements = products * depth * (query_stages * _TILE + stages * keys) + stages * keys * width
        if elements * itemsize + OWN_BYTES <= target.local_bytes:
            break
    else:
        return
    down, matrices = -(-max_volume(kernel.queries) // _TILE), max_volume(kernel.batch)
    uneven = kernel.queries[0] in kernel.key_start.ranges | kernel.key_limit.ranges
    turns = 2 if uneven and matrices * down > target.cores else 1

    holes, softmax = Holes(target), isinstance(kernel, Attention)
    point = Point().at(kernel.batch, holes.position("tile.matrix", matrices))
    add_limits(holes, kernel, point, holes.position("tile.number", down) * _TILE, _TILE)
    counts = add_scores(holes, kernel, point, holes.position("query", down * _TILE), keys)
    epilogue = Epilogue(
        holes,
        kernel.result_stores if isinstance(kernel, Attention) else kernel.stores,
        kernel.result,
        (down * _TILE, width),
        width,
        lambda row, nth, count: at_vector(point.at(kernel.queries, row), kernel.width, nth, count),
    )
    epilogue.add_whole()
    source = holes.source(
        "attention.cu",
        kernel_name(kernel, "wgmma"),
        min(matrices * -(-down // turns), target.cores),
        elements * itemsize,
        [matrix.operand.tensor_map(matrix.sides) for matrix in operands],
        matrices=matrices,
        down=down,
        turns=turns,
        keys=keys,
        depth=depth,
        width=width,
        used_depth=used_depth,
        used_width=used_width,
        products=products,
        query_stages=query_stages,
        stages=stages,
        softmax=int(softmax),
        element_type=type_name(kernel.value.dtype),
        staged_type=type_name(epilogue.dtype),
        **counts,
        **_operand_holes(kernel, operands, used_width, keys),
    )
    yield Proposal(f"wgmma {'attention' if softmax else 'chain'}", (source,))


def _operand_holes(
    kernel: FlashAttention, operands: Sequence[_Matrix], width: int, keys: int
) -> dict[str, object]:
    *factors, v = operands
    count = len(kernel.products)
    fetch_queries = fetch_keys = starts = ""
    functions = wgmma("weights_times_value", width, None, v.operand)
    for nth, (q, k) in enumerate(zip(factors[:count], factors[count:], strict=True)):
        fetch_queries += q.fetch(
            kernel, "TILE, DEPTH", f"queries[{nth}]", "tile.number * TILE + row"
        )
        fetch_keys += k.fetch(kernel, "KEYS, DEPTH", f"keys[{nth}]", "block * KEYS + row")
        functions += wgmma(f"product{nth}", keys, q.operand, k.operand)
        transposed = f"{int(q.operand.transposed)}, {int(k.operand.transposed)}"
        starts += f"start<{nth}, {transposed}, product{nth}>();"
    return {
        "fetch_queries": fetch_queries,
        "fetch_keys": fetch_keys,
        "fetch_values": v.fetch(kernel, "WIDTH, KEYS", "values", "row", "block * KEYS + k"),
        "start_products": starts,
        "v_transposed": int(v.operand.transposed),
        "wgmma": functions,
    }

"""Flash attention on Hopper, forward and backward: fills in and proposes flash_attention.cu."""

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
    as_index,
    ceil_div,
    dtypes,
    kernel_name,
    max_volume,
    tidy,
    upper,
    volume,
    volume_hint,
)
from loomgrad_cuda.hopper.boxes import at_vector, unit_boxes
from loomgrad_cuda.hopper.epilogue import Epilogue
from loomgrad_cuda.hopper.score_mod import add_limits, add_scores
from loomgrad_cuda.hopper.sizes import smaller
from loomgrad_cuda.hopper.template_slots import (
    FIXED_SHARED_BYTES,
    MOST_TILES,
    TemplateSlots,
    type_name,
    wgmma,
)
from loomgrad_cuda.hopper.tma import BOX, WGMMA_K, TMAOperand, suits_wgmma

_TILE = 128  # queries
_FEWEST_QUERIES = 32
_WIDEST = 256  # of one wgmma instruction
_REGISTERS = 192  # of a thread's, for products, weights and accumulators
_STAGES = (2, 3), (2, 2), (1, 2)  # of queries, and of keys and values


class _Operand(NamedTuple):
    operand: TMAOperand
    rows: UOp
    depth: UOp

    @property
    def sides(self) -> dict[UOp, int]:
        return {self.rows: BOX, self.depth: BOX}

    def load(self, batch: dict[UOp, str], sizes: str, name: str, row: str, k: str = "k") -> str:
        """C++ for its TMA loads, given C++ for where a box starts along each range."""
        coordinates = self.operand.coordinates(self.sides, batch | {self.rows: row, self.depth: k})
        function = f"[&](int row, int k) {{ return {coordinates}; }}"
        return f"load_tile<{sizes}>(to, maps.{name}, barrier, {function});"


def _operand(node: UOp, rows: UOp, depth: UOp) -> _Operand | None:
    operand = TMAOperand.of(node, (rows,), (depth,))
    return _Operand(operand, rows, depth) if operand and not operand.windows else None


def propose_attention(kernel: FlashAttention, target: Target) -> Iterator[Proposal]:
    ranges = (*kernel.ranges, kernel.keys, *(product.depth for product in kernel.products))
    if (
        len(kernel.width) != 1
        or volume_hint(kernel.queries) < _FEWEST_QUERIES
        or not all(
            suits_wgmma((p.query, p.key, kernel.value), p.node, ranges) for p in kernel.products
        )
    ):
        return
    wanted = [(product.query, kernel.queries[0], product.depth) for product in kernel.products]
    wanted += [(product.key, kernel.keys, product.depth) for product in kernel.products]
    wanted += [(kernel.value, kernel.width[0], kernel.keys)]
    operands = [operand for each in wanted if (operand := _operand(*each))]
    if len(operands) == len(wanted) and max(_sizes(kernel, BOX)) <= _WIDEST:
        for keys in (128, 64):
            yield from _proposal(kernel, target, operands, keys)


def _sizes(kernel: FlashAttention, unit: int) -> tuple[int, int]:
    """The depth of the products and the width of the values, in whole units."""
    depth = max(max_volume([product.depth]) for product in kernel.products)
    return -(-depth // unit) * unit, -(-max_volume(kernel.width) // unit) * unit


def _proposal(
    kernel: FlashAttention, target: Target, operands: Sequence[_Operand], keys: int
) -> Iterator[Proposal]:
    """A proposal with blocks of `keys`, if those fit in registers and in shared memory."""
    products, itemsize = len(kernel.products), kernel.value.dtype.itemsize
    (depth, width), (used_depth, used_width) = _sizes(kernel, BOX), _sizes(kernel, WGMMA_K)
    if (products * keys + keys // 2 + width) // 2 > _REGISTERS:
        return
    for query_stages, stages in _STAGES:
        elements = products * depth * (query_stages * _TILE + stages * keys) + stages * keys * width
        if elements * itemsize + FIXED_SHARED_BYTES <= target.local_bytes:
            break
    else:
        return
    tiles_m, batches = ceil_div(volume(kernel.queries), _TILE), volume(kernel.batch)
    if upper(batches * tiles_m) >= MOST_TILES:
        return
    uneven = kernel.queries[0] in kernel.key_start.ranges | kernel.key_limit.ranges
    pairs = as_index(batches * tiles_m) > target.cores if uneven else UOp.const(dtypes.bool, False)
    tiles_per_job = tidy(pairs.where(as_index(2), 1))
    jobs_in_batch = tidy(pairs.where(as_index(ceil_div(tiles_m, 2)), tiles_m))
    jobs = tidy(batches * jobs_in_batch)

    slots, softmax = TemplateSlots(target), isinstance(kernel, Attention)
    point = Point().at(kernel.batch, slots.position("tile.matrix", batches))
    add_limits(slots, kernel, point, slots.position("tile.number", tiles_m) * _TILE, _TILE)
    constants = add_scores(slots, kernel, point, slots.position("query", tiles_m * _TILE), keys)
    epilogue = Epilogue(
        slots,
        kernel.result_stores if isinstance(kernel, Attention) else kernel.stores,
        kernel.result,
        (upper(tiles_m) * _TILE, width),
        width,
        lambda row, nth, count: at_vector(point.at(kernel.queries, row), kernel.width, nth, count),
    )
    epilogue.add_full()
    source = slots.source(
        "flash_attention.cu",
        kernel_name(kernel, "wgmma"),
        smaller(jobs, target.cores),
        elements * itemsize,
        [each.operand.tensor_map(each.sides) for each in operands],
        tiles_m=slots.size(tiles_m),
        tiles_per_job=slots.size(tiles_per_job),
        jobs_in_batch=slots.size(jobs_in_batch),
        jobs=slots.size(jobs),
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
        **constants,
        **_operand_slots(slots, kernel, operands, used_width, keys),
    )
    yield Proposal(f"wgmma flash attention{'' if softmax else ' backward'}", (source,))


def _operand_slots(
    slots: TemplateSlots,
    kernel: FlashAttention,
    operands: Sequence[_Operand],
    width: int,
    keys: int,
) -> dict[str, object]:
    *factors, v = operands
    count, batch = len(kernel.products), unit_boxes(kernel.batch).starts("tile.matrix", slots.size)
    load_queries = load_keys = starts = ""
    functions = wgmma("wgmma_pv", width, None, v.operand)
    for nth, (q, k) in enumerate(zip(factors[:count], factors[count:], strict=True)):
        load_queries += q.load(
            batch, "TILE_M, DEPTH", f"queries[{nth}]", "tile.number * TILE_M + row"
        )
        load_keys += k.load(batch, "KEYS, DEPTH", f"keys[{nth}]", "block * KEYS + row")
        functions += wgmma(f"product{nth}", keys, q.operand, k.operand)
        transposed = f"{int(q.operand.transposed)}, {int(k.operand.transposed)}"
        starts += f"issue_product<{nth}, {transposed}, product{nth}>();"
    return {
        "load_queries": load_queries,
        "load_keys": load_keys,
        "load_values": v.load(batch, "WIDTH, KEYS", "values", "row", "block * KEYS + k"),
        "issue_products": starts,
        "v_transposed": int(v.operand.transposed),
        "wgmma": functions,
    }

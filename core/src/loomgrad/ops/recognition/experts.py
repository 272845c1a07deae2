"""Finds `x @ w[expert]`, in any order of axes, and gives a `grouped_dot` of the sorted rows."""

from __future__ import annotations

from collections.abc import Sequence

from loomgrad.dtype import dtypes
from loomgrad.ops.autodiff import Rewrite
from loomgrad.ops.grouped import grouped_dot
from loomgrad.ops.products import dot_op, is_gemm
from loomgrad.ops.recognition.terms import Term, stands_for_source
from loomgrad.ops.registry import is_call
from loomgrad.uop import tensors
from loomgrad.uop.args import Shape
from loomgrad.uop.graph import ZERO, UOp
from loomgrad.uop.indexing import Index, broadcast_index, fresh_index, ranges_in, source_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, volume_hint
from loomgrad.uop.shapes import broadcast, product, size_hint

_MOVES = (Ops.RESHAPE, Ops.PERMUTE, Ops.EXPAND)
_FEWEST_ROWS = 8  # for an average expert; with fewer, reading its matrix for each is as fast
_SMALLEST_MATRIX = 1024


def recognise_experts(nodes: Sequence[UOp]) -> dict[UOp, Rewrite]:
    if not any(node.op is Ops.GATHER and len(node.src[0].shape) == 3 for node in nodes):
        return {}
    dots = (x for x in nodes if is_call(x, dot_op) and len(x.arg.keywords["axes"]) == 1)
    found = {x: _rewrite(x, *x.src) or _rewrite(x, *x.src[::-1]) for x in dots}
    return {node: rewrite for node, rewrite in found.items() if rewrite}


def _rewrite(node: UOp, x: UOp, matrices: UOp) -> Rewrite | None:
    shape = broadcast(x.shape, matrices.shape)
    index, path = fresh_index(shape, 0), [node]
    gathered, at = Term(matrices, broadcast_index(index, matrices.shape))
    while gathered.op in _MOVES or stands_for_source(gathered):
        at = source_index(gathered, at)[0] if gathered.op in _MOVES else at
        path.append(gathered)
        gathered = gathered.src[0]
    if gathered.op is not Ops.GATHER or [len(each.shape) for each in gathered.src[:-1]] != [3]:
        return None
    (table, picks), (*picked, down, across) = gathered.src, at
    depth = index[node.arg.keywords["axes"][0]]
    column = across if down is depth else down
    rows = tuple(each for each in ranges_in(index) if each not in (depth, column))
    is_plain = depth in (down, across) and column in ranges_in(index) and column is not depth
    if not is_plain or not {*picked} <= {ZERO, *rows} or type(node.device) is not str:
        return None
    experts, *matrix = map(size_hint, table.shape)
    is_small = volume_hint(rows) < _FEWEST_ROWS * experts or product(matrix) < _SMALLEST_MATRIX
    if is_small or column in broadcast_index(index, x.shape) or is_gemm(node):
        return None
    inputs = _arranged(x, broadcast_index(index, x.shape), (*rows, depth))
    chosen = _arranged(picks, tuple(picked), rows)
    results = _by_expert(
        tensors.reshape(inputs, (product(chosen.shape), extent(depth))),
        table if down is depth else tensors.transpose(table),
        tensors.reshape(chosen, (product(chosen.shape),)),
        node,
    )
    results = tensors.reshape(results, (*chosen.shape, extent(column)))
    kept = tuple(each for each in ranges_in(index) if each is not depth)
    value = tensors.reshape(_arranged(results, (*rows, column), kept), node.shape)
    return Rewrite(value, dict.fromkeys((x, table, picks)), {*path, gathered})


def _arranged(x: UOp, at: Index, wanted: Index) -> UOp:
    """`x`, whose axes have the ranges `at`, with an axis for each of `wanted`."""
    own = ranges_in(at)
    x = tensors.reshape(x, tuple(map(extent, own)))
    x = tensors.permute(x, [own.index(each) for each in wanted if each in own])
    spread: Shape = tuple(extent(each) if each in own else 1 for each in wanted)
    return tensors.expand(tensors.reshape(x, spread), tuple(map(extent, wanted)))


def _by_expert(x: UOp, table: UOp, chosen: UOp, node: UOp) -> UOp:
    """A counting sort. A row whose expert is out of range has no place, and so gives zeros."""
    kind, (count,) = dtypes.int32, chosen.shape
    wide = max(chosen.dtype, kind)
    hot = tensors.unsqueeze(chosen, 1).cast(wide).eq(tensors.iota(table.shape[0]).cast(wide))
    sizes = tensors.reduce(hot.cast(kind), Ops.ADD, [0])
    starts = tensors.scan(sizes, Ops.ADD, 1) - sizes
    ranks = hot.where(starts + tensors.scan(hot.cast(kind), Ops.ADD, 0), 0)
    places = tensors.contiguous(tensors.reshape(tensors.reduce(ranks, Ops.ADD, [1]), (count,)) - 1)
    nowhere = tensors.full((count,), -1, kind, node.device)
    order = tensors.scatter(nowhere, tensors.iota(count).cast(kind), [places])
    sizes = tensors.reshape(sizes, table.shape[:1])
    sorted_results = grouped_dot(tensors.gather(x, [order]), table, sizes, dtype=node.dtype)
    return tensors.gather(sorted_results, [places])

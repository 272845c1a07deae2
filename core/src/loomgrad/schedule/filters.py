"""Puts the channels of depthwise filters last, as those of the activations that they multiply."""

from __future__ import annotations

from loomgrad.ops.products import dot_op
from loomgrad.ops.registry import is_call
from loomgrad.schedule.named import replace_nodes
from loomgrad.schedule.problem import Problem
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import product


def transpose_filters(problem: Problem) -> None:
    """Threads that take neighbouring channels would otherwise each read another cache line."""
    replacements = {}
    for node in problem.graph.toposort():
        if is_call(node, dot_op) and not node.tag and _is_depthwise(node):
            target, (patches, filters) = problem.target_of(node), node.src
            if target.channels_last and target.has_workgroups:
                channels, count = filters.shape[0], product(filters.shape[-2:])
                taps = tensors.transpose(tensors.reshape(filters, (channels, count)))
                stored = tensors.reshape(tensors.contiguous(taps), (*filters.shape[-2:], channels))
                filters = tensors.reshape(tensors.permute(stored, (2, 0, 1)), filters.shape)
                replacements[node] = node.with_src(patches, filters)
    replace_nodes(problem, replacements)


def _is_depthwise(dot: UOp) -> bool:
    """Whether it sums 2-D windows of each channel by a filter of that channel's own."""
    patches, filters = dot.src
    if patches.op is not Ops.RESHAPE or patches.src[0].op is not Ops.UNFOLD:
        return False
    return filters.device is not None and filters.shape[1:-2] == (1,) * 4 and filters.shape[0] != 1

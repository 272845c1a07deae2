"""The passes for activation checkpointing."""

from __future__ import annotations

from loomgrad.ops.checkpoints import checkpoint_op, recomputed
from loomgrad.ops.registry import is_call
from loomgrad.schedule.named import decomposed, replace_nodes
from loomgrad.schedule.problem import Problem
from loomgrad.uop.args import Recomputation
from loomgrad.uop.graph import UOp
from loomgrad.uop.opcodes import Ops


def inline_checkpoints(problem: Problem) -> None:
    if any(is_call(node, checkpoint_op) for node in problem.graph.toposort()):
        problem.graph = decomposed(problem.graph, lambda node: is_call(node, checkpoint_op))


def number_recomputations(problem: Problem) -> None:
    """Leaves a no-op for each input of one, whose tag keeps the work apart and gives its turn."""
    nodes = problem.graph.toposort()
    if barriers := [node for node in nodes if is_call(node, recomputed)]:
        waited = {node.src[1] for node in barriers}
        turns = {node: Recomputation(at) for at, node in enumerate(nodes, 1) if node in waited}
        tagged = {
            x: UOp(Ops.RESHAPE, x.dtype, x.src[:1], x.shape, turns[x.src[1]]) for x in barriers
        }
        replace_nodes(problem, tagged)

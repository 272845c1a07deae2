"""The passes that deal with named operations, before the graph is cut into kernels."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import TypeAlias

from loomgrad.ops.claimed import CLAIMED
from loomgrad.ops.recognition import recognise_attention
from loomgrad.ops.recognition.experts import recognise_experts
from loomgrad.plugin.events import FusionRefused
from loomgrad.plugin.trace import emit
from loomgrad.schedule.problem import Problem
from loomgrad.settings import NOOPT, VIZ
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.rewrite import graph_rewrite

_Choice: TypeAlias = Callable[[UOp], bool]
_decomposing = PatternMatcher()


def name_attention(problem: Problem) -> None:
    def declined(node: UOp, reason: str) -> None:
        emit(FusionRefused(node, f"it is not run as flash attention, since {reason}"))

    rewrites = recognise_attention(problem.graph.toposort(), declined)
    for root, rewrite in rewrites.items() if VIZ.value else ():
        for new in toposort([rewrite.value], lambda each: each not in rewrite.inputs):  # noqa: B023
            inherit_line(new, root)
    replace_nodes(problem, {root: rewrite.value for root, rewrite in rewrites.items()})


def name_experts(problem: Problem) -> None:
    rewrites = recognise_experts(problem.graph.toposort())
    replace_nodes(problem, {root: rewrite.value for root, rewrite in rewrites.items()})


def replace_nodes(problem: Problem, replacements: Mapping[UOp, UOp]) -> None:
    """Replaces nodes in the graph and, unlike `substitute`, inside the replacements too."""
    if not replacements:
        return
    done: dict[UOp, UOp] = {}
    for node in toposort([problem.graph], sources=lambda node: replacements.get(node, node).src):
        new = replacements.get(node, node)
        done[node] = new.with_src(*[done[source] for source in new.src])
        if VIZ.value:
            inherit_line(done[node], node)
    problem.graph = done[problem.graph]
    problem.materialized = {done[node] for node in problem.materialized if node in done}


@_decomposing.rule(UPat((Ops.NAMED, Ops.RESULT), name="node"))
def use_decomposition(ctx: _Choice, node: UOp) -> UOp | None:
    """A result of a chosen operation is that result of its decomposition."""
    call, number = (node, 0) if node.op is Ops.NAMED else (node.src[0], node.arg)
    return call.arg.operation.decomposed(call)[number] if ctx(call) else None


def decomposed(graph: UOp, is_chosen: _Choice) -> UOp:
    return graph_rewrite(graph, _decomposing, is_chosen, bottom_up=True, name="decompose")


def decompose(problem: Problem) -> None:
    """Decomposes named operations, unless claimed or with a loop that the target can run."""
    claimed: dict[UOp, bool] = {}

    def must_go(node: UOp) -> bool:
        if node.device is None:
            return True
        if node.arg.operation.is_opaque:
            claimed[node] = True
        if not NOOPT.value and node not in claimed:
            claimed[node] = problem.is_claimed(node)
        if claimed.get(node):
            return False
        if (loop := node.arg.operation.loop) is None:
            return True
        if reason := loop.refusal(node, problem.target_of(node)):
            emit(FusionRefused(node, f"it is decomposed, since {reason}"))
        return bool(reason)

    problem.graph = decomposed(problem.graph, must_go)
    if any(claimed.values()):
        nodes = filter(claimed.get, problem.graph.toposort())
        replace_nodes(problem, {node: node.replace(tag=CLAIMED) for node in nodes})


def fix_scalars(problem: Problem) -> None:
    """Makes bound variables launch arguments, so kernels that differ only in them compile once."""
    variables: dict[UOp, UOp] = {}
    for node in problem.graph.toposort():
        if node.op is Ops.BIND:
            variables[node] = UOp.variable(
                f"fixed{len(variables)}", node.vmin, node.vmax, node.dtype
            )
            problem.fixed_scalars[variables[node]] = node.val
    if variables:
        problem.graph = problem.graph.substitute(variables)


def share_results(problem: Problem) -> None:
    """Has a VJP read an operation's result in the form in which it is materialized.

    Attention's result is mostly stored transposed, for the next matmul. The kernel that stores it
    also saves the operation's other results, so they depend on that store.
    """
    nodes = problem.graph.toposort()
    calls = {node.src[0] for node in nodes if node.op is Ops.RESULT and not node.src[0].tag}
    consumers: dict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes if calls else ():
        for source in dict.fromkeys(node.src):
            consumers[source].append(node)
    stored = {call: _moves_after(call, consumers, problem.materialized) for call in calls}
    first_moves = {moves[0] for moves in stored.values() if moves}
    done: dict[UOp, UOp] = {}

    def sources(node: UOp) -> list[UOp]:
        keeps = node in first_moves
        return [stored[each][-1] if stored.get(each) and not keeps else each for each in node.src]

    for node in toposort([problem.graph] if first_moves else (), sources=sources):
        new = [done[source] for source in sources(node)]
        for at, (old, read) in enumerate(zip(node.src, sources(node), strict=True)):
            if read is not old and node.op is not Ops.RESULT:
                new[at] = _moved_back(new[at], stored[old])
        done[node] = node.with_src(*new)
    if done:
        problem.graph = done[problem.graph]
        problem.materialized = {done[node] for node in problem.materialized if node in done}


def _moves_after(call: UOp, consumers: Mapping[UOp, list[UOp]], kept: set[UOp]) -> list[UOp]:
    """The chain of reshapes and permutations after `call`, up to where it branches."""
    moves = [each for each in consumers[call] if each.op in (Ops.RESHAPE, Ops.PERMUTE)]
    if len(moves) != 1 or call in kept or any(each.op is Ops.SINK for each in consumers[call]):
        return []
    while moves[-1] not in kept and len(uses := consumers[moves[-1]]) == 1:
        if uses[0].op not in (Ops.RESHAPE, Ops.PERMUTE):
            break
        moves.append(uses[0])
    return moves


def _moved_back(value: UOp, moves: list[UOp]) -> UOp:
    for move in reversed(moves):
        if move.op is Ops.PERMUTE:
            value = tensors.permute(value, [move.arg.index(at) for at in range(len(move.arg))])
        else:
            value = tensors.reshape(value, move.src[0].shape)
    return value

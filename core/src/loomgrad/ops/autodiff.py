"""Carries a gradient from a result back to what it was computed from."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import nullcontext

from loomgrad.dtype import dtypes
from loomgrad.ops.vjps import ELEMENTWISE_RULES, RULES, Gradients
from loomgrad.settings import VIZ
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import differentiating, note_line
from loomgrad.uop.opcodes import Ops

_FLAT = frozenset({Ops.DETACH, Ops.BITCAST})


def history(*roots: UOp) -> list[UOp]:
    """The nodes that a gradient of `roots` reaches, sources first."""
    return toposort(roots, _carries_gradient, differentiable_sources)


def _carries_gradient(node: UOp) -> bool:
    return node.dtype.is_float and node.op not in _FLAT


def differentiable_sources(node: UOp) -> tuple[UOp, ...]:
    return node.src[1:] if node.op is Ops.CUSTOM_GRADIENT else node.src


def downstream(nodes: list[UOp], targets: Collection[UOp]) -> set[UOp]:
    """The nodes of a `history` that are computed from any of `targets`."""
    found: set[UOp] = set()
    for node in nodes:
        if any(source in found or source in targets for source in differentiable_sources(node)):
            found.add(node)
    return found


def backpropagate(
    nodes: list[UOp], seed: UOp, targets: Collection[UOp], reached: set[UOp]
) -> dict[UOp, UOp]:
    """The gradients of the `targets` that are in `nodes`, a `history` whose root has `seed`.

    `reached` is what is `downstream` of them.
    """
    leading = reached.union(targets)
    gradients = {nodes[-1]: seed} if nodes else {}
    for node in reversed(nodes):
        if node not in gradients or not any(source in leading for source in node.src):
            continue
        with differentiating(node) if VIZ.value else nullcontext():
            for source, part in zip(node.src, _apply_rule(gradients[node], node), strict=False):
                if part is not None and source in leading:
                    part = tensors.sum_to(part, source.shape)
                    gradients[source] = gradients[source] + part if source in gradients else part
                    if VIZ.value:
                        note_line(gradients[source])
    return {target: gradients[target] for target in targets if target in gradients}


def _apply_rule(g: UOp, node: UOp) -> Gradients:
    if node.op in RULES:
        return RULES[node.op](g, node)
    if node.op not in ELEMENTWISE_RULES:
        raise RuntimeError(f"{node.op.name} has no gradient")
    rule = ELEMENTWISE_RULES[node.op]
    if not node.dtype.is_narrow_float or node.op in (Ops.CAST, Ops.WHERE, Ops.ADD, Ops.MUL):
        return rule(g, node, *node.src)
    # The rule gets the result before its rounding: 1 - tanh² would lose all its digits.
    sources = tuple(source.cast(dtypes.float32) for source in node.src)
    parts = rule(g.cast(dtypes.float32), node.replace(dtype=dtypes.float32, src=sources), *sources)
    return [None if part is None else part.cast(node.dtype) for part in parts]

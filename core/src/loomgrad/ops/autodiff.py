"""Reverse-mode differentiation: carries gradients from results back to what they came from."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import nullcontext
from typing import NamedTuple

from loomgrad.dtype import dtypes
from loomgrad.ops.registry import results_of
from loomgrad.ops.vjps import ELEMENTWISE_RULES, RULES, Gradients
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import differentiating, keeps_lines, note_line
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import call_under

_FLAT, _CALLS = frozenset({Ops.DETACH, Ops.BITCAST}), frozenset({Ops.NAMED, Ops.RESULT})


class Rewrite(NamedTuple):
    """An equal `value` for a node, made from the same `inputs`, and with a better gradient."""

    value: UOp
    inputs: Collection[UOp]
    interior: Collection[UOp]
    """The nodes between the inputs and that node, which the value bypasses."""


def history(*roots: UOp) -> list[UOp]:
    """The nodes that a gradient of `roots` reaches, sources first."""
    return toposort(roots, carries_gradient, differentiable_sources)


def carries_gradient(node: UOp) -> bool:
    if node.op in _CALLS and not call_under(node).arg.operation.has_gradient:
        return False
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


def vjp(seeds: Mapping[UOp, UOp], inputs: Collection[UOp]) -> dict[UOp, UOp]:
    """The gradients of those `inputs` that get one, given some results' gradients.

    The inputs count as independent: nothing under them is looked at.
    """
    nodes = history_within(seeds, lambda node: node not in inputs)
    return backpropagate(nodes, seeds, inputs, downstream(nodes, inputs))


def history_within(roots: Collection[UOp], is_inside: Callable[[UOp], bool]) -> list[UOp]:
    return toposort(
        roots, lambda node: carries_gradient(node) and is_inside(node), differentiable_sources
    )


def backpropagate(
    nodes: list[UOp],
    seeds: Mapping[UOp, UOp],
    targets: Collection[UOp],
    reached: set[UOp],
    rewrites: Mapping[UOp, Rewrite] = {},
) -> dict[UOp, UOp]:
    """The gradients of the `targets` in `nodes`, a `history`. `reached` is `downstream` of them."""
    leading, gradients = reached.union(targets), dict(seeds)
    further: dict[UOp, dict[int, UOp]] = defaultdict(dict)  # of operations' results after the first
    bypassed: list[tuple[UOp, UOp]] = []
    for node in reversed(nodes):
        g = gradients.get(node)
        if (g is None and node not in further) or not any(each in leading for each in node.src):
            continue
        with differentiating(node) if keeps_lines() else nullcontext():
            if g is not None and node.op is Ops.RESULT:
                further[node.src[0]][node.arg] = g
                continue
            if g is not None and node in rewrites:
                parts = _through_rewrite(node, g, rewrites[node], targets, bypassed)
            elif g is not None and node.op is not Ops.NAMED:
                parts = list(zip(node.src, _of_primitive(g, node), strict=False))
            else:
                given = further.pop(node, {}) | ({} if g is None else {0: g})
                parts = list(zip(node.src, _of_named(given, node), strict=False))
            for source, part in parts:
                if part is not None and source in leading:
                    _add(gradients, source, tensors.sum_to(part, source.shape))
    for target, part in bypassed:
        _add(gradients, target, part)
    return {target: gradients[target] for target in targets if target in gradients}


def _add(gradients: dict[UOp, UOp], node: UOp, part: UOp) -> None:
    gradients[node] = gradients[node] + part if node in gradients else part
    if keeps_lines():
        note_line(gradients[node])


def _through_rewrite(
    node: UOp, g: UOp, rewrite: Rewrite, targets: Collection[UOp], bypassed: list[tuple[UOp, UOp]]
) -> list[tuple[UOp, UOp | None]]:
    """The gradients of the rewrite's inputs.

    Targets in its interior get theirs as it was written. Those go to `bypassed`, and no further.
    """
    _, inputs, interior = rewrite
    written = history_within([node], lambda each: each in interior and each not in inputs)
    if inner := {each for each in written[:-1] if each in targets}:
        bypassed += backpropagate(written, {node: g}, inner, downstream(written, inner)).items()
    return list(vjp({rewrite.value: g}, inputs).items())


def _of_named(gs: dict[int, UOp], node: UOp) -> Gradients:
    operation, attributes = node.arg.operation, node.arg.keywords
    if operation.vjp is None:
        # The tags keep operands apart that are equal, or that are computed from each other.
        own = [UOp(Ops.RESHAPE, x.dtype, (x,), x.shape, at) for at, x in enumerate(node.src)]
        own = [x if x.dtype.is_float else x.src[0] for x in own]
        seeds: dict[UOp, UOp] = {}
        for number, g in gs.items():
            _add(seeds, operation.decomposed(node.with_src(*own))[number], g)
        return list(map(vjp(seeds, dict.fromkeys(own)).get, own))
    results = results_of(node)
    given = gs[0] if isinstance(results, UOp) else tuple(map(gs.get, range(len(results))))
    parts = operation.vjp(given, results, *node.src, **attributes)
    if isinstance(parts, UOp) or len(parts) != len(node.src):
        raise TypeError(f"the VJP of {operation.name} must give a list, of a gradient per operand")
    pairs = zip(parts, node.src, strict=False)
    return [None if part is None else part.cast(source.dtype) for part, source in pairs]


def _of_primitive(g: UOp, node: UOp) -> Gradients:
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

"""Gradients of whole graphs, in which hand-written attention and experts first get their names."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from loomgrad.ops.autodiff import Rewrite, backpropagate, downstream, history, history_within
from loomgrad.ops.recognition import recognise_attention
from loomgrad.ops.recognition.experts import recognise_experts
from loomgrad.settings import NOOPT
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp


def _rewrites(nodes: list[UOp]) -> dict[UOp, Rewrite]:
    return {} if NOOPT.value else recognise_attention(nodes) | recognise_experts(nodes)


def differentiate(
    nodes: list[UOp], seed: UOp, targets: Collection[UOp], reached: set[UOp]
) -> dict[UOp, UOp]:
    """The gradients of the `targets` in `nodes`, a `history` whose root's gradient is `seed`."""
    return backpropagate(nodes, dict.fromkeys(nodes[-1:], seed), targets, reached, _rewrites(nodes))


def gradients_of(seeds: Iterable[tuple[UOp, UOp]], inputs: Iterable[UOp]) -> dict[UOp, UOp]:
    """The same for a body: several results, each with its gradient, and nothing under `inputs`."""
    totals: dict[UOp, UOp] = {}
    for node, g in seeds:
        totals[node] = totals[node] + g if node in totals else g
    targets = dict.fromkeys(inputs)
    nodes = history_within(totals, lambda node: node not in targets)
    return backpropagate(nodes, totals, targets, downstream(nodes, targets), _rewrites(nodes))


def gradient(result: UOp, targets: Sequence[UOp], seed: UOp | None = None) -> list[UOp]:
    """The gradient of `result` for each target. `seed` is that of `result`, or else ones."""
    nodes, wanted = history(result), dict.fromkeys(targets)
    seed = tensors.full_like(result, 1) if seed is None else seed
    found = differentiate(nodes, seed, wanted, downstream(nodes, wanted))
    return [found[each] if each in found else tensors.full_like(each, 0) for each in targets]

"""Gradients of whole graphs, in which hand-written attention and experts first get their names."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from loomgrad.ops.autodiff import backpropagate, downstream, history
from loomgrad.ops.recognition import recognise_attention
from loomgrad.ops.recognition.experts import recognise_experts
from loomgrad.settings import NOOPT
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp


def differentiate(
    nodes: list[UOp], seed: UOp, targets: Collection[UOp], reached: set[UOp]
) -> dict[UOp, UOp]:
    """The gradients of the `targets` in `nodes`, a `history` whose root's gradient is `seed`."""
    rewrites = {} if NOOPT.value else recognise_attention(nodes) | recognise_experts(nodes)
    return backpropagate(nodes, dict.fromkeys(nodes[-1:], seed), targets, reached, rewrites)


def gradient(result: UOp, targets: Sequence[UOp], seed: UOp | None = None) -> list[UOp]:
    """The gradient of `result` for each target. `seed` is that of `result`, or else ones."""
    nodes, wanted = history(result), dict.fromkeys(targets)
    seed = tensors.full_like(result, 1) if seed is None else seed
    found = differentiate(nodes, seed, wanted, downstream(nodes, wanted))
    return [found[each] if each in found else tensors.full_like(each, 0) for each in targets]

"""Finds hand-written softmax attention, in any order of axes, and gives the named operation for it.

Autodiff asks before it differentiates, and the scheduler before it fuses. Both get the same nodes.
`terms` follows one element of a result through the movement ops, `formulas` reads the softmax that
it finds, and `rebuilding` turns the places that it reads into the operands of `attention`.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from loomgrad.ops.attentions import attention
from loomgrad.ops.autodiff import Rewrite
from loomgrad.ops.normalization import softmax
from loomgrad.ops.products import dot_op
from loomgrad.ops.recognition.formulas import Formula, read_formula
from loomgrad.ops.recognition.rebuilding import as_attention
from loomgrad.ops.recognition.terms import DeclinedError, stands_for_source
from loomgrad.ops.registry import is_call
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, MOVEMENT, Ops

_LONGEST_PATH = 32  # of nodes between a softmax and its product with the values, or after that


def recognise_attention(
    nodes: Sequence[UOp], declined: Callable[[UOp, str], object] = lambda node, reason: None
) -> dict[UOp, Rewrite]:
    """The rewrite for the last node of each attention in a graph, which `nodes` has in order."""
    powers = [node for node in nodes if node.op is Ops.EXP or is_call(node, softmax)]
    if not powers:
        return {}
    consumers: dict[UOp, list[UOp]] = defaultdict(list)
    for node in nodes:
        for source in dict.fromkeys(node.src):
            consumers[source].append(node)
    found: dict[UOp, tuple[Formula, UOp]] = {}
    for product in dict.fromkeys(filter(_is_sum, _after(powers, consumers))):
        for root in _possible_ends(product, consumers):
            try:
                if (formula := read_formula(root)) is not None:
                    found[root] = formula, as_attention(formula)
                    break
            except DeclinedError as error:
                declined(root, str(error))
                break
    return _sparing_scores(nodes, found, declined)


def _is_sum(node: UOp) -> bool:
    return is_call(node, dot_op) or (node.op is Ops.REDUCE_AXIS and node.arg.op is Ops.ADD)


def _after(starts: Sequence[UOp], consumers: dict[UOp, list[UOp]]) -> Iterator[UOp]:
    """What is computed from `starts` by a few elementwise ops and moves, and one more op."""
    seen = set(starts)
    for _ in range(_LONGEST_PATH):
        starts = [each for node in starts for each in consumers[node] if each not in seen]
        yield from (starts := list(dict.fromkeys(starts)))
        seen.update(starts)
        starts = [x for x in starts if x.op in ELEMENTWISE | MOVEMENT or stands_for_source(x)]


def _possible_ends(product: UOp, consumers: dict[UOp, list[UOp]]) -> Iterator[UOp]:
    """The product or a later division, each with the cast that rounds it, if one does."""
    for end in (product, *_first_arithmetic(product, consumers)):
        rounded = [x for x in _first_arithmetic(end, consumers, False) if x.op is Ops.CAST]
        is_rounded = (
            len(rounded) == 1 and rounded[0].dtype.is_float and rounded[0].dtype < end.dtype
        )
        yield rounded[0] if is_rounded and rounded[0].dtype.itemsize > 1 else end


def _first_arithmetic(
    start: UOp, consumers: dict[UOp, list[UOp]], skips_casts: bool = True
) -> list[UOp]:
    """The nearest consumers that do more than move a value."""
    found, pending = list[UOp](), list(consumers[start])
    while pending and len(found) + len(pending) < _LONGEST_PATH:
        node = pending.pop()
        if node.op in MOVEMENT or stands_for_source(node) or (skips_casts and node.op is Ops.CAST):
            pending += consumers[node]
        elif not skips_casts or node.op in (Ops.FDIV, Ops.MUL):
            found.append(node)
    return found


def _sparing_scores(
    nodes: Sequence[UOp],
    found: dict[UOp, tuple[Formula, UOp]],
    declined: Callable[[UOp, str], object],
) -> dict[UOp, Rewrite]:
    """Leaves out those whose scores something else needs, unless a gradient has them already."""
    if not found:
        return {}
    known = set(nodes)
    values = {root: value for root, (_, value) in found.items()}
    alive = set(
        toposort(
            nodes[-1:],
            sources=lambda node: (values[node],) if node in values else node.src,
        )
    )
    rewrites = {}
    for root, (formula, value) in found.items():
        new = toposort([value], lambda node: node not in known)
        is_shared = not any(is_call(node, attention) for node in new)
        if is_shared or alive.isdisjoint(formula.written_products):
            rewrites[root] = Rewrite(value, formula.inputs, formula.interior)
        else:
            declined(root, "something else needs its scores")
    return rewrites

"""Takes comparisons of positions out of attention's masks, so that kernels skip what they hide.

A model builds one mask for all its layers, as `causal & is_token`, which would be stored whole.
"""

from __future__ import annotations

import functools
import operator

from loomgrad.dtype import dtypes
from loomgrad.ops.attentions import attention, score_product
from loomgrad.ops.flash import argument
from loomgrad.ops.registry import is_call
from loomgrad.schedule.problem import Problem
from loomgrad.uop import tensors
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import ELEMENTWISE, Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.rewrite import graph_rewrite

_KEEPS_ELEMENTS = (Ops.RESHAPE, Ops.EXPAND, Ops.PERMUTE, Ops.SHRINK)
_LEAVES = (Ops.CONST, Ops.DEFINE_VAR, Ops.IOTA)
_OF_POSITIONS = ELEMENTWISE | {Ops.COPY, Ops.GATHER, *_LEAVES, *_KEEPS_ELEMENTS}
_MOST_NODES = 96

_rules = PatternMatcher([])


def split_masks(problem: Problem) -> None:
    if any(is_call(node, attention, score_product) for node in problem.graph.toposort()):
        problem.graph = graph_rewrite(problem.graph, _rules, name="split masks")


@_rules.rule(UPat(Ops.NAMED, name="node"))
def split_mask(node: UOp) -> UOp | None:
    """A captured `a & b` is two operands. One of positions alone is on no device, and so fuses."""
    if node.tag or not is_call(node, attention, score_product):
        return None
    keywords = node.arg.keywords
    products = keywords.get("products", 1)
    first = 4 if node.arg.operation is attention else 1 + 2 * products
    for at, mask in enumerate(node.src[first:], first):
        terms = _conjuncts(mask) if mask.dtype is dtypes.bool and mask.device is not None else []
        free = [*map(_without_device, filter(_is_of_positions, terms))]
        if not free:
            continue
        stored = [each for each in terms if not _is_of_positions(each)]
        old, new = (argument(x - first + products, dtypes.bool) for x in (at, len(node.src)))
        parts = [functools.reduce(operator.and_, each) for each in (free, stored) if each]
        operands = [*node.src[:at], parts[0], *node.src[at + 1 :], *parts[1:]]
        score = keywords["score"].substitute({old: old & new}) if stored else keywords["score"]
        found = node.arg.operation(*operands, **{**keywords, "score": score})
        return found if isinstance(found, UOp) else found[0]
    return None


def _conjuncts(mask: UOp) -> list[UOp]:
    """Terms of the mask's shape, whose AND it is."""
    if mask.op is Ops.AND:
        return [tensors.expand(term, mask.shape) for each in mask.src for term in _conjuncts(each)]
    if mask.op in _KEEPS_ELEMENTS:
        return [mask.with_src(term) for term in _conjuncts(mask.src[0])]
    return [mask]


def _is_of_positions(term: UOp) -> bool:
    nodes = toposort([term], lambda node: node.op in _OF_POSITIONS)
    leaves = {source for node in nodes for source in node.src}.union([term]).difference(nodes)
    return not leaves and len(nodes) <= _MOST_NODES


def _without_device(term: UOp) -> UOp:
    done: dict[UOp, UOp] = {}
    for node in term.toposort():
        sources = [*map(done.__getitem__, node.src)]
        done[node] = sources[0] if node.op is Ops.COPY else node.with_src(*sources)
    return done[term]

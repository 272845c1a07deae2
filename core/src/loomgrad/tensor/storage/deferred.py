"""Operations that stand for work of the front end's, which is done only if a graph is compiled.

A plain loop builds its graph again at every step, and mostly just to look up its executable.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from loomgrad.ops.registry import Operation
from loomgrad.settings import VIZ
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.opcodes import Ops

_TRANSPARENT = (Ops.BUFFER, Ops.DETACH, Ops.CUSTOM_GRADIENT)


class Deferred(Operation):
    """Its decomposition may use tensors. The compiler sees only that."""

    sees_others = False
    """Whether it needs the other deferred operations under it as they were written."""

    def reads(self, node: UOp) -> Sequence[UOp]:
        """The operands whose values it needs."""
        return node.src

    def expansion(self, node: UOp) -> list[UOp]:
        """Its results, as the compiler takes them."""
        raise NotImplementedError


def deferred_of(node: UOp) -> Deferred | None:
    is_deferred = node.op is Ops.NAMED and isinstance(node.arg.operation, Deferred)
    return node.arg.operation if is_deferred else None


def expanded(outputs: Sequence[UOp]) -> list[UOp]:
    """`outputs`, with each deferred operation replaced by its decomposition."""
    for is_chosen in (lambda each: each.sees_others), (lambda each: True):
        outputs = _expanded(outputs, is_chosen)
    return list(outputs)


def _expanded(outputs: Sequence[UOp], is_chosen: Callable[[Deferred], bool]) -> Sequence[UOp]:
    nodes = toposort(outputs)
    if not any(map(is_chosen, filter(None, map(deferred_of, nodes)))):
        return outputs
    done: dict[UOp, UOp] = {}
    results: dict[UOp, list[UOp]] = {}
    for node in nodes:
        if node.op is Ops.RESULT and node.src[0] in results:
            done[node] = results[node.src[0]][node.arg]
            continue
        done[node] = new = node.with_src(*map(done.__getitem__, node.src))
        if (operation := deferred_of(new)) and is_chosen(operation):
            results[node] = operation.expansion(new)
            done[node] = results[node][0]
            if VIZ.value:
                for made in toposort(results[node], lambda each: each not in new.src):  # noqa: B023
                    inherit_line(made, new)
    return [done[each] for each in outputs]


def without_history(roots: Sequence[UOp], known: Mapping[UOp, UOp]) -> list[UOp]:
    """`roots` over what the `known` nodes stand for, less the nodes that only steer gradients."""
    done = dict(known)

    def sources(node: UOp) -> tuple[UOp, ...]:
        return node.src[:1] if node.op in _TRANSPARENT else node.src

    for node in toposort(roots, lambda node: node not in known, sources):
        new = [done[source] for source in sources(node)]
        done[node] = new[0] if node.op in _TRANSPARENT else node.with_src(*new)
    return [done[root] for root in roots]

"""Applies a table of rules to a whole graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from loomgrad.errors import RewriteCycleError
from loomgrad.uop.node import UOp
from loomgrad.uop.pattern import PatternMatcher

_LONGEST_CHAIN = 10_000  # rewrites of one place, past which the rules are taken to diverge


class StopDescent(Exception):  # noqa: N818 (a signal, like StopIteration)
    """Raised by a rule in a `bottom_up` rewrite to leave a node, and all under it, as it is."""


class RetryLater(Exception):  # noqa: N818
    """Raised by a rule in a `bottom_up` rewrite to be asked again once the sources are done."""


def graph_rewrite(
    sink: UOp,
    pm: PatternMatcher,
    ctx: Any = None,
    bottom_up: bool = False,
    name: str | None = None,
) -> UOp:
    """Rewrites until no rule matches anywhere.

    A node's sources are rewritten before the rules see it. With `bottom_up` (tinygrad draws the
    sink at the bottom) the rules also see each node first, before its sources.
    """
    return Rewriter(pm, ctx, bottom_up, name or "rewrite")(sink)


class Rewriter:
    """A rewrite that remembers its results from call to call.

    `is_final` tells it of nodes that are known to need no rewriting.
    """

    def __init__(
        self,
        rules: PatternMatcher,
        ctx: Any = None,
        bottom_up: bool = False,
        name: str = "rewrite",
        is_final: Callable[[UOp], bool] | None = None,
    ) -> None:
        self.rules, self.ctx, self.bottom_up, self.name = rules, ctx, bottom_up, name
        self.is_final = is_final
        self.done: dict[UOp, UOp] = {}

    def __call__(self, root: UOp) -> UOp:
        done = self.done
        entered: set[UOp] = set()
        # A node whose result will be that of another, with the rule that said so.
        forwarded: dict[UOp, tuple[UOp, str]] = {}
        stack = [(root, 0)]
        while stack:
            node, chain = stack[-1]
            if node in done:
                stack.pop()
            elif node in forwarded:
                if forwarded[node][0] not in done:
                    raise self._cycle([forwarded[n][1] for n, _ in stack if n in forwarded])
                done[node] = done[forwarded.pop(node)[0]]
            elif chain > _LONGEST_CHAIN:
                raise self._cycle([rule for _, rule in forwarded.values()])
            elif node in entered:
                if any(source not in done for source in node.src):
                    raise self._cycle([forwarded[n][1] for n, _ in stack if n in forwarded])
                rebuilt = node.with_src(*[done[source] for source in node.src])
                step = self._try(node, early=False) if rebuilt is node else (rebuilt, "")
                if step is None:
                    done[node] = node
                else:
                    forwarded[node] = step
                    stack.append((step[0], chain + 1))
            elif self.is_final is not None and self.is_final(node):
                done[node] = node
            elif self.bottom_up and (step := self._try(node, early=True)):
                if step[0] is node:
                    done[node] = node
                else:
                    forwarded[node] = step
                    stack.append((step[0], chain + 1))
            else:
                entered.add(node)
                stack += [(source, chain) for source in reversed(node.src) if source not in done]
        return done[root]

    def _try(self, node: UOp, early: bool) -> tuple[UOp, str] | None:
        try:
            found = self.rules.first_match(node, self.ctx)
        except StopDescent:
            return (node, "") if early else None
        except RetryLater:
            return None
        return (found[1], found[0].name) if found else None

    def _cycle(self, rules: list[str]) -> RewriteCycleError:
        names = ", ".join(dict.fromkeys(filter(None, rules)))
        return RewriteCycleError(f"{self.name} never ends: it keeps applying {names}")

"""Applies a table of rules to a whole graph."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from loomgrad.errors import RewriteCycleError
from loomgrad.settings import DEBUG, VIZ
from loomgrad.uop.graph import UOp
from loomgrad.uop.pattern import PatternMatcher
from loomgrad.uop.rewrite_log import Rewritten, listeners, logged_match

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
    """A rewrite that remembers its results from call to call."""

    def __init__(
        self, rules: PatternMatcher, ctx: Any = None, bottom_up: bool = False, name: str = "rewrite"
    ) -> None:
        self.rules, self.ctx, self.bottom_up, self.name = rules, ctx, bottom_up, name
        self.done: dict[UOp, UOp] = {}

    def __call__(self, root: UOp) -> UOp:
        if root in self.done:
            return self.done[root]
        return self._run_logged(root) if VIZ.value or DEBUG.value >= 3 else self._run(root, None)

    def _run_logged(self, root: UOp) -> UOp:
        log = Rewritten(self.name, root)
        try:
            log.result = self._run(root, log)
        except Exception as error:
            log.error = error
            raise
        finally:
            for listener in listeners if log.steps or log.error else ():
                listener(log)
        return log.result

    def _run(self, root: UOp, log: Rewritten | None) -> UOp:
        done = self.done
        # A frame is a place in the graph: the nodes that it has been, the last of which it is now,
        # the rules that made them, and the sources of that node that are yet to be looked at.
        frames: list[tuple[list[UOp], list[str], Iterator[UOp]]] = [([root], [], iter(root.src))]
        in_progress = {root}
        early = self.bottom_up
        while frames:
            history, applied, sources = frames[-1]
            node = history[-1]
            step = self._try(history, log, early=True) if early else None
            early = False
            if step is None:
                for source in sources:
                    if source not in done:
                        break
                else:
                    rebuilt = node.with_src(*[done[each] for each in node.src])
                    step = self._try(history, log) if rebuilt is node else (rebuilt, "")
                    step = step or (node, "")
            if step is None:
                history, applied, following = [], [], source
                frames.append((history, applied, iter(source.src)))
            elif step[0] is node or step[0] in done:
                done.update(dict.fromkeys(history, done.get(step[0], node)))
                in_progress.difference_update(history)
                frames.pop()
                continue
            else:
                following = step[0]
                applied.append(step[1])
                frames[-1] = history, applied, iter(following.src)
            if following in in_progress or len(applied) > _LONGEST_CHAIN:
                raise self._cycle([rule for _, rules, _ in frames for rule in rules])
            history.append(following)
            in_progress.add(following)
            early = self.bottom_up
        return done[root]

    def _try(
        self, history: list[UOp], log: Rewritten | None, early: bool = False
    ) -> tuple[UOp, str] | None:
        node = history[-1]
        try:
            if log is None:
                found = self.rules.first_match(node, self.ctx)
            else:
                found = logged_match(log, self.rules, history[0], node, self.ctx)
        except StopDescent:
            return (node, "") if early else None
        except RetryLater:
            return None
        return (found[1], found[0].name) if found else None

    def _cycle(self, rules: list[str]) -> RewriteCycleError:
        names = ", ".join(dict.fromkeys(filter(None, rules)))
        return RewriteCycleError(f"{self.name} never ends: it keeps applying {names}")

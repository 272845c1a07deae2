"""What rewrites did, for tools. It is kept only under `VIZ=1`, or `DEBUG=3` and above."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from loomgrad.uop.graph import UOp
from loomgrad.uop.lines import inherit_line
from loomgrad.uop.pattern import PatternMatcher, Rule


class Fired(NamedTuple):
    """A rule replaced `before`, which is what the node `place` had become by then."""

    rule: Rule
    place: UOp
    before: UOp
    after: UOp


@dataclass
class RuleCount:
    """`seconds` covers every try, and the rewrites that the rule itself starts."""

    tried: int = 0
    fired: int = 0
    seconds: float = 0.0


rule_counts: dict[Callable[..., Any], RuleCount] = defaultdict(RuleCount)
"""The totals of this process, by each rule's function."""


@dataclass
class Rewritten:
    """A table of rules has changed a graph, or has failed to.

    After an `error` there is no `result`, and if a rule raised it, that is `last_try`.
    """

    name: str
    graph: UOp
    steps: list[Fired] = field(default_factory=list)
    result: UOp | None = None
    error: Exception | None = None
    last_try: Fired | None = None


listeners: list[Callable[[Rewritten], None]] = []


def logged_match(
    log: Rewritten, rules: PatternMatcher, place: UOp, node: UOp, ctx: Any
) -> tuple[Rule, UOp] | None:
    """Does as `rules.first_match` does, and takes notes."""
    log.last_try = None
    for rule in rules.rules_for(node.op):
        count, start = rule_counts[rule.function], time.perf_counter()
        try:
            found = rule.apply(node, ctx)
        except Exception:
            log.last_try = Fired(rule, place, node, node)
            raise
        finally:
            count.tried += 1
            count.seconds += time.perf_counter() - start
        if found is not None:
            count.fired += 1
            if found.device is not None and found.src:
                inherit_line(found, node)
            log.steps.append(Fired(rule, place, node, found))
            return rule, found
    return None

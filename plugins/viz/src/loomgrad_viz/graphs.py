"""Cuts pictures of a legible size out of a trace's graphs."""

from __future__ import annotations

import functools
import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

from loomgrad_viz.records import Pass, Tables

Picture: TypeAlias = dict[str, Any]
Sources: TypeAlias = Callable[[int], Sequence[int]]

_DEEPEST_TEXT, _LONGEST_TEXT, _LONGEST_KEPT = 12, 400, 40
# What a move from one node to the next costs, when choosing those nearest to the focus.
_TO_MARKED, _TO_SOURCE, _TO_CONSUMER = 1, 3, 5
_TO_LATER_RESULT = 12  # so that a graph opens on its first results in depth, not on all in a row


class Graphs:
    def __init__(self, tables: Tables) -> None:
        self._nodes, self._kinds, self._lines = tables.nodes, tables.kinds, tables.lines

    def whole(self, root: int, limit: int, focus: int | None, failed: bool = False) -> Picture:
        graph = _reach([root], self._sources)
        marks = {root: "error"} if failed else {}
        if focus in graph:
            return self._picture(graph, [focus], marks, limit)
        return self._picture(graph, [root], marks, limit, per_position=_TO_LATER_RESULT)

    def fused(self, stores: list[int], reads: list[int], limit: int, focus: int | None) -> Picture:
        """What one kernel computes."""
        graph = self._between(stores, reads)
        marks = dict.fromkeys(reads, "read") | dict.fromkeys(stores, "stored")
        return self._picture(graph, [focus] if focus in graph else stores, marks, limit)

    def tiles(self, stores: list[int], reads: list[int]) -> str:
        """The listing of the tile kernel that it runs, if any."""
        nodes = self._between(stores, reads).keys() - set(reads)
        return "".join(self._kinds[self._nodes[node].kind].tiles for node in nodes)

    def _between(self, stores: list[int], reads: list[int]) -> dict[int, Sequence[int]]:
        return _reach(stores, lambda node: () if node in reads else self._sources(node))

    def step(self, rewrite: Pass, number: int, limit: int) -> tuple[Picture, Picture]:
        """The graph around the place where a rule fired, before and after."""
        step = rewrite.steps[number]
        failed = rewrite.error is not None and number == len(rewrite.steps) - 1
        so_far = {each.place: each.after for each in rewrite.steps[:number]}
        old, new = _reach([step.before], self._sources), _reach([step.after], self._sources)

        def side(focus: int, under: Collection[int], changed: Iterable[int], mark: str) -> Picture:
            now = so_far | {step.place: focus}

            def sources(node: int) -> Sequence[int]:
                own = self._sources(node)
                return own if node in under else [now.get(source, source) for source in own]

            graph = _reach([now.get(rewrite.graph, rewrite.graph), focus], sources)
            marks = dict.fromkeys([*changed, focus], "error" if failed else mark)
            text = self._text(focus, kept=old.keys() & new.keys() - {step.before})
            return self._picture(graph, [focus], marks, limit) | {"text": text}

        return (
            side(step.before, old, old.keys() - new.keys(), "removed"),
            side(step.after, new, new.keys() - old.keys(), "added"),
        )

    def _text(self, root: int, kept: Collection[int]) -> str:
        """The top of an expression in infix form, where what the rule `kept` is cut short."""

        @functools.cache
        def render(node: int, depth: int) -> str:
            sources = self._sources(node)
            if sources and not depth:
                return "…"
            text = self._fill(node, [render(source, depth - 1) for source in sources])
            if sources and node in kept and len(text) > _LONGEST_KEPT:
                return f"{self._kinds[self._nodes[node].kind].op.lower()}(…)"
            return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "…"

        return render(root, _DEEPEST_TEXT)

    def describe(self, number: int) -> dict[str, Any]:
        node = self._nodes[number]
        kind, line = self._kinds[node.kind], None if node.line is None else self._lines[node.line]
        texts = {"op": kind.op, "name": kind.name, "type": kind.type, "arg": kind.arg}
        return {"id": number, "line": line} | texts

    def _sources(self, node: int) -> Sequence[int]:
        return self._nodes[node].sources

    def _fill(self, node: int, operands: Iterable[str]) -> str:
        first, *pieces = self._kinds[self._nodes[node].kind].form or ("",)
        return first + "".join(a + b for a, b in zip(operands, pieces, strict=False))

    def _picture(
        self,
        graph: dict[int, Sequence[int]],
        focus: list[int],
        marks: dict[int, str],
        limit: int,
        per_position: int = 0,
    ) -> Picture:
        """Constants are written in their consumers' boxes, unless they are the focus."""
        constants = {n for n in graph if self._kinds[self._nodes[n].kind].op == "CONST"} - {*focus}
        edges = {n: [s for s in graph[n] if s not in constants] for n in graph.keys() - constants}
        shown = _nearest(edges, focus, marks, limit, per_position)
        boxes = []
        for node in sorted(shown):
            operands = [self._fill(s, ()) if s in constants else "•" for s in graph[node]]
            box = self.describe(node) | {"sources": edges[node], "mark": marks.get(node)}
            if box["op"] == "RANGE":
                box["form"] = " < ".join([self._fill(node, ()), *operands])
            elif len(edges[node]) < len(operands):
                box["form"] = self._fill(node, operands)
            boxes.append(box)
        return {"nodes": boxes, "focus": focus[0] if focus else None, "total": len(edges)}


def _reach(roots: list[int], sources: Sources) -> dict[int, Sequence[int]]:
    """The sources of each node under `roots`."""
    graph: dict[int, Sequence[int]] = {}
    pending = list(roots)
    while pending:
        if (node := pending.pop()) not in graph:
            graph[node] = sources(node)
            pending += graph[node]
    return graph


def _nearest(
    edges: dict[int, list[int]],
    focus: list[int],
    marks: Collection[int],
    limit: int,
    per_position: int,
) -> set[int]:
    consumers = defaultdict(list)
    for node, sources in edges.items():
        for source in sources:
            consumers[source].append(node)
    shown: set[int] = set()
    turn = itertools.count()
    pending = [(0, next(turn), node, True) for node in focus]
    while pending and len(shown) < limit:
        distance, _, node, may_climb = heapq.heappop(pending)
        if node in shown:
            continue
        shown.add(node)
        for position, source in enumerate(edges[node]):
            cost = _TO_MARKED if source in marks else _TO_SOURCE
            cost += position * per_position * (node in focus)
            heapq.heappush(pending, (distance + cost, next(turn), source, False))
        for consumer in consumers[node] if may_climb else ():
            heapq.heappush(pending, (distance + _TO_CONSUMER, next(turn), consumer, True))
    return shown

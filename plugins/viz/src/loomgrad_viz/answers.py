"""What the page can ask about a trace. Each answer has only what one view shows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cached_property
from typing import Any, TypeAlias

from msgspec.structs import asdict

from loomgrad_viz.graphs import Graphs
from loomgrad_viz.records import Pass, Phase, Use, Value, digest
from loomgrad_viz.trace import Trace

Answer: TypeAlias = dict[str, Any]

QUESTIONS = ("overview", "unit", "code", "graph", "fused", "step", "timeline", "rules")


class Answers:
    """A *unit* is a schedule, a kernel's build, or a run of rewrites outside both.

    It is named by the position of its first phase. A *stage* is a run of passes of one name.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace, self._graphs = trace, Graphs(trace.tables)
        self._units: dict[int, list[Phase]] = {}
        self._builds: dict[int, int] = {}
        self._uses: dict[int | None, list[Use]] = defaultdict(list)
        run: list[Phase] = []
        for number, phase in enumerate(trace.phases):
            if phase.name == "compile" and phase.error is None:
                continue
            if not (run and run[-1].name == phase.name == "rewrite" and not run[-1].error):
                run = self._units[number] = []
            run.append(phase)
            if phase.kernel is not None:
                self._builds[phase.kernel] = number
            for use in phase.uses:
                self._uses[use.kernel].append(use)

    def overview(self) -> Answer:
        units = [self._summary(unit) for unit in self._units]
        return {"program": self._trace.program, "units": units, "full": self._trace.is_full}

    def unit(self, unit: int) -> Answer:
        phase = self._units[unit][-1]
        uses = [] if phase.kernel is None else self._uses[phase.kernel]
        lines = dict.fromkeys(line for use in uses for line in use.lines)
        return self._summary(unit) | {
            "stages": [
                {
                    "name": stage[0].name,
                    "rules": [step.rule for each in stage for step in each.steps],
                    "error": stage[-1].error,
                }
                for stage in self._stages(unit)
            ],
            "steps": [self._schedule_step(use) for use in phase.uses],
            "lines": [self._trace.tables.lines[line] for line in lines],
            "uses": len(uses),
            "stores": [self._value(value) for use in uses[:1] for value in use.stores],
            "reads": [self._value(value) for use in uses[:1] for value in use.reads],
            "functions": [(each.name, each.groups, each.threads) for each in phase.functions],
            "candidates": phase.candidates,
        }

    def code(self, unit: int) -> list[Answer]:
        return [
            asdict(each) | {"assembly": self._trace.assembly.get(digest(each.source))}
            for each in self._units[unit][0].functions
        ]

    def graph(self, unit: int, stage: int, limit: int, focus: int | None = None) -> Answer:
        """The graph as a stage leaves it."""
        last = self._stages(unit)[stage][-1]
        root = last.graph if last.result is None else last.result
        return self._graphs.whole(root, limit, focus, failed=bool(last.error and not last.steps))

    def fused(self, unit: int, limit: int, focus: int | None = None) -> Answer:
        use = self._uses[self._units[unit][0].kernel][0]
        stores, reads = ([value.node for value in values] for values in (use.stores, use.reads))
        return self._graphs.fused(stores, reads, limit, focus)

    def step(self, unit: int, stage: int, step: int, limit: int) -> Answer:
        steps = [(each, n) for each in self._stages(unit)[stage] for n in range(len(each.steps))]
        rewrite, number = steps[step]
        before, after = self._graphs.step(rewrite, number, limit)
        return {
            "rule": self._trace.tables.rules[rewrite.steps[number].rule],
            "before": before,
            "after": after,
            "error": rewrite.error if number == len(rewrite.steps) - 1 else None,
        }

    def timeline(self) -> Answer:
        """Launches come as columns, which is far less text than rows are."""
        launches, phases = self._trace.launches, self._trace.phases
        fields = ("start", "seconds", "device", "name", "flops", "nbytes", "earlier", "memory")
        columns = {field: [getattr(launch, field) for launch in launches] for field in fields}
        return {
            "launches": columns | {"unit": self._trace.build_of},
            "phases": [
                {"name": each.name, "start": each.start, "seconds": each.seconds}
                | {"unit": number if number in self._units else None, "title": title_of(each)}
                for number, each in enumerate(phases)
                if each.seconds
            ],
        }

    def rules(self) -> list[Answer]:
        """Each rule's totals, and the unit, stage and step at which it first fired."""
        firsts: dict[int, tuple[int, int, int]] = {}
        for unit in self._units:
            for number, stage in enumerate(self._stages(unit)):
                for position, step in enumerate(step for each in stage for step in each.steps):
                    firsts.setdefault(step.rule, (unit, number, position))
        answer = []
        for number, rule in enumerate(self._trace.tables.rules):
            tried, fired, seconds = self._trace.rule_totals.get(number, (0, 0, 0.0))
            totals = {"tried": tried, "fired": fired, "seconds": seconds}
            answer.append(asdict(rule) | totals | {"first": firsts.get(number)})
        return answer

    def _stages(self, unit: int) -> list[list[Pass]]:
        passes = [each for phase in self._units[unit] for each in phase.passes]
        runs = itertools.groupby(passes, lambda each: (each.name, bool(each.steps) or id(each)))
        return [list(run) for _, run in runs]

    @cached_property
    def _totals(self) -> dict[int | None, dict[str, float]]:
        totals: dict[int | None, dict[str, float]] = defaultdict(
            lambda: {"runs": 0, "seconds": 0.0, "flops": 0, "nbytes": 0}
        )
        for unit, launch in zip(self._trace.build_of, self._trace.launches, strict=True):
            total = totals[unit]
            total["runs"] += launch.nbytes > 0  # of a kernel's functions, only the last has any
            total["seconds"] += launch.seconds
            total["flops"] += launch.flops
            total["nbytes"] += launch.nbytes
        return totals

    def _summary(self, unit: int) -> Answer:
        phase = self._units[unit][-1]
        fields = ("name", "error", "device", "kernel_class", "template")
        summary = {"id": unit, "title": title_of(phase), "compiling": phase.seconds}
        return summary | {field: getattr(phase, field) for field in fields} | self._totals[unit]

    def _schedule_step(self, use: Use) -> Answer:
        unit = None if use.kernel is None else self._builds.get(use.kernel)
        return {
            "unit": unit,
            "title": use.what if unit is None else title_of(self._units[unit][0]),
            "stores": [self._value(value) for value in use.stores],
            "line": self._trace.tables.lines[use.lines[-1]] if use.lines else None,
        }

    def _value(self, value: Value) -> Answer:
        return self._graphs.describe(value.node) | {"reason": value.reason}


def title_of(phase: Phase) -> str:
    if names := [function.name for function in phase.functions]:
        return next((n for n in names if n.startswith(phase.kernel_class.lower())), names[0])
    if phase.name == "schedule" and not phase.error:
        return f"schedule of {len(phase.uses)} step{'s' * (len(phase.uses) != 1)}"
    return f"failed {phase.name}" if phase.error else phase.name

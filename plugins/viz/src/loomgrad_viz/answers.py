"""What the page can ask about a trace. Each answer has only what one view shows."""

from __future__ import annotations

import itertools
from collections import defaultdict
from functools import cached_property
from typing import Any, TypeAlias

from msgspec.structs import asdict

from loomgrad_viz.graphs import Graphs
from loomgrad_viz.places import Places, ends_a_run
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
        self._places, self._titles = Places(trace), titles_of(trace.phases)
        run: list[Phase] = []
        for number, phase in enumerate(trace.phases):
            if phase.name == "compile" and phase.error is None:
                continue
            if not (run and run[-1].name == phase.name == "rewrite" and not run[-1].error):
                run = self._units[number] = []
            run.append(phase)
            if phase.kernel is not None:
                self._builds[phase.kernel] = number

    def overview(self) -> Answer:
        trace = self._trace
        return {
            "identity": trace.identity.hexdigest(),
            "program": trace.program,
            "started": trace.started,
            "units": [*map(self._summary, self._units)],
            "full": trace.is_full,
            "cut": trace.is_cut,
            "crash": trace.crash,
            "counts_lines": bool(trace.places),
        }

    def unit(self, unit: int, place: int | None = None) -> Answer:
        """With a `place`, a kernel is shown as that step uses it, and else as the busiest does."""
        phase = self._units[unit][-1]
        stages = [
            {
                "name": stage[0].name,
                "rules": [step.rule for each in stage for step in each.steps],
                "error": stage[-1].error,
            }
            for stage in self._stages(unit)
        ]
        uses = [at for at, (schedule, _) in enumerate(self._trace.uses) if schedule == unit]
        partitions = [
            asdict(each) | {"copies": [*map(self._value, each.copies)]} for each in phase.partitions
        ]
        return self._summary(unit) | {
            "stages": stages,
            "steps": [*map(self._schedule_step, uses)],
            "refusals": [*map(self._value, phase.refusals)],
            "partitions": partitions,
            "functions": [(each.name, each.groups, each.threads) for each in phase.functions],
            "candidates": phase.candidates,
            "winner": phase.winner,
            "usage": self._usage(unit, place),
        }

    def _places_of(self, unit: int, place: int | None) -> list[int]:
        places = self._places.of_kernel.get(self._units[unit][0].kernel, [])
        if place is not None and place not in places:
            raise LookupError(place)
        return places

    def _usage(self, unit: int, place: int | None) -> Answer | None:
        if not (places := self._places_of(unit, place)):
            return None
        shown = places[0] if place is None else place
        use, lines = self._places.use(shown), self._trace.tables.lines
        counted = self._places.counted_lines(places if place is None else [place])
        return {
            "place": shown,
            "places": [*map(self._place, places)],
            "lines": [(lines[line], runs) for line, runs in counted],
            "operations": use.operations,
            "stores": [*map(self._value, use.stores)],
            "reads": [*map(self._value, use.reads)],
            "tiles": self._graphs.tiles(*_ends_of(use)),
        }

    def _place(self, place: int) -> Answer:
        schedule, step = self._trace.uses[self._places.all[place].use]
        return {
            "id": place,
            "schedule": schedule,
            "title": self._titles[schedule],
            "step": step,
            "runs": self._places.runs[place],
            "line": self._places.main_line(place),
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

    def fused(self, unit: int, place: int, limit: int, focus: int | None = None) -> Answer:
        self._places_of(unit, place)
        picture = self._graphs.fused(*_ends_of(self._places.use(place)), limit, focus)
        if place < len(self._trace.places):  # the nodes' own lines are those that compiled them
            lines = dict(self._places.all[place].lines)
            for box in picture["nodes"]:
                line = lines.get(box["id"])
                box["line"] = None if line is None else self._trace.tables.lines[line]
        return picture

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
        fields: tuple[str, ...] = (
            "start",
            "seconds",
            "device",
            "name",
            "flops",
            "nbytes",
            "earlier",
            "memory",
        )
        fields += ("place", "replay")
        columns = {field: [getattr(launch, field) for launch in launches] for field in fields}
        return {
            "launches": columns
            | {"unit": self._trace.build_of, "ends": [*map(ends_a_run, launches)]},
            "places": [*map(self._places.main_line, range(len(self._trace.places)))],
            "replays": self._trace.replays,
            "recordings": [
                asdict(each) | {"line": self._trace.tables.lines[each.line]}
                for each in self._trace.recordings
            ],
            "phases": [
                {"name": each.name, "start": each.start, "seconds": each.seconds}
                | {"unit": number if number in self._units else None, "title": self._titles[number]}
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
            total["runs"] += ends_a_run(launch)
            total["seconds"] += launch.seconds
            total["flops"] += launch.flops
            total["nbytes"] += launch.nbytes
        return totals

    def _summary(self, unit: int) -> Answer:
        phase = self._units[unit][-1]
        fields = ("name", "error", "device", "kernel_class", "template")
        places = self._places.of_kernel.get(phase.kernel, [])
        operations = {name: None for each in places for name in self._places.use(each).operations}
        summary = {"id": unit, "title": self._titles[unit], "compiling": phase.seconds}
        summary |= {"operations": [*operations], "length": len(phase.uses)}
        return summary | {field: getattr(phase, field) for field in fields} | self._totals[unit]

    def _schedule_step(self, number: int) -> Answer:
        use = self._trace.use(number)
        unit = None if use.kernel is None else self._builds.get(use.kernel)
        return {
            "unit": unit,
            "title": use.what if unit is None else self._titles[unit],
            "depth": use.depth,
            "operations": use.operations,
            "stores": [*map(self._value, use.stores)],
            "places": [*map(self._place, self._places.of_use[number])],
        }

    def _value(self, value: Value) -> Answer:
        return self._graphs.describe(value.node) | {"reason": value.reason}


def _ends_of(use: Use) -> tuple[list[int], list[int]]:
    return [value.node for value in use.stores], [value.node for value in use.reads]


def titles_of(phases: list[Phase]) -> list[str]:
    titles, schedules = [], itertools.count(1)
    for phase in phases:
        if names := [function.name for function in phase.functions]:
            own = phase.kernel_class.lower()
            titles.append(next((name for name in names if name.startswith(own)), names[-1]))
        elif phase.name == "schedule" and not phase.error:
            titles.append(f"schedule {next(schedules)}")
        else:
            titles.append(f"failed {phase.name}" if phase.error else phase.name)
    return titles

"""Which steps use each kernel, which lines wrote those, and how often each ran."""

from __future__ import annotations

from collections import Counter, defaultdict

from loomgrad_viz.records import Launch, Place, SourceLine, Use
from loomgrad_viz.trace import Trace

_LOOPS = "NAMED", "REDUCE_AXIS", "SCAN"


def ends_a_run(launch: Launch) -> bool:
    """Of a kernel's functions, only the last has any bytes."""
    return launch.nbytes > 0 or launch.kernel is None


class Places:
    """The trace's places, and then one for each step that has none, as it was scheduled."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        unplaced = set(range(len(trace.uses))) - {place.use for place in trace.places}
        self.all = [*trace.places, *map(Place, sorted(unplaced))]
        self.runs = Counter(launch.place for launch in trace.launches if ends_a_run(launch))
        self.of_use: dict[int, list[int]] = defaultdict(list)
        self.of_kernel: dict[int | None, list[int]] = defaultdict(list)
        """Both have the most frequent first."""
        for number in sorted(range(len(self.all)), key=lambda each: -self.runs[each]):
            self.of_use[self.all[number].use].append(number)
            if (kernel := self.use(number).kernel) is not None:
                self.of_kernel[kernel].append(number)

    def use(self, place: int) -> Use:
        return self._trace.use(self.all[place].use)

    def lines(self, place: int) -> list[int]:
        if place >= len(self._trace.places):
            return self.use(place).lines
        return list(dict.fromkeys(line for _, line in self.all[place].lines))

    def main_line(self, place: int) -> SourceLine | None:
        """That of its product or reduction, which is most of its work, or else its last."""
        tables = self._trace.tables
        pairs = self.all[place].lines
        loops = [line for node, line in pairs if tables.kinds[tables.nodes[node].kind].op in _LOOPS]
        lines = loops or self.lines(place)
        return tables.lines[lines[-1]] if lines else None

    def counted_lines(self, places: list[int]) -> list[tuple[int, int]]:
        """Each line of these places, with the runs that it had a part in."""
        counts: Counter[int] = Counter()
        for place in places:
            counts.update(dict.fromkeys(self.lines(place), self.runs[place]))
        return list(counts.items())

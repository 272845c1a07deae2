"""What each level of `DEBUG` prints."""

from __future__ import annotations

import atexit
import functools
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from loomgrad.plugin.events import (
    Began,
    BufferRequired,
    Built,
    Compiled,
    Delegated,
    Event,
    FusionRefused,
    Launched,
    Lowered,
    Recorded,
    Searched,
)
from loomgrad.plugin.kernels import Kernel
from loomgrad.uop.printing import listing
from loomgrad.uop.rewrite_log import rule_counts
from loomgrad.uop.shapes import count_hint

_namesakes: dict[str, dict[Kernel | None, int]] = defaultdict(dict)
_building: list[Kernel | None] = [None]  # as it was scheduled, which is how launches know it


def print_event(event: Event, level: int) -> None:
    if level >= 3:
        _print_rules_at_exit()
    for line in _lines(event, level):
        print(line, file=sys.stderr)


def _lines(event: Event, level: int) -> Iterator[str]:
    match event:
        case Launched(device, name, flops, nbytes, seconds, kernel, earlier):
            name = _distinct(name, kernel)
            giga = max(seconds + earlier, 1e-9) * 1e9
            rates = f"{flops / giga:10.1f} GFLOP/s {nbytes / giga:8.1f} GB/s"
            yield f"{device:8} {seconds * 1e6:12.1f} us {rates if nbytes else '':32}  {name}"
        case Delegated(device, fallback, claimed, declined, copies):
            nbytes = sum(count_hint(each.shape) * each.dtype.itemsize for each in copies)
            own = _tally(node.name for subgraph in claimed for node in subgraph.nodes)
            yield f"{device} claims {len(claimed)} subgraphs: {own}"
            yield f"{fallback} runs the rest: {_tally(declined)}"
            yield f"between them are {len(copies)} copies, of {nbytes:,} bytes in all"
        case FusionRefused(node, reason) | BufferRequired(node, reason) if level >= 3:
            yield f"storing {node.op.name} {node.dtype.name}{list(node.shape)}: {reason}"
        case Recorded(function, str(reason), line) if level >= 3:
            yield f"{line.file}:{line.number}: {function} was recorded again, since {reason}"
        case Lowered(program) if level >= 6:
            yield f"{program.signature.name}:"
            yield from listing(program.instructions)
        case Searched(candidates, times, winner) if level >= 3:
            for number, (each, seconds) in enumerate(zip(candidates, times, strict=True)):
                verdict = "fastest" if number == winner else "slower"
                yield f"{verdict:8} {seconds * 1e6:12.1f} us  {each.template}"
        case Began("build", kernel):
            _building[0] = kernel
        case Built(_, kernel, template, sources) if level >= 3:
            names = ", ".join(_distinct(each.signature.name, _building[0]) for each in sources)
            yield f"{type(kernel).__name__} built by {template}: {names}"
            if level >= 5:
                yield from (store.render() for store in kernel.stores)
            if level >= 4:
                yield from (source.text for source in sources)
        case Compiled(assembly=str(assembly)) if level >= 7:
            yield assembly


def _distinct(name: str, kernel: Kernel | None) -> str:
    """A name has only a class and sizes, so later kernels that share it get numbers."""
    number = _namesakes[name].setdefault(kernel, len(_namesakes[name]) + 1)
    return name if number == 1 else f"{name} #{number}"


def _tally(names: Iterable[str]) -> str:
    counts = Counter(names).most_common()
    return ", ".join(f"{count} {name}" for name, count in counts) or "nothing"


@functools.cache
def _print_rules_at_exit() -> None:
    atexit.register(_print_rules)


def _print_rules() -> None:
    print(f"{'fired':>8} {'tried':>8} {'ms':>9}  rule", file=sys.stderr)
    for rule, count in sorted(rule_counts.items(), key=lambda item: -item[1].seconds):
        numbers = f"{count.fired:8} {count.tried:8} {count.seconds * 1e3:9.2f}"
        print(f"{numbers}  {getattr(rule, '__name__', rule)}", file=sys.stderr)

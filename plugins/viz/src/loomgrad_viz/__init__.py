"""Records traces under `VIZ=1`, and adds the commands `viz` and `replay`.

Every program that compiles a kernel imports this module, so the rest is imported as it is needed.
"""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from pathlib import Path

from loomgrad.extend import VIZ, Command, Event, hookimpl

API_VERSION = 2
TRACES_ONLY_UNDER_VIZ = True


@hookimpl
def loomgrad_trace(event: Event) -> None:
    if VIZ.value:
        from loomgrad_viz.recorder import record

        record(event)


def _viz_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, help="a trace (default: the newest that VIZ=1 recorded)")
    add("--port", type=int, default=0, help="the port on 127.0.0.1 (default: any that is free)")
    add("--perfetto", type=Path, metavar="FILE.json", help="export the timeline, and serve nothing")


def _viz(arguments: Namespace) -> int:
    from loomgrad_viz.server import viz

    return viz(arguments.file, arguments.port, arguments.perfetto)


def _replay_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("commit", nargs="?", default="HEAD", help="what to compare with (default: %(default)s)")
    add("--device", default="CPU", help="whose kernels to compare (default: %(default)s)")
    add("--simulate", action="store_true", help="take the target of the backend's simulator")
    add("--model", action="append", default=[], help="only this model; may be repeated")
    add("--stat", action="store_true", help="print the summary without the differences")


def _replay(arguments: Namespace) -> int:
    from loomgrad_viz.replay.compare import replay

    return replay(arguments)


@hookimpl
def loomgrad_commands() -> list[Command]:
    return [
        Command("viz", "show a trace that VIZ=1 recorded", _viz_arguments, _viz),
        Command("replay", "compare kernels with another commit's", _replay_arguments, _replay),
    ]

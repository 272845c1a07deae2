"""The tool plugin. Each command imports its work only when it runs."""

from __future__ import annotations

import importlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from loomgrad.extend import Command, hookimpl

API_VERSION = 2


def _natural(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _positive(text: str) -> int:
    if _natural(text) == 0:
        raise ArgumentTypeError("it must be at least 1")
    return int(text)


def _duration(text: str) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= 60:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number above 0 and at most 60")


def _device_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--device", required=True, metavar="NAME", help="the device to test")
    parser.add_argument("--simulate", action="store_true", help="use the backend's simulator")


def _conformance_arguments(parser: ArgumentParser) -> None:
    _device_arguments(parser)
    add = parser.add_argument
    add("--quick", action="store_true", help="run a sample of the cases")
    add("--report", type=Path, metavar="FILE.json", help="write every outcome to this file")
    add(
        "-k",
        dest="patterns",
        action="append",
        default=[],
        metavar="PATTERN",
        help="only cases with this in their id; * is a wildcard; may be repeated",
    )
    add("--jobs", type=_positive, default=1, metavar="N", help="worker processes (default: 1)")
    add("--known-failures", type=Path, metavar="FILE.toml", help="cases that are expected to fail")
    add("--timeout", type=_positive, default=300, metavar="SECONDS", help="the limit for one case")
    add("--list", action="store_true", help="print the cases' ids, and run none")
    add("--verbose", action="store_true", help="show all the kernel source of every failure")


def _fuzz_arguments(parser: ArgumentParser) -> None:
    _device_arguments(parser)
    add = parser.add_argument
    add("--minutes", type=float, default=1, help="how long to run (default: 1)")
    add("--seed", type=_natural, default=0, help="the first program's seed (default: 0)")
    add("--count", type=_positive, metavar="N", help="stop after this many programs")


def _new_backend_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="the device will be NAME in capitals")
    parser.add_argument(
        "--workgroups",
        action="store_true",
        help="start from a simulated GPU, with threads, local memory, subgroups and vectors",
    )


def _bench_arguments(parser: ArgumentParser) -> None:
    _device_arguments(parser)
    add = parser.add_argument
    add("--report", type=Path, metavar="FILE.json", help="write the results to this file")
    add(
        "-k",
        dest="patterns",
        action="append",
        default=[],
        metavar="TEXT",
        help="only kinds of kernel with this in their name; may be repeated",
    )
    add("--seconds", type=_duration, default=0.4, help="for each measurement (default: 0.4)")


def _command(name: str, summary: str, add_arguments: Callable[[ArgumentParser], None]) -> Command:
    def run(arguments: Namespace) -> int:
        commands = importlib.import_module("loomgrad_conformance.cli")
        return int(getattr(commands, name.replace("-", "_"))(arguments))

    return Command(name, summary, add_arguments, run)


@hookimpl
def loomgrad_commands() -> list[Command]:
    return [
        _command("conformance", "test a device against NumPy", _conformance_arguments),
        _command("fuzz", "test a device with random programs", _fuzz_arguments),
        _command("bench", "measure a device's kernels against its own limits", _bench_arguments),
        _command("new-backend", "write a working backend to start from", _new_backend_arguments),
    ]

"""The `loomgrad` command. Tool plugins add subcommands to it."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from loomgrad.errors import DeviceError, LoomError, install_hint
from loomgrad.plugin import host
from loomgrad.plugin.hooks import Command
from loomgrad.runtime.device import hardware_of


def _list_devices(_: argparse.Namespace) -> int:
    entries = host.backend_entries()
    if not entries:
        print(f"no backend is installed: {install_hint('plugins/backend-cpu')}")
    for name, (entry, *_others) in entries.items():
        try:
            rows = [
                (f"{name}:{at}" if at else name, info.description)
                for at, info in enumerate(hardware_of(name))
            ]
        except DeviceError as error:
            rows = [(name, f"unusable: {error}")]
        for device, text in rows:
            print(f"{device:10} {host.package_of(entry):32} {text}")
    return 0


_DEVICES = Command("devices", "list each backend and its hardware", lambda _: None, _list_devices)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="loomgrad", description="A small, fast tensor compiler.")
    subparsers = parser.add_subparsers(metavar="COMMAND", required=True)
    added = [command for commands in host.tools().hook.loomgrad_commands() for command in commands]
    for command in sorted([_DEVICES, *added], key=lambda command: command.name):
        subparser = subparsers.add_parser(command.name, help=command.help, description=command.help)
        command.add_arguments(subparser)
        subparser.set_defaults(run=command.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except LoomError as error:
        print(f"loomgrad: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130

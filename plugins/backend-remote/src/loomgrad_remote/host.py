"""The machine that `LOOM_REMOTE` reaches, and its devices."""

from __future__ import annotations

import os
import re
import shlex
import threading
from dataclasses import dataclass

from loomgrad.backend import DeviceError, DeviceInfo, Target
from loomgrad.extend import compiler_settings
from loomgrad_remote.codegen import RemoteCodeGenerator, value_in
from loomgrad_remote.device import RemoteAllocator, RemoteRuntime
from loomgrad_remote.link import Link

_DEFAULT_TIMEOUT = "30"


@dataclass(frozen=True)
class RemoteTarget(Target):
    index: int = 0
    """The first device that was opened with this target, which builds the kernels of all."""


class RemoteHost:
    """Index 0 is the worker's default device, and the others follow it in the same backend."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self._generators: dict[int, RemoteCodeGenerator] = {}
        self._limits_threads: dict[int, bool] = {}
        try:
            self.devices = [
                DeviceInfo(f"{description}, through `{link.name}`", None, simulated, partitions)
                for description, simulated, partitions in link.ask("devices")[0]
            ]
        except BaseException:
            link.close()
            raise

    def target(self, index: int) -> RemoteTarget:
        (twin, fingerprint, limits), data = self.link.ask("open", compiler_settings(), index)
        self._limits_threads[index] = limits
        if twin not in self._generators:
            self._generators[twin] = RemoteCodeGenerator(self.link, twin, fingerprint)
        return RemoteTarget(**vars(value_in(data, Target)), index=twin)

    def code_generator(self, target: RemoteTarget) -> RemoteCodeGenerator:
        return self._generators[target.index]

    def allocator(self, index: int) -> RemoteAllocator:
        return RemoteAllocator(self.link, index)

    def runtime(self, index: int) -> RemoteRuntime:
        return RemoteRuntime(self.link, index, self._limits_threads[index])


_connected: list[RemoteHost] = []
_connecting = threading.Lock()
os.register_at_fork(after_in_child=_connecting._at_fork_reinit)  # type: ignore[attr-defined]


def connect() -> RemoteHost:
    """This process's one connection. A lost one is not made again, since its tensors are gone."""
    with _connecting:
        if not _connected:
            _connected.append(RemoteHost(Link(_command(), _timeout())))
        return _connected[0]


def _command() -> list[str]:
    text = os.environ.get("LOOM_REMOTE", "")
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise DeviceError(f"LOOM_REMOTE={text!r} is not a command: {error}") from None
    if not words:
        raise DeviceError("set LOOM_REMOTE to a command that reaches a machine, such as `ssh HOST`")
    return words


def _timeout() -> float:
    text = os.environ.get("LOOM_REMOTE_TIMEOUT") or _DEFAULT_TIMEOUT
    if not re.fullmatch("[1-9][0-9]*", text):
        raise DeviceError(f"LOOM_REMOTE_TIMEOUT={text!r} is not valid: expected 1 or more seconds")
    return float(text)

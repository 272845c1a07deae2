"""Hands trace events to tool plugins, and prints those that `DEBUG` asks for."""

from __future__ import annotations

import atexit
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from loomgrad.errors import SettingError, install_hint
from loomgrad.plugin.hooks import hookimpl
from loomgrad.plugin.host import tools, tools_so_far
from loomgrad.settings import DEBUG, VIZ
from loomgrad.uop import rewrite_log

if TYPE_CHECKING:
    from loomgrad.plugin.events import Event
    from loomgrad.plugin.kernels import Kernel


def emit(event: Event) -> None:
    hook = tools().hook.loomgrad_trace
    hook(event=event)
    if DEBUG.value >= 2:
        from loomgrad.plugin.debug import print_event

        print_event(event, DEBUG.value)
    if VIZ.value and not hook.get_hookimpls():
        warnings.warn(f"VIZ=1 records nothing: {install_hint('plugins/viz')}", stacklevel=1)


rewrite_log.listeners.append(emit)


def _is_under_viz() -> bool:
    with suppress(SettingError):  # a bad setting has its error where it matters
        return VIZ.value > 0
    return False


def tell_of_start() -> None:
    """So that a program that is killed before its first kernel has a trace too."""
    if _is_under_viz():
        from loomgrad.plugin.events import Started

        for tool in tools_so_far():
            tool.hook.loomgrad_trace(event=Started())


@atexit.register
def _tell_of_exit() -> None:
    """So that a trace has the error that ended its program."""
    if _is_under_viz():
        from loomgrad.plugin.events import Exited

        is_prompt = hasattr(sys, "ps1")  # which outlives its errors
        emit(Exited(None if is_prompt else getattr(sys, "last_value", None)))


def launches_are_timed() -> bool:
    return DEBUG.value >= 2 or VIZ.value > 0


def compiler_is_traced() -> bool:
    """Whether anyone takes the events of scheduling and building."""
    listeners = tools().hook.loomgrad_trace.get_hookimpls()
    is_heard = not all(getattr(each.plugin, "TRACES_ONLY_UNDER_VIZ", False) for each in listeners)
    return is_heard or DEBUG.value >= 3 or VIZ.value > 0


@contextmanager
def phase(name: str, kernel: Kernel | None = None) -> Iterator[None]:
    """Brackets the events of a block, or of a decorated function."""
    from loomgrad.plugin.events import Began, Ended  # late, to keep `import loomgrad` quick

    emit(Began(name, kernel))
    try:
        yield
    except BaseException as error:
        emit(Ended(name, error))
        raise
    emit(Ended(name, None))


class _Collector:
    def __init__(self) -> None:
        self.events: list[Event] = []

    @hookimpl
    def loomgrad_trace(self, event: Event) -> None:
        self.events.append(event)


@contextmanager
def collect_events() -> Iterator[list[Event]]:
    """A list that fills with the events of the block."""
    collector = _Collector()
    tools().register(collector)
    try:
        yield collector.events
    finally:
        tools().unregister(collector)

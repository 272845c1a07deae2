"""All that the author of a tool plugin needs, beside the user interface and `loomgrad.backend`."""

from loomgrad.engine.disk_cache import cache_folder
from loomgrad.engine.plans import clear_caches
from loomgrad.errors import (
    DeviceError,
    FileFormatError,
    JitError,
    LoomError,
    OutOfMemoryError,
    PluginError,
)
from loomgrad.plugin.hooks import Command, hookimpl
from loomgrad.plugin.host import simulate
from loomgrad.plugin.trace import collect_events
from loomgrad.records.events import Built, Compiled, Event, FusionRefused, Launched, Scheduled
from loomgrad.records.steps import Copy, Launch, Schedule

__all__ = [
    "Built",
    "Command",
    "Compiled",
    "Copy",
    "DeviceError",
    "Event",
    "FileFormatError",
    "FusionRefused",
    "JitError",
    "Launch",
    "Launched",
    "LoomError",
    "OutOfMemoryError",
    "PluginError",
    "Schedule",
    "Scheduled",
    "cache_folder",
    "clear_caches",
    "collect_events",
    "hookimpl",
    "simulate",
]

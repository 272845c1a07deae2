"""All that the author of a tool plugin needs, beside the user interface and `loomgrad.backend`."""

from loomgrad.engine.buffer import DeviceMemory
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
from loomgrad.helpers.files import refuse_lfs_pointer
from loomgrad.plugin.hooks import Command, hookimpl
from loomgrad.plugin.host import simulate
from loomgrad.plugin.trace import collect_events
from loomgrad.records.events import Built, Compiled, Event, FusionRefused, Launched, Scheduled
from loomgrad.records.steps import Copy, Invoke, Launch, Schedule
from loomgrad.tensor.calls import call_plugin

__all__ = [
    "Built",
    "Command",
    "Compiled",
    "Copy",
    "DeviceError",
    "DeviceMemory",
    "Event",
    "FileFormatError",
    "FusionRefused",
    "Invoke",
    "JitError",
    "Launch",
    "Launched",
    "LoomError",
    "OutOfMemoryError",
    "PluginError",
    "Schedule",
    "Scheduled",
    "cache_folder",
    "call_plugin",
    "clear_caches",
    "collect_events",
    "hookimpl",
    "refuse_lfs_pointer",
    "simulate",
]

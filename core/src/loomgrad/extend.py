"""All that the author of a tool plugin needs, beside the user interface and `loomgrad.backend`."""

from loomgrad.device import hardware_of
from loomgrad.engine.buffer import DeviceMemory
from loomgrad.engine.disk_cache import cache_folder
from loomgrad.engine.plans import clear_caches
from loomgrad.errors import (
    DeviceError,
    FileFormatError,
    JitError,
    JitWarning,
    LoomError,
    OutOfMemoryError,
    PluginError,
    SpecError,
)
from loomgrad.helpers.files import refuse_lfs_pointer
from loomgrad.plugin.hooks import Command, hookimpl
from loomgrad.plugin.host import simulate
from loomgrad.plugin.trace import collect_events
from loomgrad.records.events import (
    Began,
    Built,
    Compiled,
    Ended,
    Event,
    Fused,
    FusionRefused,
    Launched,
    Lowered,
    Passed,
    Scheduled,
    Searched,
)
from loomgrad.records.steps import Copy, Invoke, Launch, Schedule
from loomgrad.settings import VIZ, VIZ_FILE
from loomgrad.tensor.calls import call_plugin
from loomgrad.tensor.checks import require
from loomgrad.tensor.random import random_state, set_random_state
from loomgrad.uop.lines import Line, line_of
from loomgrad.uop.printing import listing, render_node
from loomgrad.uop.rewrite_log import Rewritten, rule_counts

__all__ = [
    "Began",
    "Built",
    "Command",
    "Compiled",
    "Copy",
    "DeviceError",
    "DeviceMemory",
    "Ended",
    "Event",
    "FileFormatError",
    "Fused",
    "FusionRefused",
    "Invoke",
    "JitError",
    "JitWarning",
    "Launch",
    "Launched",
    "Line",
    "LoomError",
    "Lowered",
    "OutOfMemoryError",
    "Passed",
    "PluginError",
    "Rewritten",
    "Schedule",
    "Scheduled",
    "Searched",
    "SpecError",
    "VIZ",
    "VIZ_FILE",
    "cache_folder",
    "call_plugin",
    "clear_caches",
    "collect_events",
    "hardware_of",
    "hookimpl",
    "random_state",
    "line_of",
    "listing",
    "refuse_lfs_pointer",
    "render_node",
    "require",
    "rule_counts",
    "set_random_state",
    "simulate",
]

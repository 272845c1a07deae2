"""All that the author of a tool plugin needs, beside the user interface and `loomgrad.backend`."""

from typing import TYPE_CHECKING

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
from loomgrad.helpers.files import refuse_lfs_pointer, replacing
from loomgrad.imports import lazy_names
from loomgrad.plugin.events import (
    Began,
    BufferRequired,
    Built,
    Compiled,
    Copied,
    Delegated,
    Ended,
    Event,
    Exited,
    Fused,
    FusionRefused,
    Launched,
    Lowered,
    Passed,
    Recorded,
    Run,
    Scheduled,
    Searched,
    Started,
)
from loomgrad.plugin.hooks import Command, hookimpl
from loomgrad.plugin.host import simulate
from loomgrad.plugin.steps import Copy, ForLoop, Invoke, Launch, Schedule, Step
from loomgrad.plugin.trace import collect_events
from loomgrad.runtime.buffer import DeviceMemory
from loomgrad.runtime.collector import collecting_seldom
from loomgrad.runtime.device import OpenDevice, hardware_of
from loomgrad.runtime.disk_cache import cache_folder
from loomgrad.settings import CACHELEVEL, VIZ, VIZ_FILE
from loomgrad.uop.lines import Line, crediting, line_of, position_of, skip_lines_under
from loomgrad.uop.printing import listing, render_node
from loomgrad.uop.rewrite_log import Rewritten, rule_counts

if TYPE_CHECKING:
    from loomgrad.runtime.proxy import (
        compiler_settings,
        fingerprint_of,
        from_wire,
        load_sources,
        release_cached_memory,
        to_wire,
        wire_version,
    )
    from loomgrad.tensor.calls import call_asynchronously, call_operation, call_plugin
    from loomgrad.tensor.checks import require, require_index
    from loomgrad.tensor.exporting import Exported, Exporter
    from loomgrad.tensor.jit.pure import Pure, is_recording
    from loomgrad.tensor.methods.random import is_random_state, random_state, set_random_state
    from loomgrad.tensor.methods.sampling import sample_pixels
    from loomgrad.tensor.partitions import Partition, part_of, partition_, partition_of
    from loomgrad.tensor.series import BERNOULLI, fitted, polynomial, stirling_remainder
    from loomgrad.tensor.storage.executables import clear_caches
    from loomgrad.tensor.storage.provenance import without_provenance
else:  # every tool is imported with the compiler, which does not need `Tensor`
    __getattr__ = lazy_names(
        __name__,
        {
            "runtime.proxy": "compiler_settings fingerprint_of from_wire load_sources"
            " release_cached_memory to_wire wire_version",
            "tensor.calls": "call_asynchronously call_operation call_plugin",
            "tensor.checks": "require require_index",
            "tensor.exporting": "Exported Exporter",
            "tensor.jit.pure": "Pure is_recording",
            "tensor.methods.random": "is_random_state random_state set_random_state",
            "tensor.methods.sampling": "sample_pixels",
            "tensor.partitions": "Partition part_of partition_ partition_of",
            "tensor.series": "BERNOULLI fitted polynomial stirling_remainder",
            "tensor.storage.executables": "clear_caches",
            "tensor.storage.provenance": "without_provenance",
        },
    )

__all__ = [
    "BERNOULLI",
    "CACHELEVEL",
    "VIZ",
    "VIZ_FILE",
    "Began",
    "BufferRequired",
    "Built",
    "Command",
    "Compiled",
    "Copied",
    "Copy",
    "DeviceError",
    "DeviceMemory",
    "Ended",
    "Event",
    "Exited",
    "Exported",
    "Exporter",
    "FileFormatError",
    "ForLoop",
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
    "OpenDevice",
    "OutOfMemoryError",
    "Partition",
    "Delegated",
    "Passed",
    "PluginError",
    "Pure",
    "Recorded",
    "Rewritten",
    "Run",
    "Schedule",
    "Scheduled",
    "Searched",
    "SpecError",
    "Started",
    "Step",
    "cache_folder",
    "call_asynchronously",
    "call_operation",
    "call_plugin",
    "clear_caches",
    "collect_events",
    "collecting_seldom",
    "compiler_settings",
    "crediting",
    "fingerprint_of",
    "fitted",
    "from_wire",
    "hardware_of",
    "hookimpl",
    "is_recording",
    "line_of",
    "listing",
    "load_sources",
    "part_of",
    "partition_",
    "partition_of",
    "polynomial",
    "position_of",
    "is_random_state",
    "random_state",
    "refuse_lfs_pointer",
    "release_cached_memory",
    "render_node",
    "replacing",
    "require",
    "require_index",
    "rule_counts",
    "sample_pixels",
    "set_random_state",
    "simulate",
    "skip_lines_under",
    "stirling_remainder",
    "to_wire",
    "wire_version",
    "without_provenance",
]

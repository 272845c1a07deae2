"""Finds plugins by their entry points, and imports each only when it is asked for."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import pluggy

from loomgrad.errors import DeviceError, PluginError, install_hint
from loomgrad.plugin.hooks import API_VERSION, OLDEST_API_VERSION, BackendHooks, ToolHooks

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_REQUIRED = ("devices", "target", "renderer", "compiler", "allocator", "runtime")
_REQUIRED_IF_PARTIAL = ("devices", "target", "allocator", "supports", "compile")
_FOLDERS = {"PYTHON": "conformance", "CL": "plugins/backend-opencl"} | {
    name: f"plugins/backend-{name.lower()}"
    for name in ("AMD", "CPU", "CUDA", "DSP", "METAL", "NULL", "REMOTE", "WEBGPU")
}


@functools.cache
def _entry_points(group: str) -> tuple[EntryPoint, ...]:
    from importlib.metadata import entry_points  # slow to import

    return tuple(sorted(entry_points(group=group), key=lambda entry: entry.name))


def backend_entries() -> dict[str, list[EntryPoint]]:
    """The installed backends' entry points, by device name. More than one is a clash."""
    entries: dict[str, list[EntryPoint]] = {}
    for entry in _entry_points("loomgrad.backends"):
        entries.setdefault(entry.name.upper(), []).append(entry)
    return entries


def package_of(entry: EntryPoint) -> str:
    return f"{entry.dist.name} {entry.dist.version}" if entry.dist else entry.value


def _manager(specs: type) -> pluggy.PluginManager:
    manager = pluggy.PluginManager("loomgrad")
    manager.add_hookspecs(specs)
    return manager


def _load(entry: EntryPoint, specs: type) -> tuple[Any, pluggy.PluginManager]:
    """The plugin, in a manager of its own so that its errors affect no other plugin."""
    try:
        plugin = entry.load()
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"
        raise PluginError(f"{package_of(entry)} failed to import ({cause})") from error
    version = getattr(plugin, "API_VERSION", None)
    if version not in range(OLDEST_API_VERSION, API_VERSION + 1):
        raise PluginError(
            f"{package_of(entry)} has API_VERSION {version}, but this loomgrad accepts"
            f" {OLDEST_API_VERSION} to {API_VERSION}"
        )
    manager = _manager(specs)
    try:
        manager.register(plugin, entry.name)
        manager.check_pending()
    except pluggy.PluginValidationError as error:
        cause = " ".join(str(error).split())
        raise PluginError(f"{package_of(entry)} has a bad hook: {cause}") from error
    return plugin, manager


@functools.cache
def backend(name: str) -> pluggy.PluginManager:
    """The hooks of the backend for device `name`."""
    entries = backend_entries().get(name)
    if not entries:
        installed = ", ".join(backend_entries()) or "none"
        hint = install_hint(_FOLDERS[name]) if name in _FOLDERS else "loomgrad itself offers none"
        raise DeviceError(
            f"no backend for device {name} is installed: {hint} (installed: {installed})"
        )
    if len(entries) > 1:
        rivals = " and ".join(map(package_of, entries))
        raise PluginError(f"{rivals} both claim device {name}: uninstall one")
    manager = _load(entries[0], BackendHooks)[1]
    required = _REQUIRED_IF_PARTIAL if is_partial(manager) else _REQUIRED
    for hook in (f"loomgrad_{each}" for each in required):
        if not getattr(manager.hook, hook).get_hookimpls():
            raise PluginError(f"{package_of(entries[0])} does not implement {hook}")
    return manager


def is_partial(manager: pluggy.PluginManager) -> bool:
    return bool(manager.hook.loomgrad_fallback.get_hookimpls())


def simulate(name: str) -> None:
    """Puts a backend's simulator in front of its hardware. Call it before the device is used."""
    manager = backend(name)
    if not manager.has_plugin("simulator"):
        try:
            simulator = manager.hook.loomgrad_simulator()
        except ModuleNotFoundError as error:
            raise DeviceError(
                f"the {name} simulator needs the backend's own dependencies, and"
                f" loomgrad-conformance: {install_hint('conformance')} ({error})"
            ) from error
        if simulator is None:
            raise DeviceError(f"the {name} backend has no simulator")
        manager.register(simulator, "simulator")


def tools_so_far() -> Iterator[pluggy.PluginManager]:
    """For use during an import, which may be a tool's own: `tools` would drop that one for good."""
    for entry in _entry_points("loomgrad.tools"):
        with suppress(PluginError):
            yield _load(entry, ToolHooks)[1]


@functools.cache
def tools() -> pluggy.PluginManager:
    """The hooks of all tool plugins. A broken one is left out, with a warning."""
    manager = _manager(ToolHooks)
    for entry in _entry_points("loomgrad.tools"):
        try:
            manager.register(_load(entry, ToolHooks)[0])
        except PluginError as error:
            warnings.warn(str(error), stacklevel=2)
    return manager

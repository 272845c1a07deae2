"""Device names, and the open device behind each."""

from __future__ import annotations

import functools
import math
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

from loomgrad import settings
from loomgrad.dtype import DType
from loomgrad.errors import DeviceError, PluginError, install_hint
from loomgrad.plugin import host
from loomgrad.plugin.protocols import Allocator, Compiler, DeviceInfo, Renderer, Runtime
from loomgrad.plugin.runtimes import NoKernels
from loomgrad.plugin.target import REQUIRED_DTYPES, Target
from loomgrad.uop.graph import interning_lock

_ALIASES = {"NV": "CUDA"}
_WELL_KNOWN = ("CUDA", "AMD", "METAL", "WEBGPU", "CL", "NULL")  # asked for, even if not installed

# Held to open a device, load a function, launch, or change a tensor's storage.
engine_lock = threading.RLock()
# Held to schedule and to build kernels. Its holder may not wait for `engine_lock`.
compiler_lock = threading.RLock()
if hasattr(os, "register_at_fork"):
    # A fork takes the last one first. It must take them as the engine does, or each would wait.
    for _lock in (interning_lock, compiler_lock, engine_lock):
        os.register_at_fork(
            before=_lock.acquire,
            after_in_parent=_lock.release,
            after_in_child=_lock._at_fork_reinit,  # type: ignore[attr-defined]
        )


def hardware_of(backend: str) -> Sequence[DeviceInfo]:
    """What a backend finds. Raises DeviceError, with the reason, if it is unusable."""
    hooks = host.backend(backend).hook
    try:
        found: Sequence[DeviceInfo] = hooks.loomgrad_devices()
    except DeviceError:
        raise
    except Exception as error:
        raise PluginError(f"the {backend} backend failed ({error!r})") from error
    if not found:
        raise DeviceError(f"the {backend} backend found no hardware")
    return found


def _priorities(backend: str) -> dict[str, int | None]:
    """By the name of each piece of the backend's hardware, in order."""
    found, index = {}, 0
    for info in hardware_of(backend):
        found[_canonical(f"{backend}:{index}")] = info.priority
        index += info.partitions
    return found


class OpenDevice:
    """One device's target, and the objects that its backend's hooks gave."""

    def __init__(self, name: str) -> None:
        backend, _, index = name.partition(":")
        if backend == "DISK":
            raise DeviceError(f"cannot compute on {name}: move its tensors with .to(device)")
        self.name, self.index = name, int(index or 0)
        present = [info for info in hardware_of(backend) for _ in range(info.partitions)]
        if self.index >= len(present):
            raise DeviceError(
                f"there is no device {name}: {backend} has indices 0 to {len(present) - 1}"
            )
        self.info = present[self.index]
        self.hooks = host.backend(backend).hook
        self.target: Target = self.hooks.loomgrad_target(index=self.index)
        if missing := REQUIRED_DTYPES - self.target.native_dtypes:
            raise PluginError(f"the {backend} backend lacks required dtypes {sorted(missing)}")
        self.allocator: Allocator = self.hooks.loomgrad_allocator(index=self.index)
        self.runtime: Runtime = self.hooks.loomgrad_runtime(index=self.index) or NoKernels()
        self.claims_subgraphs = bool(self.hooks.loomgrad_compile.get_hookimpls())
        self.fallback = _fallback_of(self)
        if settings.DEBUG >= 1:
            print(f"opened {name}: {self.info.description}", file=sys.stderr)

    @cached_property
    def renderer(self) -> Renderer:
        renderer: Renderer = self.hooks.loomgrad_renderer(target=self.target)
        return renderer

    @cached_property
    def compiler(self) -> Compiler:
        compiler: Compiler = self.hooks.loomgrad_compiler(target=self.target)
        return compiler

    @cached_property
    def toolchain(self) -> str:
        """All that decides a binary besides its text, the backend's own version included."""
        (entry,) = host.backend_entries()[self.name.partition(":")[0]]
        return f"{host.package_of(entry)} {self.compiler.toolchain}"

    def synchronize(self) -> None:
        """Waits until all that was launched has run."""
        with engine_lock:
            self.runtime.synchronize()


def _fallback_of(device: OpenDevice) -> str | None:
    if (name := device.hooks.loomgrad_fallback(index=device.index)) is None:
        return None
    if host.is_partial(host.backend((name := _canonical(name)).partition(":")[0])):
        raise PluginError(f"{device.name} falls back on {name}, which is a partial backend too")
    return Device[name].name


class _Devices:
    """`Device[name]` opens a device, once.

    >>> Device.canonicalize("cpu:0")
    'CPU'
    """

    def __init__(self) -> None:
        self._open: dict[str, OpenDevice] = {}

    def __getitem__(self, name: str | tuple[str, ...] | None) -> OpenDevice:
        """Of a sharded tensor's devices, the first."""
        name = self.canonicalize(name[0] if isinstance(name, tuple) else name)
        if name not in self._open:
            with engine_lock:
                self._open[name] = self._open.get(name) or OpenDevice(name)
        return self._open[name]

    def canonicalize(self, device: str | None) -> str:
        """The one spelling of a device's name; None is the default device."""
        return _canonical(settings.DEVICE.value or self._best if device is None else device)

    @property
    def DEFAULT(self) -> str:  # noqa: N802 (tinygrad's name)
        return self.canonicalize(None)

    @DEFAULT.setter
    def DEFAULT(self, name: str) -> None:  # noqa: N802
        settings.DEVICE.value = name

    @property
    def default(self) -> OpenDevice:
        return self[None]

    def default_peers(self) -> list[str]:
        """The devices of the default's backend that rank with it, itself included.

        A default that was asked for with an index above 0 has no others.
        """
        default = self.DEFAULT
        if settings.DEVICE.value and ":" in default:
            return [default]
        priorities = _priorities(default.partition(":")[0])
        return [name for name, priority in priorities.items() if priority == priorities[default]]

    def get_available_devices(self) -> Iterator[str]:
        """The backends that work here, best first."""
        working = []
        for name in host.backend_entries():
            try:
                working.append((max(info.priority or 0 for info in hardware_of(name)), name))
            except DeviceError:
                continue
        return (name for _, name in sorted(working, reverse=True))

    @cached_property
    def _best(self) -> str:
        for name in (*host.backend_entries(), *_ALIASES, *_WELL_KNOWN):
            if os.environ.get(name) == "1":
                return name
        best, rank = None, -math.inf
        for ceiling, name in sorted(_ceilings(), reverse=True):
            if ceiling > rank:  # listing hardware can be slow, so ask only those that could win
                with suppress(DeviceError):
                    for device, priority in _priorities(name).items():
                        if priority is not None and priority > rank:
                            best, rank = device, priority
        if best is None:
            raise DeviceError(
                f"there is no device to compute on: {install_hint('plugins/backend-cpu')}"
                " (`loomgrad devices` says why an installed backend is unusable)"
            )
        return best


def devices_of_fixed_shapes() -> set[str]:
    """The open ones that claim subgraphs. No size on them becomes symbolic by itself."""
    return {name for name, each in Device._open.copy().items() if each.claims_subgraphs}


def _ceilings() -> Iterator[tuple[float, str]]:
    """Each backend that loads, with an upper bound on the priorities of its devices."""
    for name in host.backend_entries():
        with suppress(DeviceError):
            ceiling = host.backend(name).hook.loomgrad_highest_priority()
            yield math.inf if ceiling is None else ceiling, name


@functools.lru_cache(maxsize=256)
def _canonical(name: str) -> str:
    backend, _, rest = name.partition(":")
    backend = _ALIASES.get(backend.upper(), backend.upper())
    if backend == "DISK":
        return f"DISK:{rest}"
    if not re.fullmatch(r"\w+(:\d+)?", name):
        raise DeviceError(f"{name!r} is not a device name, such as CPU, CUDA or CUDA:1")
    return f"{backend}:{int(rest)}" if rest and int(rest) else backend


Device = _Devices()


def is_dtype_supported(dtype: DType, device: str | tuple[str, ...] | None = None) -> bool:
    return Device[device].target.supports(dtype)

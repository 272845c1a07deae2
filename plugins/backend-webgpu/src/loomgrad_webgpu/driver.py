"""wgpu: its adapters, its errors, and each adapter's device and queue."""

from __future__ import annotations

import atexit
import contextlib
import functools
import math
import os
import threading
from collections.abc import Sequence
from types import TracebackType
from typing import Any, NamedTuple

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

from loomgrad.backend import CompileError, DeviceError, DeviceInfo, ForkGuard
from loomgrad_webgpu import PRIORITIES, native
from loomgrad_webgpu.native import Dispatch

STORAGE = wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC | wgpu.BufferUsage.COPY_DST
UNIFORM = wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST
_FEATURES = {"shader-int64", "subgroup"}
_BIND_GROUPS = 4096  # that are kept for later launches
_FEW_GROUPS, _MOST_HELD = 64, 32  # of a launch that may wait for others, and of such launches
_forks = ForkGuard("WebGPU")


def _priority(adapter: Any) -> int:
    return PRIORITIES.get(adapter.info["adapter_type"], PRIORITIES["Unknown"])


@functools.cache
def _adapters() -> list[Any]:
    """The best first."""
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa's GPU chooser would complain of it on stderr
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with contextlib.suppress(RuntimeError):  # the program has started wgpu itself
        set_instance_extras(backends=["Primary"])
    _forks.arm()
    found = wgpu.gpu.enumerate_adapters_sync()
    usable = [adapter for adapter in found if "OpenGL" not in adapter.info["backend_type"]]
    return sorted(usable, key=_priority, reverse=True)


def devices() -> list[DeviceInfo]:
    _forks.check()
    if not _adapters():
        raise DeviceError(
            "there is no Vulkan, Metal or Direct3D 12 adapter: install the GPU's driver"
            " (on Debian: apt install libvulkan1 mesa-vulkan-drivers)"
        )
    return [DeviceInfo(_describe(adapter.info), _priority(adapter)) for adapter in _adapters()]


def _describe(info: dict[str, Any]) -> str:
    software = "in software" * (info["adapter_type"] == "CPU")
    parts = info["device"], info["backend_type"], info["description"], software
    return ", ".join(filter(None, parts))


class Window(NamedTuple):
    """Part of a buffer, to bind."""

    buffer: Any
    offset: int
    size: int


class Context:
    """An adapter's device. Calls to wgpu go in a `with` block, which translates their errors."""

    def __init__(self, adapter: Any) -> None:
        self.info = adapter.info
        try:
            self.device = adapter.request_device_sync(
                required_features=sorted(_FEATURES & adapter.features),
                required_limits=adapter.limits,
            )
        except RuntimeError as error:
            raise DeviceError(f"cannot open {_describe(self.info)}: {error}") from error
        self._held: list[Dispatch] = []
        self._lock = threading.RLock()  # so that no thread's read overtakes another's flush
        self.zeros = self.device.create_buffer(size=16, usage=UNIFORM | STORAGE)
        # A key holds its buffers' objects, so no later buffer is taken for one of them. Their
        # memory is not held: the allocator destroys a buffer, whatever refers to it.
        self.bind = functools.lru_cache(_BIND_GROUPS)(self._bind)
        atexit.register(self._finish)

    def _finish(self) -> None:
        """A driver that is unloaded while it compiles or runs a shader may crash."""
        if not _forks.is_forked:
            self.queue.on_submitted_work_done_sync()

    def __enter__(self) -> None:
        _forks.check()

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> None:
        if isinstance(error, wgpu.GPUError) and not isinstance(error, MemoryError):
            raise DeviceError(f"wgpu reports: {error.message.strip()}") from error

    def pipeline(self, text: str, bindings: Sequence[str]) -> tuple[Any, Any]:
        """The shader's `main`, and the layout of its buffers, whose types are `bindings`."""
        layout = self.device.create_bind_group_layout(
            entries=[
                {"binding": number, "visibility": "COMPUTE", "buffer": {"type": kind}}
                for number, kind in enumerate(bindings)
            ]
        )
        try:
            module = native.trusted_module(self.device, text)
            pipeline = self.device.create_compute_pipeline(
                layout=self.device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": module, "entry_point": "main"},
            )
        except wgpu.GPUError as error:
            raise CompileError(f"wgpu could not compile a kernel: {error.message}") from error
        return pipeline, layout

    def _bind(self, layout: Any, *resources: Any) -> Any:
        entries = [
            {"binding": number, "resource": each._asdict() if isinstance(each, Window) else each}
            for number, each in enumerate(resources)
        ]
        return self.device.create_bind_group(layout=layout, entries=entries)

    def submit(self, dispatches: Sequence[Dispatch]) -> None:
        """Runs them in order. A submission costs more than small ones take, so they share one."""
        with self._lock:
            self._held += dispatches
            is_large = any(math.prod(each.grid) > _FEW_GROUPS for each in dispatches)
            if is_large or len(self._held) >= _MOST_HELD:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            held, self._held = self._held, []
            if held:
                native.submit(self.device, held)

    @property
    def queue(self) -> Any:
        """wgpu's, with all that was submitted before."""
        self.flush()
        return self.device.queue


@functools.cache
def context_of(index: int) -> Context:
    return Context(_adapters()[index])

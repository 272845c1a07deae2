"""Asks a backend which subgraphs it claims, and runs them."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from loomgrad.errors import DeviceError
from loomgrad.pickling import loader, reduction
from loomgrad.plugin.subgraphs import Subgraph
from loomgrad.runtime.buffer import DeviceMemory
from loomgrad.runtime.device import Device, OpenDevice
from loomgrad.schedule.problem import Delegate


@dataclass(frozen=True, eq=False)
class _Compiled:
    """A backend's function, which a pickle holds as its subgraph."""

    device: str
    subgraph: Subgraph
    function: Callable[..., None] = field(repr=False)

    def __call__(self, *memories: DeviceMemory) -> None:
        self.function(*[each.handle for each in memories])

    def __reduce__(self) -> tuple[Any, ...]:
        return reduction("compiled subgraph", device=self.device, subgraph=self.subgraph)


def delegate_of(device: OpenDevice) -> Delegate:
    return Delegate(
        device.fallback,
        lambda node: bool(device.hooks.loomgrad_supports(node=node, index=device.index)),
        functools.partial(_compile, device),
    )


def _compile(device: OpenDevice, subgraph: Subgraph) -> _Compiled | None:
    return _compile_once(device, subgraph, repr(subgraph))  # which tells -0.0 from 0.0


@functools.lru_cache(maxsize=1024)
def _compile_once(device: OpenDevice, subgraph: Subgraph, _spelling: str) -> _Compiled | None:
    function = device.hooks.loomgrad_compile(subgraph=subgraph, index=device.index)
    return None if function is None else _Compiled(device.name, subgraph, function)


@loader("compiled subgraph")
def _restored(device: str, subgraph: Subgraph) -> _Compiled:
    if (compiled := _compile(Device[device], subgraph)) is None:
        names = ", ".join(node.name for node in subgraph.nodes)
        raise DeviceError(f"this was recorded when {device} claimed {names}, which it now declines")
    return compiled

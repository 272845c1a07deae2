"""A collective as a step of a schedule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from loomgrad.dtype import DType
from loomgrad.extend import DeviceMemory
from loomgrad_distributed import host, nccl
from loomgrad_distributed.ranks import DistributedError, Rehearsal
from loomgrad_distributed.world import job

Kind: TypeAlias = Literal["all_reduce", "broadcast", "all_gather", "reduce_scatter"]


@dataclass(frozen=True)
class Collective:
    """Its operands count as one flat array, and a reduction is a sum of terms of `dtype`.

    `action` says, in the user's words, all that the ranks must agree on.
    """

    kind: Kind
    action: str
    dtype: DType
    root: int = 0

    def __call__(self, result: DeviceMemory, *operands: DeviceMemory) -> None:
        if (route := _route(result)) is not None:
            route.run(self, job().ranks, result, operands)


@dataclass(frozen=True)
class Stage:
    """The start or the finish of a collective, which goes on beside the kernels between them."""

    step: Collective
    is_start: bool

    def __call__(self, result: DeviceMemory, *operands: DeviceMemory) -> None:
        key = self.step, id(result.handle)
        if self.is_start and (route := _route(result)) is not None:
            _waits[key] = route.start(self.step, job().ranks, result, operands)
        elif key in _waits:
            _waits.pop(key)()


_waits: dict[tuple[Collective, int], Callable[[], None]] = {}


def _route(result: DeviceMemory) -> Any:
    """The module that moves the data. A rehearsal has none to move."""
    if isinstance(job().ranks, Rehearsal):
        if not result.device.name.startswith("NULL"):
            raise DistributedError(
                f"a rehearsal has no other ranks' values for {result.device.name}"
            )
        return None
    return nccl if job().uses_nccl and nccl.reaches(result) else host

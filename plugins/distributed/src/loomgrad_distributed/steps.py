"""A collective as a step of a schedule."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

from loomgrad.dtype import DType
from loomgrad.extend import DeviceMemory
from loomgrad_distributed import host, nccl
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
        ranks, by_nccl = job().ranks, job().uses_nccl and nccl.reaches(result)
        ranks.agree(f"{self.action}, {'by NCCL' if by_nccl else 'through the host'}")
        (nccl if by_nccl else host).run(self, ranks, result, operands)

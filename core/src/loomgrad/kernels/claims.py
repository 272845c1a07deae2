"""Asks plugins, the backend and the shared kernels whether they claim a named operation."""

from __future__ import annotations

from collections.abc import Iterator

from pluggy import HookRelay

from loomgrad.codegen.claims import NamedKernel
from loomgrad.kernels.radix_sort import radix_sort_proposals
from loomgrad.kernels.serial_sort import serial_sort_proposals
from loomgrad.ops.attentions import summed_scores
from loomgrad.ops.claimed import CLAIMED
from loomgrad.ops.fourier import fft, fft_stage
from loomgrad.ops.grouped import grouped_dot, grouped_outer
from loomgrad.ops.linalg import SEQUENTIAL
from loomgrad.ops.sorting import argsort
from loomgrad.ops.tiled import tile_kernel
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Proposal
from loomgrad.plugin.target import Target
from loomgrad.uop.args import Memory
from loomgrad.uop.graph import UOp
from loomgrad.uop.indexing import fresh_index, ranges_in
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import load, ravel, store
from loomgrad.uop.shapes import capacity, result_types


def _sort_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    propose = radix_sort_proposals if target.has_workgroups else serial_sort_proposals
    return propose(kernel, target)


# These load the tile language late, since many programs have no use for it.
def _tile_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    from loomgrad.tile.proposals import tile_proposals

    return tile_proposals(kernel, target, kernel.attributes["program"])


def _grouped_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    from loomgrad.kernels.grouped import grouped_proposals

    return grouped_proposals(kernel, target)


def _fft_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    from loomgrad.kernels.fft.proposals import fft_proposals

    return fft_proposals(kernel, target)


def _linalg_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    from loomgrad.kernels.linalg import linalg_proposals

    return linalg_proposals(kernel, target)


def _summed_scores_proposals(kernel: NamedKernel, target: Target) -> Iterator[Proposal]:
    from loomgrad.kernels.summed_scores import summed_scores_proposals

    return summed_scores_proposals(kernel, target)


_SHARED = {
    **dict.fromkeys(SEQUENTIAL, _linalg_proposals),
    fft: _fft_proposals,
    fft_stage: _fft_proposals,
    argsort: _sort_proposals,
    grouped_dot: _grouped_proposals,
    grouped_outer: _grouped_proposals,
    summed_scores: _summed_scores_proposals,
    tile_kernel: _tile_proposals,
}


def claims(
    kernel: NamedKernel, device: str, target: Target, hooks: HookRelay
) -> Iterator[Proposal]:
    """A plugin's kernel comes first, then the backend's own, and then the shared one."""
    own = kernel.call.operation.kernels.get(device.partition(":")[0])
    for rule in filter(None, (own, hooks.loomgrad_claim)):
        if (proposal := rule(kernel=kernel, target=target)) is not None:
            yield proposal
    if shared := _SHARED.get(kernel.call.operation):
        yield from shared(kernel, target)


def unfused_kernel(node: UOp, device: str, hooks: HookRelay) -> Kernel | None:
    """The kernel of a NAMED node alone, if there is anyone to ask about it."""
    has_own = (
        device.partition(":")[0] in node.arg.operation.kernels or node.arg.operation in _SHARED
    )
    types = [(each.shape, each.dtype) for each in node.src] + list(result_types(node))
    if not (has_own or hooks.loomgrad_claim.get_hookimpls()) or any(0 in x for x, _ in types):
        return None
    memories = [UOp(Ops.GLOBAL, x[1], (), Memory(at, capacity(x[0]))) for at, x in enumerate(types)]
    index, count = fresh_index(node.shape, 0), len(node.src)
    indices = [each.at for each in CLAIMED.reads(node, index, ())] + [index]
    indices += [CLAIMED.result_index(node, at, index) for at in range(1, len(types) - count)]
    offsets = [ravel(at, shape) for at, (shape, _) in zip(indices, types, strict=True)]
    values = CLAIMED.elements(node, list(map(load, memories[:count], offsets)), index, ())
    return Kernel(ranges_in(index), tuple(map(store, memories[count:], offsets[count:], values)))

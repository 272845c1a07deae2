"""Checks functions against a target's limits, and fits drafts to those on groups and buffers."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from loomgrad.codegen.builder import Builder
from loomgrad.dtype import DType, dtypes
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Draft, Proposal, Signature, scratch_of
from loomgrad.plugin.target import Target
from loomgrad.settings import MAX_BUFFER_SIZE
from loomgrad.uop.args import Axis, Memory
from loomgrad.uop.graph import UOp, as_index, toposort
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.shapes import ceil_div

_TURN = 999  # numbers a loop and its barrier apart from those of kernels and builders
_ALIGNMENT = 64  # elements, so that a vector that was aligned stays so
_ACCESSES = (Ops.LOAD, Ops.STORE, Ops.PREFETCH, Ops.PUBLISH, Ops.AWAIT, Ops.COPY_ASYNC)


def excess(kernel: Kernel, signatures: Sequence[Signature], target: Target) -> str | None:
    """Says which limit a kernel's functions would exceed, if any."""
    for needed, what, name, limit in _needs(kernel, signatures, target):
        if limit is not None and needed > limit:
            return f"needs {needed:,} {what}, over the limit of {limit:,} ({name})"
    return None


def _needs(
    kernel: Kernel, signatures: Sequence[Signature], target: Target
) -> Iterator[tuple[int, str, str, int | None]]:
    for each in signatures:
        yield each.threads, "threads", "max_threads", target.max_threads
        yield each.groups, "workgroups", "max_groups", target.max_groups
        yield each.local_bytes, "bytes of local memory", "local_bytes", target.local_bytes
        yield len(each.buffers), "buffers", "max_buffers", target.max_buffers
    for nbytes, *_ in scratch_of(kernel, signatures).values():
        yield nbytes, "bytes in a buffer", "max_buffer_bytes", target.max_buffer_bytes
        if target.computes:
            yield nbytes, "bytes in a buffer", "MAX_BUFFER_SIZE", MAX_BUFFER_SIZE.value or None


def within_groups(draft: Draft, most: int) -> Draft:
    """If `draft` has over `most` workgroups, each loops over a consecutive run of them.

    Runs keep their order, so a workgroup that waits for an earlier one still can.
    """
    if draft.groups <= most:
        return draft
    active = as_index(draft.groups if draft.active is None else draft.active)
    share = ceil_div(active, most)
    groups = (active + share - 1).floordiv(share).minimum(most)
    b = Builder(draft.name, groups, draft.threads)
    count = (active - b.group * share).minimum(share)
    turn = b.emit(UOp(Ops.RANGE, dtypes.index, (count,), Axis(_TURN, False)))
    moved = {Builder("", draft.groups).group: (b.group * share + turn).minimum(draft.groups - 1)}
    for statement in UOp.sink(*draft.statements).substitute(moved).src:
        b.emit(statement)
    if any(node.op is Ops.BARRIER for node in draft.statements):  # LOCAL memory is used again
        b.emit(UOp(Ops.BARRIER, dtypes.void, tag=_TURN))
    b.emit(UOp(Ops.END, dtypes.void, (turn,)))
    return b.finish()


def within_buffers(proposal: Proposal, kernel: Kernel, most: int) -> Proposal:
    """If a function has over `most` buffers, the scratch buffers of each dtype become one."""
    drafts = [each for each in proposal.functions if isinstance(each, Draft)]
    if len(drafts) < max(2, len(proposal.functions)):
        return proposal
    used = [[n for n in toposort(each.statements) if n.op is Ops.GLOBAL] for each in drafts]
    if max(map(len, used)) <= most:
        return proposal
    own = {memory.arg.slot for memory in kernel.buffers}
    places = _packed([each for memories in used for each in memories if each.arg.slot not in own])
    return replace(proposal, functions=tuple(_moved(draft, places) for draft in drafts))


def _packed(memories: Sequence[UOp]) -> dict[UOp, tuple[UOp, int]]:
    """Merges scratch buffers by dtype, except those prepacked or used as several dtypes."""
    slots: dict[int, list[UOp]] = defaultdict(list)
    for memory in memories:
        slots[memory.arg.slot].append(memory)
    shared: dict[DType, Memory] = {}
    starts: dict[UOp, int] = {}
    for slot, views in slots.items():
        dtype, size = views[0].dtype, max(each.arg.size for each in views)
        if all(each.dtype is dtype and not each.arg.constant for each in views):
            before = shared.get(dtype, Memory(slot, 0))
            start = before.size + -before.size % _ALIGNMENT
            starts |= dict.fromkeys(views, start)
            shared[dtype] = before._replace(size=start + size)
    return {each: (each.replace(arg=shared[each.dtype]), start) for each, start in starts.items()}


def _moved(draft: Draft, places: dict[UOp, tuple[UOp, int]]) -> Draft:
    done: dict[UOp, UOp] = {}
    for node in toposort(draft.statements):
        src = [done[source] for source in node.src]
        if node.op in _ACCESSES and node.src[0] in places:
            src[0], start = places[node.src[0]]
            src[1] += start
        done[node] = node.with_src(*src)
    return replace(draft, statements=tuple(done[each] for each in draft.statements))

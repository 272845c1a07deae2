"""Horizontal fusion: independent kernels share one launch, each in workgroups of its own."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from loomgrad.codegen.builder import Builder
from loomgrad.plugin.programs import Draft, Proposal, Source
from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops


def side_by_side(proposals: Sequence[Proposal]) -> Proposal:
    """Fuses the proposals that are one draft of independent threads. Others launch as they are."""
    drafts: list[Draft] = []
    others: list[Draft | Source] = []
    for proposal in proposals:
        first, *rest = proposal.functions
        if rest or isinstance(first, Source) or _cooperates(first):
            others += proposal.functions
        else:
            drafts.append(first)
    return Proposal("horizontal fusion", (*([_fused(drafts)] if drafts else []), *others))


def _cooperates(draft: Draft) -> bool:
    """Whether its threads work together, and so need their workgroup as it was planned."""
    together = Ops.LOCAL, Ops.BARRIER, Ops.SUBGROUP_XOR, Ops.INTRINSIC
    return any(node.op in together for node in toposort(draft.statements))


def _fused(drafts: Sequence[Draft]) -> Draft:
    counts = [each.groups if each.active is None else each.active for each in drafts]
    *firsts, groups = itertools.accumulate(counts, initial=0)
    b = Builder(f"horizontal_fusion_{len(drafts)}", groups, max(each.threads for each in drafts))
    for draft, first, count in zip(drafts, firsts, counts, strict=True):
        own, group = Builder("", draft.groups, draft.threads), b.group - first
        moved = {
            old: new
            for old, new in [(own.group, group), (own.thread, b.thread)]
            if old.op is not Ops.CONST
        }
        with b.when((group >= 0) & (group < count) & (b.thread < draft.threads)):
            for statement in UOp.sink(*draft.statements).substitute(moved).src:
                b.emit(statement)
    return b.finish()

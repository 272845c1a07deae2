"""From a scheduled kernel to source text."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from pluggy import HookRelay

from loomgrad.codegen.classify import classify
from loomgrad.codegen.lowering import lower
from loomgrad.codegen.proofs import prove_in_bounds
from loomgrad.codegen.templates.bundles import side_by_side
from loomgrad.codegen.templates.loops import plain_loops
from loomgrad.codegen.templates.shared import shared_proposals
from loomgrad.dtype import dtypes
from loomgrad.errors import DeviceError
from loomgrad.plugin.protocols import Renderer
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit
from loomgrad.records.events import Built, Lowered, Passed
from loomgrad.records.kernels import Bundle, Custom, Kernel
from loomgrad.records.programs import Draft, Proposal, Source
from loomgrad.settings import NOOPT, SPEC
from loomgrad.uop.node import UOp
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify


def candidates(
    kernel: Kernel, device: str, target: Target, hooks: HookRelay, renderer: Renderer
) -> Iterator[Built]:
    """The ways to run `kernel`, best first. There is at least one, and each is built on demand."""
    _check_dtypes(kernel, device, target)
    premises, kernel = kernel.premises, _classified(kernel, target, hooks)
    emit(Passed("classify", UOp.sink(*kernel.stores)))
    if SPEC.value and not isinstance(kernel, Custom):
        verify(kernel.nodes, "kernel")
    rules = hooks.loomgrad_rewrites(stage="program", target=target)
    for proposal in _proposals(kernel, target, hooks):
        sources = []
        for function in proposal.functions:
            if isinstance(function, Draft):
                emit(Passed(proposal.template, UOp.sink(*function.statements)))
                program = lower(function, target, rules)
                emit(Lowered(program))
                if SPEC.value >= 2:
                    prove_in_bounds(program, premises)
                function = Source(program.signature, renderer.render(program))
            sources.append(function)
        yield Built(device, kernel, proposal.template, tuple(sources))


def _classified(kernel: Kernel, target: Target, hooks: HookRelay) -> Kernel:
    if isinstance(kernel, Bundle):
        return Bundle.of([_classified(part, target, hooks) for part in kernel.parts])
    if rules := hooks.loomgrad_rewrites(stage="kernel", target=target):
        sink = graph_rewrite(UOp.sink(*kernel.stores), rules, target, name="kernel rewrite")
        kernel = dataclasses.replace(kernel, stores=sink.src)
    return classify(kernel)


def _proposals(kernel: Kernel, target: Target, hooks: HookRelay) -> Iterator[Proposal]:
    if isinstance(kernel, Bundle):
        yield side_by_side([next(_proposals(part, target, hooks)) for part in kernel.parts])
        return
    proposal = None
    if not NOOPT.value:
        own = hooks.loomgrad_propose(kernel=kernel, target=target) or ()
        for proposal in itertools.chain(own, shared_proposals(kernel, target)):
            yield proposal
    if proposal is None:
        yield Proposal("plain loops", (plain_loops(kernel, target),))


def _check_dtypes(kernel: Kernel, device: str, target: Target) -> None:
    for dtype in {node.dtype for node in kernel.nodes} - {dtypes.void, dtypes.index}:
        if not target.supports(dtype):
            raise DeviceError(f"device {device} does not support dtype {dtype.name}")

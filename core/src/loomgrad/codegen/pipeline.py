"""From a scheduled kernel to source text."""

from __future__ import annotations

import dataclasses

from pluggy import HookRelay

from loomgrad.codegen.classify import classify
from loomgrad.codegen.lowering import lower
from loomgrad.codegen.templates.loops import plain_loops
from loomgrad.codegen.templates.shared import shared_proposal
from loomgrad.dtype import dtypes
from loomgrad.errors import DeviceError
from loomgrad.plugin.protocols import Renderer
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit
from loomgrad.records.events import Built
from loomgrad.records.kernels import Custom, Kernel
from loomgrad.records.programs import Draft, Proposal, Source
from loomgrad.settings import NOOPT, SPEC
from loomgrad.uop.node import UOp
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify


def build(
    kernel: Kernel, device: str, target: Target, hooks: HookRelay, renderer: Renderer
) -> tuple[Source, ...]:
    """The functions that, launched in order, run `kernel`."""
    _check_dtypes(kernel, device, target)
    if rules := hooks.loomgrad_rewrites(stage="kernel", target=target):
        sink = graph_rewrite(UOp.sink(*kernel.stores), rules, target, name="kernel rewrite")
        kernel = dataclasses.replace(kernel, stores=sink.src)
    kernel = classify(kernel)
    if SPEC.value and not isinstance(kernel, Custom):
        verify(kernel.nodes, "kernel")
    proposal = _choose(kernel, target, hooks)
    rules = hooks.loomgrad_rewrites(stage="program", target=target)
    sources = []
    for function in proposal.functions:
        if isinstance(function, Draft):
            program = lower(function, target, rules)
            function = Source(program.signature, renderer.render(program))
        sources.append(function)
    emit(Built(device, kernel, proposal.template, tuple(sources)))
    return tuple(sources)


def _choose(kernel: Kernel, target: Target, hooks: HookRelay) -> Proposal:
    if not NOOPT.value:
        if proposals := hooks.loomgrad_propose(kernel=kernel, target=target):
            best: Proposal = proposals[0]
            return best
        if shared := shared_proposal(kernel, target):
            return shared
    return Proposal("plain loops", (plain_loops(kernel, target),))


def _check_dtypes(kernel: Kernel, device: str, target: Target) -> None:
    for dtype in {node.dtype for node in kernel.nodes} - {dtypes.void, dtypes.index}:
        if not target.supports(dtype):
            raise DeviceError(f"device {device} does not support dtype {dtype.name}")

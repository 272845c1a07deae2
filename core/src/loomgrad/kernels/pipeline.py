"""From a scheduled kernel to source text."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from pluggy import HookRelay

from loomgrad.codegen.claims import NamedKernel
from loomgrad.codegen.classify import classify
from loomgrad.codegen.images import through_images
from loomgrad.codegen.limits import excess, within_buffers
from loomgrad.codegen.lowering import lower
from loomgrad.codegen.proofs import prove_in_bounds
from loomgrad.dtype import dtypes
from loomgrad.errors import DeviceError
from loomgrad.kernels.claims import claims, unfused_kernel
from loomgrad.kernels.custom import custom_loops
from loomgrad.kernels.horizontal_fusion import side_by_side
from loomgrad.kernels.loops import plain_loops
from loomgrad.kernels.selection import shared_proposals
from loomgrad.plugin.events import Built, Lowered, Passed
from loomgrad.plugin.kernels import Custom, HorizontalFusion, Kernel
from loomgrad.plugin.programs import Draft, Program, Proposal, Source
from loomgrad.plugin.protocols import Renderer
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit
from loomgrad.settings import NOOPT, SPEC
from loomgrad.uop.graph import UOp
from loomgrad.uop.rewrite import graph_rewrite
from loomgrad.uop.spec import verify


class _Way(NamedTuple):
    """A proposal whose drafts are lowered."""

    template: str
    functions: list[Program | Source]


def candidates(
    kernel: Kernel, device: str, target: Target, hooks: HookRelay, renderer: Renderer
) -> Iterator[Built]:
    """The ways to run `kernel` within the target's limits, best first, each built on demand.

    If there is none, a DeviceError names the limit.
    """
    _check_dtypes(kernel, device, target)
    premises, kernel = kernel.premises, _classified(kernel, target, hooks)
    emit(Passed("classify", UOp.sink(*kernel.stores)))
    if SPEC.value and not isinstance(kernel, Custom):
        verify(kernel.nodes, "kernel")
    for template, functions in _fitting(kernel, device, target, hooks):
        rendered: dict[int, Source] = {}
        for function in functions:
            if isinstance(function, Program) and id(function) not in rendered:
                if SPEC.value >= 2:
                    prove_in_bounds(function, premises)
                rendered[id(function)] = Source(function.signature, renderer.render(function))
        sources = (x if isinstance(x, Source) else rendered[id(x)] for x in functions)
        yield Built(device, kernel, template, tuple(sources))


def is_claimed(node: UOp, device: str, target: Target, hooks: HookRelay) -> bool:
    """Whether a backend or plugin has a kernel for this named operation that fits the limits."""
    if (kernel := unfused_kernel(node, device, hooks)) is None:
        return False
    return any(_within_limits(classify(kernel), device, target, hooks))


def _within_limits(kernel: Kernel, device: str, target: Target, hooks: HookRelay) -> Iterator[_Way]:
    proposals = _proposals(kernel, target, hooks)
    if isinstance(kernel, NamedKernel):
        proposals = claims(kernel, device, target, hooks)
    for proposal in proposals:
        fitted = within_buffers(proposal, kernel, target.max_buffers)
        way = _lowered(through_images(fitted, kernel, target), target, hooks)
        if not excess(kernel, [each.signature for each in way.functions], target):
            yield way


def _fitting(kernel: Kernel, device: str, target: Target, hooks: HookRelay) -> Iterator[_Way]:
    """The proposals within the target's limits, or else plain loops as the fallback."""
    ways = _within_limits(kernel, device, target, hooks)
    if (first := next(ways, None)) is not None:
        yield first
        yield from ways
        return
    if isinstance(kernel, HorizontalFusion):
        parts = (next(_fitting(part, device, target, hooks)) for part in kernel.parts)
        yield _Way("horizontal fusion", [function for part in parts for function in part.functions])
        return
    if isinstance(kernel, NamedKernel):
        raise DeviceError(
            f"{kernel.name} was claimed on {device}, but not with its neighbours fused"
        )
    way = _lowered(_as_loops(kernel, target), target, hooks)
    signature = way.functions[0].signature
    if reason := excess(kernel, [signature], target):
        raise DeviceError(f"kernel {signature.name} on {device} {reason}")
    yield way


def _lowered(proposal: Proposal, target: Target, hooks: HookRelay) -> _Way:
    rules = hooks.loomgrad_rewrites(stage="program", target=target)

    @functools.cache  # a proposal may repeat a function
    def program_of(draft: Draft) -> Program:
        emit(Passed(proposal.template, UOp.sink(*draft.statements)))
        program = lower(draft, target, rules)
        emit(Lowered(program))
        return program

    functions = [program_of(f) if isinstance(f, Draft) else f for f in proposal.functions]
    return _Way(proposal.template, functions)


def _classified(kernel: Kernel, target: Target, hooks: HookRelay) -> Kernel:
    if isinstance(kernel, HorizontalFusion):
        return HorizontalFusion.of([_classified(part, target, hooks) for part in kernel.parts])
    if rules := hooks.loomgrad_rewrites(stage="kernel", target=target):
        sink = graph_rewrite(UOp.sink(*kernel.stores), rules, target, name="kernel rewrite")
        kernel = dataclasses.replace(kernel, stores=sink.src)
    return classify(kernel)


def _proposals(kernel: Kernel, target: Target, hooks: HookRelay) -> Iterator[Proposal]:
    if isinstance(kernel, HorizontalFusion):
        firsts = [
            next(_proposals(part, target, hooks), None) or _as_loops(part, target)
            for part in kernel.parts
        ]
        yield side_by_side(firsts)
    elif not NOOPT.value:
        yield from hooks.loomgrad_propose(kernel=kernel, target=target) or ()
        yield from shared_proposals(kernel, target)


def _as_loops(kernel: Kernel, target: Target) -> Proposal:
    if isinstance(kernel, Custom):
        return Proposal("custom loops", (custom_loops(kernel, target),))
    return Proposal("plain loops", (plain_loops(kernel, target),))


def _check_dtypes(kernel: Kernel, device: str, target: Target) -> None:
    for dtype in {node.dtype for node in kernel.nodes} - {dtypes.void, dtypes.index}:
        if not target.supports(dtype):
            raise DeviceError(f"device {device} does not support dtype {dtype.name}")

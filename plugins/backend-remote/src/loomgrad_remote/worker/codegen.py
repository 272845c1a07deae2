"""Calls the backend's hooks for the client, which need not have that backend installed."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from loomgrad.uop.ops import graph_rewrite  # type: ignore[import-not-found]

from loomgrad.backend import DeviceError, Draft, NamedKernel, Ops, Proposal, Source
from loomgrad.extend import from_wire, to_wire
from loomgrad.ops import OPERATIONS
from loomgrad_remote.worker.devices import Devices


def _sealed(function: Draft | Source) -> Draft | Source:
    """With its `extra` as a string, since only the backend knows the records in that."""
    if isinstance(function, Draft) or function.signature.extra is None:
        return function
    extra = to_wire(function.signature.extra).decode()
    return replace(function, signature=replace(function.signature, extra=extra))


def unsealed(source: Source) -> Source:
    if (extra := source.signature.extra) is None:
        return source
    return replace(source, signature=replace(source.signature, extra=from_wire(extra.encode())))


def _reply(proposal: Proposal | None) -> tuple[None, bytes]:
    if proposal is None:
        return None, b""
    return None, to_wire(Proposal(proposal.template, tuple(map(_sealed, proposal.functions))))


class CodeGenerator:
    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._proposals: dict[int, Iterator[Proposal]] = {}

    def interests(self, index: int) -> tuple[object, bytes]:
        """Whether it proposes, the operations that it may claim, and the ops that it rewrites."""
        device = self._devices[index]
        hooks, backend = device.hooks, device.name.partition(":")[0]
        claims = bool(hooks.loomgrad_claim.get_hookimpls())
        operations = [
            name for name, each in OPERATIONS.items() if claims or backend in each.kernels
        ]
        ops_by_stage = {
            stage: [op.name for op in Ops if rules is not None and rules.rules_for(op)]
            for stage in ("kernel", "program")
            for rules in [hooks.loomgrad_rewrites(stage=stage, target=device.target)]
        }
        return (bool(hooks.loomgrad_propose.get_hookimpls()), operations, ops_by_stage), b""

    def propose(self, index: int, number: int, kernel: bytes = b"") -> tuple[None, bytes]:
        """The next proposal of the series `number`. The first request for one has the kernel."""
        if kernel:
            device = self._devices[index]
            found = device.hooks.loomgrad_propose(kernel=from_wire(kernel), target=device.target)
            self._proposals[number] = iter(found or ())
        return _reply(next(self._proposals[number], None))

    def drop(self, number: int) -> None:
        self._proposals.pop(number, None)

    def claim(self, index: int, data: bytes) -> tuple[None, bytes]:
        device = self._devices[index]
        try:
            kernel: NamedKernel = from_wire(data)
        except DeviceError:  # its body has an operation that only the client knows
            return None, b""
        registered = kernel.call.operation.kernels.get(device.name.partition(":")[0])
        rules = filter(None, (registered, device.hooks.loomgrad_claim))
        proposals = (rule(kernel=kernel, target=device.target) for rule in rules)
        return _reply(next(filter(None, proposals), None))

    def rewrite(self, index: int, stage: str, data: bytes) -> tuple[None, bytes]:
        """Gives nothing if the graph stays as it is."""
        device, sink = self._devices[index], from_wire(data)
        rules = device.hooks.loomgrad_rewrites(stage=stage, target=device.target)
        result = graph_rewrite(sink, rules, device.target)
        return None, b"" if result is sink else to_wire(result)

    def render(self, index: int, program: bytes) -> tuple[None, bytes]:
        return None, self._devices[index].renderer.render(from_wire(program)).encode()

    def assembly(self, index: int, text: bytes = b"") -> tuple[bool, bytes]:
        found = self._devices[index].compiler.assembly(text.decode())
        return found is not None, (found or "").encode()

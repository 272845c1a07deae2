"""Building kernels: the core's passes run here, and the remote backend's own run in the worker."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeVar

from loomgrad.backend import (
    Compiler,
    DeviceError,
    Kernel,
    NamedKernel,
    Ops,
    PatternMatcher,
    Program,
    Proposal,
    Renderer,
    UOp,
    UPat,
)
from loomgrad.extend import compiler_settings, from_wire, to_wire
from loomgrad_remote.link import Link, OwningHandle

T = TypeVar("T")


class _Interests(NamedTuple):
    """What the remote backend has hooks for. Nothing else is worth a round trip."""

    proposes: bool
    operations: list[str]
    ops_by_stage: dict[str, list[str]]


def value_in(data: bytes, kind: type[T]) -> T:
    if not isinstance(value := from_wire(data), kind):
        raise DeviceError(f"the worker sent a {type(value).__name__} for a {kind.__name__}")
    return value


class RemoteCodeGenerator(Renderer, Compiler):
    """A text is its own binary: the worker compiles it when it is loaded, with no round trip."""

    def __init__(self, link: Link, index: int, fingerprint: str) -> None:
        self._link, self._index, self._fingerprint = link, index, fingerprint
        self._interests_by_settings: dict[tuple[object, ...], _Interests] = {}

    @property
    def toolchain(self) -> str:
        """It keys the stored schedules and sources too, so it names the remote's code."""
        return f"{self._link.name} {self._fingerprint}"

    def compile(self, text: str) -> bytes:
        return text.encode()

    def assembly(self, text: str) -> str | None:
        found, data = self._ask("assembly", payload=text.encode())
        return data.decode() if found else None

    def render(self, program: Program) -> str:
        return self._ask("render", payload=to_wire(program))[1].decode()

    def propose(self, kernel: Kernel) -> Iterator[Proposal]:
        if self._interests().proposes:
            proposals, payload = OwningHandle(self._link), to_wire(kernel)
            while data := self._ask("propose", proposals.number, payload=payload)[1]:
                yield value_in(data, Proposal)
                payload = b""

    def claim(self, kernel: NamedKernel) -> Proposal | None:
        if kernel.name not in self._interests().operations:
            return None
        try:
            payload = to_wire(kernel)
        except DeviceError:  # it has an attribute that is not plain data, and so is decomposed
            return None
        _, data = self._ask("claim", payload=payload)
        return value_in(data, Proposal) if data else None

    def rewrites(self, stage: str) -> PatternMatcher | None:
        """One rule, which has the worker apply all of its own to a whole graph."""
        if not (ops := set(self._interests().ops_by_stage[stage])):
            return None
        results: set[UOp] = set()

        def rewrite_remotely(sink: UOp) -> UOp | None:
            if sink in results or ops.isdisjoint(node.op.name for node in sink.toposort()):
                return None
            _, data = self._ask("rewrite", stage, payload=to_wire(sink))
            results.add(result := value_in(data, UOp) if data else sink)
            return result

        return PatternMatcher([(UPat(Ops.SINK, name="sink"), rewrite_remotely)])

    def _interests(self) -> _Interests:
        if (key := tuple(compiler_settings().values())) not in self._interests_by_settings:
            self._interests_by_settings[key] = _Interests(*self._ask("interests")[0])
        return self._interests_by_settings[key]

    def _ask(self, command: str, *arguments: object, payload: bytes = b"") -> tuple[Any, bytes]:
        settings = compiler_settings()
        return self._link.ask(command, settings, self._index, *arguments, payload=payload)

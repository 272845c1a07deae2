"""Every hook that a plugin can implement: this file is the whole contract.

A backend is a module under the entry-point group `loomgrad.backends`, and the entry point's name
is its device name. A tool is a module under `loomgrad.tools`. Either sets `API_VERSION` to the
number that it was written for, and marks its hooks with `@hookimpl`. A hook may leave out
arguments that it does not need.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

import pluggy

if TYPE_CHECKING:
    from argparse import ArgumentParser, Namespace

    from loomgrad.codegen.claims import NamedKernel
    from loomgrad.plugin.events import Event
    from loomgrad.plugin.kernels import Kernel
    from loomgrad.plugin.programs import Proposal
    from loomgrad.plugin.protocols import Allocator, Compiler, DeviceInfo, Renderer, Runtime
    from loomgrad.plugin.subgraphs import Node, Subgraph
    from loomgrad.plugin.target import Target
    from loomgrad.uop.pattern import PatternMatcher

API_VERSION = 2
OLDEST_API_VERSION = 1
"""Plugins for any version from this one on are accepted."""

Stage: TypeAlias = Literal["kernel", "program"]

hookimpl = pluggy.HookimplMarker("loomgrad")
_hookspec = pluggy.HookspecMarker("loomgrad")


@dataclass(frozen=True)
class Command:
    """A subcommand of `loomgrad`. `run` returns the exit status."""

    name: str
    help: str
    add_arguments: Callable[[ArgumentParser], None]
    run: Callable[[Namespace], int]


class BackendHooks:
    """The first six are required, except of a partial backend: see `loomgrad_fallback`."""

    @_hookspec(firstresult=True)
    def loomgrad_devices(self) -> Sequence[DeviceInfo]:
        """The hardware that is present, by index. Raises DeviceError to say why there is none."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_target(self, index: int) -> Target:
        """The dtypes, widths and limits of device `index`."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_renderer(self, target: Target) -> Renderer:
        """Turns programs into text. Must work with no device present."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_compiler(self, target: Target) -> Compiler:
        """Turns text into a binary. Only its `compile` may need the device."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_allocator(self, index: int) -> Allocator:
        """The memory of device `index`."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_runtime(self, index: int) -> Runtime:
        """Loads and launches functions on device `index`."""
        raise NotImplementedError

    @_hookspec(firstresult=True)
    def loomgrad_highest_priority(self) -> int | None:
        """A quick upper bound on its devices' priorities, for a backend that is slow to list them.

        The search for the default device passes over a backend that cannot win.
        """

    @_hookspec(firstresult=True)
    def loomgrad_propose(self, kernel: Kernel, target: Target) -> Iterable[Proposal] | None:
        """The backend's own ways to run a classified kernel, best first.

        Those of the core's shared templates follow them. Only the first that is within the target's
        limits is taken unless `BEAM` asks for more, so a generator's alternatives cost nothing.
        `NOOPT=1` skips this hook.
        """

    @_hookspec(firstresult=True)
    def loomgrad_claim(self, kernel: NamedKernel, target: Target) -> Proposal | None:
        """Experimental: the backend's own kernel for a named operation, or None to decline it.

        It is asked about the operation alone, and again with its neighbours fused, and must decide
        alike. A declined one goes to the shared kernels or its decomposition. `NOOPT=1` skips it.
        """

    @_hookspec(firstresult=True)
    def loomgrad_supports(self, node: Node, index: int) -> bool | None:
        """Experimental: whether this operation may be in a subgraph for `loomgrad_compile`."""

    @_hookspec(firstresult=True)
    def loomgrad_compile(self, subgraph: Subgraph, index: int) -> Callable[..., None] | None:
        """Experimental: the backend's own function for a subgraph, or None to decline all of it.

        It is called with the allocator's handles of the result and then of each input.
        """

    @_hookspec(firstresult=True)
    def loomgrad_fallback(self, index: int) -> str | None:
        """Experimental: makes the backend partial, and names the device that runs what it declines.

        Such a backend has the two hooks above in place of a renderer, a compiler and a runtime.
        """

    @_hookspec(firstresult=True)
    def loomgrad_rewrites(self, stage: Stage, target: Target) -> PatternMatcher | None:
        """Rules to apply to each kernel before it is classified, or to each program.

        A program's rules run after the core's own lowering, and before instructions are ordered.
        """

    @_hookspec(firstresult=True)
    def loomgrad_simulator(self) -> object | None:
        """A plugin whose hooks, put before this backend's own, run its kernels on the host."""


class ToolHooks:
    """Both are optional."""

    @_hookspec
    def loomgrad_commands(self) -> Sequence[Command]:
        """Subcommands to add to `loomgrad`."""
        raise NotImplementedError

    @_hookspec
    def loomgrad_trace(self, event: Event) -> None:
        """Receives an event for each of the compiler's steps. The set of event types may grow.

        So that there are steps, no schedule or source is taken from disk while a tool has this
        hook, unless its module sets `TRACES_ONLY_UNDER_VIZ`.
        """

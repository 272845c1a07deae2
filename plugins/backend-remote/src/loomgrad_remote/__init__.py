"""The REMOTE backend: each hook is answered by another machine's backend, through a pipe.

The search for a default device imports this module, so the rest is imported as it is needed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from loomgrad.backend import (
    Allocator,
    Compiler,
    DeviceInfo,
    Kernel,
    NamedKernel,
    PatternMatcher,
    Proposal,
    Renderer,
    Runtime,
    hookimpl,
)

if TYPE_CHECKING:
    from loomgrad_remote.host import RemoteHost, RemoteTarget

API_VERSION = 2


def _host() -> RemoteHost:
    from loomgrad_remote.host import connect

    return connect()


@hookimpl
def loomgrad_highest_priority() -> float:
    return -math.inf  # never the default, so the search for one must not connect


@hookimpl
def loomgrad_devices() -> list[DeviceInfo]:
    return _host().devices


@hookimpl
def loomgrad_target(index: int) -> RemoteTarget:
    return _host().target(index)


@hookimpl
def loomgrad_renderer(target: RemoteTarget) -> Renderer:
    return _host().code_generator(target)


@hookimpl
def loomgrad_compiler(target: RemoteTarget) -> Compiler:
    return _host().code_generator(target)


@hookimpl
def loomgrad_allocator(index: int) -> Allocator:
    return _host().allocator(index)


@hookimpl
def loomgrad_runtime(index: int) -> Runtime:
    return _host().runtime(index)


@hookimpl
def loomgrad_propose(kernel: Kernel, target: RemoteTarget) -> Iterator[Proposal]:
    return _host().code_generator(target).propose(kernel)


@hookimpl
def loomgrad_claim(kernel: NamedKernel, target: RemoteTarget) -> Proposal | None:
    return _host().code_generator(target).claim(kernel)


@hookimpl
def loomgrad_rewrites(stage: str, target: RemoteTarget) -> PatternMatcher | None:
    return _host().code_generator(target).rewrites(stage)

"""Builds, compiles and loads kernels, each once."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from loomgrad.codegen.pipeline import build
from loomgrad.device import Device
from loomgrad.engine import disk_cache
from loomgrad.engine.counters import work_of
from loomgrad.engine.recent import Recent
from loomgrad.plugin.trace import emit
from loomgrad.records.events import Compiled
from loomgrad.records.kernels import Kernel
from loomgrad.records.programs import Signature, Source
from loomgrad.settings import compilation_key


class Loaded(NamedTuple):
    """A kernel's functions, ready to launch."""

    functions: tuple[tuple[Signature, Any], ...]
    flops: int
    nbytes: int


_loaded: Recent[tuple[Kernel, str, object], Loaded] = Recent(4096)


def forget_kernels() -> None:
    _loaded.entries.clear()


def load_kernels(wanted: Iterable[tuple[Kernel, str]]) -> dict[tuple[Kernel, str], Loaded]:
    """Takes kernels with their devices. New ones are compiled together, to use every core."""
    options = compilation_key()
    found: dict[tuple[Kernel, str], Loaded] = {}
    new: dict[tuple[Kernel, str], tuple[Source, ...]] = {}
    for kernel, name in dict.fromkeys(wanted):
        if (loaded := _loaded.get((kernel, name, options))) is not None:
            found[kernel, name] = loaded
        else:
            device = Device[name]
            new[kernel, name] = build(kernel, name, device.target, device.hooks, device.renderer)
    binaries = _compile({(name, each.text): each for (_, name), all in new.items() for each in all})
    for (kernel, name), sources in new.items():
        runtime = Device[name].runtime
        functions = tuple(
            (source.signature, runtime.load(binaries[name, source.text], source.signature))
            for source in sources
        )
        found[kernel, name] = _loaded.put(
            (kernel, name, options), Loaded(functions, *work_of(kernel))
        )
    return found


def _compile(sources: dict[tuple[str, str], Source]) -> dict[tuple[str, str], bytes]:
    compilers = {name: Device[name].compiler for name, _ in sources}
    binaries = {}
    for name, text in sources:
        if Device[name].target.computes and (
            hit := disk_cache.get(compilers[name].toolchain, text)
        ):
            binaries[name, text] = hit
    missing = [key for key in sources if key not in binaries]

    def compile_one(key: tuple[str, str]) -> bytes:
        return compilers[key[0]].compile(key[1])

    if len(missing) > 1 and all(compiler.parallel for compiler in compilers.values()):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            fresh = dict(zip(missing, threads.map(compile_one, missing), strict=True))
    else:
        fresh = {key: compile_one(key) for key in missing}
    for (name, text), source in sources.items():
        if (name, text) in fresh and Device[name].target.computes:
            disk_cache.put(compilers[name].toolchain, text, fresh[name, text])
        emit(Compiled(name, source, cached=(name, text) in binaries))
    return binaries | fresh

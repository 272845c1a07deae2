"""Builds, compiles and loads kernels, each once."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from loomgrad.codegen.pipeline import candidates
from loomgrad.device import Device
from loomgrad.engine import disk_cache
from loomgrad.engine.counters import work_of
from loomgrad.engine.recent import Recent
from loomgrad.engine.search import Functions, fastest
from loomgrad.plugin.trace import emit, phase
from loomgrad.records.events import Built, Compiled
from loomgrad.records.kernels import Kernel
from loomgrad.records.programs import Source
from loomgrad.settings import BEAM, DEBUG, VIZ, compilation_key


class Loaded(NamedTuple):
    """A kernel's functions, ready to launch."""

    functions: Functions
    flops: int
    nbytes: int


_loaded: Recent[tuple[Kernel, str, object], Loaded] = Recent(4096)


def forget_kernels() -> None:
    _loaded.entries.clear()


def load_kernels(wanted: Iterable[tuple[Kernel, str]]) -> dict[tuple[Kernel, str], Loaded]:
    """Takes kernels with their devices. New ones are compiled together, to use every core."""
    options = compilation_key()
    found: dict[tuple[Kernel, str], Loaded] = {}
    new: dict[tuple[Kernel, str], Built] = {}
    for kernel, name in dict.fromkeys(wanted):
        if (loaded := _loaded.get((kernel, name, options))) is not None:
            found[kernel, name] = loaded
        else:
            with phase("build", kernel):
                new[kernel, name] = _build(kernel, name)
    for (kernel, name), functions in zip(new, _load(list(new.values())), strict=True):
        found[kernel, name] = _loaded.put(
            (kernel, name, options), Loaded(functions, *work_of(kernel))
        )
    return found


def _build(kernel: Kernel, name: str) -> Built:
    device = Device[name]
    ways = candidates(kernel, name, device.target, device.hooks, device.renderer)
    width = max(BEAM.value, 1) if device.target.computes else 1
    built = fastest(list(itertools.islice(ways, width)), _load)
    emit(built)
    return built


def _load(kernels: Sequence[Built]) -> list[Functions]:
    binaries = _compile({(k.device, each.text): each for k in kernels for each in k.sources})
    return [
        tuple(
            (s.signature, Device[k.device].runtime.load(binaries[k.device, s.text], s.signature))
            for s in k.sources
        )
        for k in kernels
    ]


@phase("compile")
def _compile(sources: dict[tuple[str, str], Source]) -> dict[tuple[str, str], bytes]:
    compilers = {name: Device[name].compiler for name, _ in sources}
    binaries = {}
    for name, text in sources:
        if Device[name].target.computes and (hit := disk_cache.get(Device[name].toolchain, text)):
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
            disk_cache.put(Device[name].toolchain, text, fresh[name, text])
        assembly = compilers[name].assembly(text) if VIZ.value or DEBUG.value >= 7 else None
        emit(Compiled(name, source, (name, text) in binaries, assembly))
    return binaries | fresh

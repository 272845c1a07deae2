"""Builds, compiles and loads kernels, each once."""

from __future__ import annotations

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple, TypeAlias

from loomgrad.kernels.pipeline import candidates
from loomgrad.plugin.events import Built, Compiled
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Scratch, Source, scratch_of
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit, phase
from loomgrad.runtime import disk_cache
from loomgrad.runtime.autotune import Functions, autotune
from loomgrad.runtime.counters import work_of
from loomgrad.runtime.device import Device, OpenDevice, compiler_lock, engine_lock
from loomgrad.runtime.interrupts import Uninterrupted
from loomgrad.runtime.lru import LruCache
from loomgrad.settings import BEAM, DEBUG, VIZ, compilation_key
from loomgrad.uop.args import Size

_Key: TypeAlias = tuple[str, str]  # a toolchain and a function's text


class Loaded(NamedTuple):
    """A kernel's functions, ready to launch."""

    functions: Functions
    scratch: dict[int, Scratch]
    flops: Size
    nbytes: Size
    identities: tuple[bytes, ...]
    """Equal for functions that prepack their operands alike."""


_loaded: LruCache[tuple[Kernel, str, object], Loaded] = LruCache(4096)


def forget_kernels() -> None:
    with compiler_lock:
        _loaded.entries.clear()


def load_kernels(wanted: Iterable[tuple[Kernel, str]]) -> dict[tuple[Kernel, str], Loaded]:
    """Takes kernels with their devices. New ones are compiled together, to use every core."""
    options, wanted = compilation_key(), list(dict.fromkeys(wanted))
    devices = {name: Device[name] for _, name in wanted}
    found: dict[tuple[Kernel, str], Loaded] = {}
    new: dict[tuple[Kernel, str], Built] = {}
    alike: dict[tuple[Kernel, str, Target], Built] = {}  # the shards of a tensor share their code
    with engine_lock if BEAM.value > 1 else nullcontext(), compiler_lock:  # autotuning launches
        for kernel, name in wanted:
            if (loaded := _loaded.get((kernel, name, options))) is not None:
                found[kernel, name] = loaded
                continue
            key = kernel, name.partition(":")[0], devices[name].target
            if key not in alike:
                with phase("build", kernel):
                    alike[key] = _build(kernel, name)
            new[kernel, name] = dataclasses.replace(alike[key], device=name)
    for (kernel, name), functions in zip(new, _load(list(new.values())), strict=True):
        identities = tuple(map(_identity_of, new[kernel, name].sources))
        scratch = scratch_of(kernel, [signature for signature, _ in functions])
        found[kernel, name] = Loaded(functions, scratch, *work_of(kernel), identities)
    with compiler_lock:
        for kernel, name in new:
            _loaded.put((kernel, name, options), found[kernel, name])
    return found


def _identity_of(source: Source) -> bytes:
    return hashlib.sha256(source.text.encode()).digest() if source.signature.prepares else b""


def _build(kernel: Kernel, name: str) -> Built:
    device = Device[name]
    ways = candidates(kernel, name, device.target, device.hooks, device.renderer)
    width = max(BEAM.value, 1) if device.target.computes else 1
    built = autotune(list(itertools.islice(ways, width)), _load)
    emit(built)
    return built


def _load(kernels: Sequence[Built]) -> list[Functions]:
    devices = [Device[each.device] for each in kernels]
    jobs = {
        (device.toolchain, source.text): (device, source)
        for device, each in zip(devices, kernels, strict=True)
        for source in each.sources
    }
    with compiler_lock:
        binaries = _compile(jobs)
    with engine_lock, Uninterrupted():
        return [
            tuple(
                (s.signature, device.runtime.load(binaries[device.toolchain, s.text], s.signature))
                for s in each.sources
            )
            for device, each in zip(devices, kernels, strict=True)
        ]


@phase("compile")
def _compile(jobs: dict[_Key, tuple[OpenDevice, Source]]) -> dict[_Key, bytes]:
    binaries = {
        key: hit
        for key, (device, _) in jobs.items()
        if device.target.computes and (hit := disk_cache.get(*key))
    }
    missing = [key for key in jobs if key not in binaries]

    def compile_one(key: _Key) -> bytes:
        device, source = jobs[key]
        with Uninterrupted():  # a library's bindings may otherwise free an object twice
            return device.compiler.compile(source.text)

    if len(missing) > 1 and all(device.compiler.parallel for device, _ in jobs.values()):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(os.cpu_count()) as threads:
            fresh = dict(zip(missing, threads.map(compile_one, missing), strict=True))
    else:
        fresh = {key: compile_one(key) for key in missing}
    for key, (device, source) in jobs.items():
        if key in fresh and device.target.computes:
            disk_cache.put(*key, fresh[key])
        assembly = device.compiler.assembly(source.text) if VIZ.value or DEBUG.value >= 7 else None
        emit(Compiled(device.name, source, key in binaries, assembly))
    return binaries | fresh

"""Builds, compiles and loads kernels, each once."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from loomgrad.kernels.pipeline import candidates
from loomgrad.kernels.workgroups import with_power_of_two_threads
from loomgrad.plugin.events import Built
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Scratch, Source, scratch_of
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit, phase
from loomgrad.runtime.autotune import Functions, autotune, thread_limit
from loomgrad.runtime.binaries import Batch, load
from loomgrad.runtime.counters import work_of
from loomgrad.runtime.device import Device, compiler_lock, engine_lock
from loomgrad.runtime.lru import LruCache
from loomgrad.runtime.stored_results import Entry, ResultCache, write
from loomgrad.settings import BEAM, compilation_key
from loomgrad.uop.args import Size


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
    """Takes kernels with their devices. Other cores compile a new one while the next is built."""
    return _load_for({(kernel, name): Device[name].target for kernel, name in wanted})


def _load_for(wanted: dict[tuple[Kernel, str], Target]) -> dict[tuple[Kernel, str], Loaded]:
    """A kernel whose registers do not allow its workgroup is built again for fewer threads."""
    options = compilation_key()
    devices = {name: Device[name] for _, name in wanted}
    # The autotuner keeps its choices itself, since they depend on the very hardware.
    caches = {name: ResultCache.of([each]) for name, each in devices.items() if BEAM.value <= 1}
    found: dict[tuple[Kernel, str], Loaded] = {}
    new: dict[tuple[Kernel, str], tuple[Source, ...]] = {}
    alike: dict[tuple[Kernel, str, Target], tuple[Source, ...]] = {}  # shards share their code
    built: list[tuple[Entry | None, tuple[Source, ...]]] = []
    timing = engine_lock if BEAM.value > 1 else nullcontext()  # autotuning launches
    with timing, compiler_lock, Batch() as batch:
        for (kernel, name), target in wanted.items():
            if (loaded := _loaded.get((kernel, name, options))) is not None:
                found[kernel, name] = loaded
                continue
            key = kernel, name.partition(":")[0], target
            if key not in alike:
                cache = caches.get(name)
                entry = cache and cache.entry("sources", kernel, target.max_threads)
                alike[key] = entry and entry.read()  # type: ignore[assignment]
                if not _are_sources(alike[key]):
                    if BEAM.value <= 1:  # or the threads would disturb the timing
                        batch.start()
                    alike[key] = _build(kernel, name, target).sources
                    built.append((entry, alike[key]))
            new[kernel, name] = alike[key]
            for source in alike[key]:
                batch.add(devices[name], source)
        binaries = batch.finish()
    write(built)
    jobs = [(devices[name], sources) for (_, name), sources in new.items()]
    narrower: dict[tuple[Kernel, str], Target] = {}
    for ((kernel, name), sources), functions in zip(new.items(), load(jobs, binaries), strict=True):
        if most := thread_limit(devices[name].runtime, functions):
            fewer = replace(wanted[kernel, name], max_threads=most)
            narrower[kernel, name] = with_power_of_two_threads(fewer)
            continue
        identities = tuple(map(_identity_of, sources))
        scratch = scratch_of(kernel, [signature for signature, _ in functions])
        found[kernel, name] = Loaded(functions, scratch, *work_of(kernel), identities)
    with compiler_lock:
        for kernel, name in filter(found.__contains__, new):
            _loaded.put((kernel, name, options), found[kernel, name])
    return found | _load_for(narrower) if narrower else found


def _are_sources(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, Source) for each in value)


def _identity_of(source: Source) -> bytes:
    return hashlib.sha256(source.text.encode()).digest() if source.signature.prepares else b""


def _build(kernel: Kernel, name: str, target: Target) -> Built:
    device = Device[name]
    with phase("build", kernel):
        ways = candidates(kernel, name, target, device.hooks, device.renderer)
        width = max(BEAM.value, 1) if device.target.computes else 1
        built = autotune(list(itertools.islice(ways, width)), _load_candidates)
        emit(built)
    return built


def _load_candidates(ways: Sequence[Built]) -> list[Functions]:
    with Batch() as batch:
        for way in ways:
            for source in way.sources:
                batch.add(Device[way.device], source)
        binaries = batch.finish()
    return load([(Device[way.device], way.sources) for way in ways], binaries)

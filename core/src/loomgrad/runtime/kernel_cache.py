"""Builds, compiles and loads kernels, each once."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from loomgrad.kernels.pipeline import candidates
from loomgrad.plugin.events import Built
from loomgrad.plugin.kernels import Kernel
from loomgrad.plugin.programs import Scratch, Source, scratch_of
from loomgrad.plugin.target import Target
from loomgrad.plugin.trace import emit, phase
from loomgrad.runtime.autotune import Functions, autotune
from loomgrad.runtime.binaries import Batch, load
from loomgrad.runtime.counters import work_of
from loomgrad.runtime.device import Device, compiler_lock, engine_lock
from loomgrad.runtime.lru import LruCache
from loomgrad.runtime.stored_results import Entry, Shelf, write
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
    options, wanted = compilation_key(), list(dict.fromkeys(wanted))
    devices = {name: Device[name] for _, name in wanted}
    # The autotuner keeps its choices itself, since they depend on the very hardware.
    shelves = {name: Shelf.of([each]) for name, each in devices.items() if BEAM.value <= 1}
    found: dict[tuple[Kernel, str], Loaded] = {}
    new: dict[tuple[Kernel, str], tuple[Source, ...]] = {}
    alike: dict[tuple[Kernel, str, Target], tuple[Source, ...]] = {}  # shards share their code
    built: list[tuple[Entry | None, tuple[Source, ...]]] = []
    timing = engine_lock if BEAM.value > 1 else nullcontext()  # autotuning launches
    with timing, compiler_lock, Batch() as batch:
        for kernel, name in wanted:
            if (loaded := _loaded.get((kernel, name, options))) is not None:
                found[kernel, name] = loaded
                continue
            key = kernel, name.partition(":")[0], devices[name].target
            if key not in alike:
                entry = (shelf := shelves.get(name)) and shelf.entry("sources", kernel)
                alike[key] = entry and entry.read()  # type: ignore[assignment]
                if not _are_sources(alike[key]):
                    if BEAM.value <= 1:  # or the threads would disturb the timing
                        batch.start()
                    alike[key] = _build(kernel, name).sources
                    built.append((entry, alike[key]))
            new[kernel, name] = alike[key]
            for source in alike[key]:
                batch.add(devices[name], source)
        binaries = batch.finish()
    write(built)
    jobs = [(devices[name], sources) for (_, name), sources in new.items()]
    for ((kernel, name), sources), functions in zip(new.items(), load(jobs, binaries), strict=True):
        identities = tuple(map(_identity_of, sources))
        scratch = scratch_of(kernel, [signature for signature, _ in functions])
        found[kernel, name] = Loaded(functions, scratch, *work_of(kernel), identities)
    with compiler_lock:
        for kernel, name in new:
            _loaded.put((kernel, name, options), found[kernel, name])
    return found


def _are_sources(value: object) -> bool:
    return isinstance(value, tuple) and all(isinstance(each, Source) for each in value)


def _identity_of(source: Source) -> bytes:
    return hashlib.sha256(source.text.encode()).digest() if source.signature.prepares else b""


def _build(kernel: Kernel, name: str) -> Built:
    device = Device[name]
    with phase("build", kernel):
        ways = candidates(kernel, name, device.target, device.hooks, device.renderer)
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

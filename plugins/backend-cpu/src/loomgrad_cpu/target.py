"""The host's processor, and the Target that follows from it."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from loomgrad.backend import THREADS, DeviceError, Ops, Target, dtypes
from loomgrad_cpu.quota import cpu_quota

LOCAL_BYTES = 8 << 20  # each thread's local memory, mostly for packed operands

# For LOOM_CPU_SIMD, which narrows an x86 host: the processor to assume, and its features.
_NARROWER = {"avx2": ("haswell", "+avx2,+f16c,+fma"), "baseline": ("x86-64", "+sse2")}
_ASK_FOR_AMX = 158, 0x1023, 18  # Linux's arch_prctl, ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA


class Processor(NamedTuple):
    """An LLVM target triple, CPU name and feature string."""

    triple: str
    cpu: str
    features: str

    @staticmethod
    def of(target: Target) -> Processor:
        return Processor(*target.arch.split(" "))

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def simd(self) -> str:
        if self.triple.startswith(("aarch64", "arm64")):
            return "NEON"
        if self.has("avx512bw") and self.has("avx512vl"):
            return "AVX-512"
        return "AVX2" if self.has("avx2") and self.has("fma") else "baseline"


def _host_features() -> str:
    features = llvm.get_host_cpu_features()
    if features.get("amx-tile"):  # Linux ends a process that uses AMX without permission
        request = map(ctypes.c_long, _ASK_FOR_AMX)
        if sys.platform != "linux" or ctypes.CDLL(None).syscall(*request) != 0:
            features.update({name: False for name in features if name.startswith("amx")})
    extensions: Any = np.show_config("dicts")["SIMD Extensions"]
    if any("ASIMDDP" in extensions.get(kind, ()) for kind in ("baseline", "found")):
        features["dotprod"] = True  # LLVM does not look for it
    return str(features.flatten())


@functools.cache
def host_processor() -> Processor:
    triple = llvm.get_process_triple()
    host = Processor(triple, llvm.get_host_cpu_name(), _host_features())
    if not (asked := os.environ.get("LOOM_CPU_SIMD", "").lower()):
        return host
    if asked not in _NARROWER or not triple.startswith("x86_64"):
        raise DeviceError(
            f"LOOM_CPU_SIMD={asked} is not valid: on x86-64, expected avx2 or baseline"
        )
    if asked == "avx2" and host.simd == "baseline":
        raise DeviceError(f"LOOM_CPU_SIMD=avx2, but this {host.cpu} has no AVX2")
    return Processor(triple, *_NARROWER[asked])


@functools.cache
def thread_count() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Workers spin, so more of them than the quota pays for would have the process throttled.
    return THREADS.value or max(int(min(usable or 1, cpu_quota())), 1)


def target_for(processor: Processor, threads: int) -> Target:
    simd = processor.simd
    # Without a half-precision instruction LLVM calls helpers that are not in every process.
    has_half = simd == "NEON" or processor.has("f16c")
    emulated = frozenset({*dtypes.fp8s, dtypes.bfloat16, *([] if has_half else [dtypes.float16])})
    return Target(
        " ".join(processor),
        native_dtypes=frozenset(dtypes.all) - emulated,
        emulated_dtypes=emulated,
        native_functions=frozenset({Ops.POW, Ops.FMOD}),
        vector_bytes={"AVX-512": 64, "AVX2": 32}.get(simd, 16),
        vector_registers=32 if simd in ("AVX-512", "NEON") else 16,
        local_bytes=LOCAL_BYTES,
        cores=threads,
        cache_bytes=1 << 20 if simd in ("AVX-512", "NEON") else 1 << 19,
        max_buffers=128,
        divisible_memory=True,
        prologue_ops=3,
        attention_width=256,
        attention_queries=1,
        channels_last=True,
        packs_weights=True,
    )

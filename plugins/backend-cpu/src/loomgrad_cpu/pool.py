"""Starts the native thread pool of `pool.ll`."""

from __future__ import annotations

import ctypes
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loomgrad_cpu.allocator import aligned_block
from loomgrad_cpu.compiler import LLVMCompiler, link
from loomgrad_cpu.target import LOCAL_BYTES, Processor, host_processor, thread_count

_SPINS = 10_000  # a few hundred microseconds: enough to bridge the Python between two launches
_ISB = "call void @llvm.aarch64.isb(i32 15)"
_PAUSE_AND_REFETCH = {
    "x86_64": ("call void @llvm.x86.sse2.pause()", ""),
    "aarch64": (_ISB, _ISB),  # `yield` takes no time on most cores
}
_WORKER_WORDS = 8
_HUGE_PAGE = 2 << 20  # a packed block within one huge page fills the cache's sets evenly
_POINTER = ctypes.c_void_p


def _immortal(value: Any) -> Any:
    """Workers outlive the interpreter's shutdown, so what they touch must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def _python_api(name: str, *types: Any) -> Any:
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def pool_ir(processor: Processor) -> str:
    machine = processor.triple.split("-")[0].replace("arm64", "aarch64")
    pause, refetch = _PAUSE_AND_REFETCH.get(machine, ("", ""))
    text = Path(__file__).with_name("pool.ll").read_text("utf-8")
    return text.replace("  PAUSE", f"  {pause}").replace("  REFETCH", f"  {refetch}")


@functools.cache
def _library() -> Any:
    processor = host_processor()
    return _immortal(link(LLVMCompiler(processor).compile(pool_ir(processor)), "work", "run"))


@functools.cache
def command_runner() -> Callable[[Any], None]:
    """The function that runs a list of commands on this process's pool, with the GIL released."""
    library, count = _library(), thread_count() - 1
    acquire = _python_api("PyThread_acquire_lock", ctypes.c_int, _POINTER, ctypes.c_int)
    release = _python_api("PyThread_release_lock", None, _POINTER)
    pool, workers = (_immortal(aligned_block(8 * words)) for words in (40, _WORKER_WORDS * count))
    local = [_immortal(aligned_block(LOCAL_BYTES, _HUGE_PAGE)) for _ in range(count + 1)]
    functions = [ctypes.cast(function, _POINTER).value for function in (acquire, release)]
    pool.data.view("uint64")[:] = [0] * 34 + [*functions, workers, count, local[-1], _SPINS]
    start_thread = _python_api("PyThread_start_new_thread", ctypes.c_ulong, _POINTER, _POINTER)
    for number, fields in enumerate(workers.data.view("uint64").reshape(count, _WORKER_WORDS)):
        lock = _python_api("PyThread_allocate_lock", _POINTER)()
        acquire(lock, 1)
        fields[:4] = pool, lock, local[number], 0
        start_thread(library["work"], fields.ctypes.data)
    run = ctypes.CFUNCTYPE(None)(library["run"])
    run.argtypes = None  # type: ignore[assignment]  # checking them would double a call's cost
    return functools.partial(run, _POINTER.from_param(pool))


if hasattr(os, "register_at_fork"):  # threads do not survive a fork
    os.register_at_fork(after_in_child=command_runner.cache_clear)

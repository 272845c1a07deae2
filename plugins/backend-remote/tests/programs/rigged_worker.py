"""`rigged_worker.py FOLDER` is a worker whose CPU has little memory, hooks of its own, and faults.

A custom kernel that is named `refused` does not compile, one named `failing` does not launch, and
one named `blocking` runs until there is a file `release`. A wait lists what is held in `alive`.
"""

import gc
import json
import os
import sys
import time
import weakref
from dataclasses import replace
from pathlib import Path

from loomgrad import ops
from loomgrad.backend import (
    Builder,
    CompileError,
    DeviceError,
    Map,
    Ops,
    PatternMatcher,
    Proposal,
    UPat,
    hookimpl,
    max_volume,
    shared_proposals,
)
from loomgrad.plugin import host
from loomgrad.settings import ALL
from loomgrad_cpu import HostAllocator, HostRuntime, LLVMCompiler, Processor
from loomgrad_remote.worker import main

MEMORY_BYTES = 24 << 20
sizes, functions, graphs = {}, weakref.WeakSet(), weakref.WeakSet()


class Allocator(HostAllocator):
    def allocate(self, nbytes):
        if sum(sizes.values()) + nbytes > MEMORY_BYTES:
            raise MemoryError("the rig is full")
        sizes[int(block := super().allocate(nbytes))] = nbytes
        return block

    def free(self, handle):
        del sizes[handle]


class Compiler(LLVMCompiler):
    def compile(self, text):
        os.write(1, b"a library prints\n")
        if "custom_refused" in text:
            raise CompileError("the rig refuses this kernel")
        return super().compile(text)


class Runtime(HostRuntime):
    def load(self, binary, signature):
        functions.add(function := super().load(binary, signature))
        return function

    def launch(self, function, buffers, scalars):
        if function.signature.name == "custom_failing":
            raise DeviceError("the rig fails this launch")
        while function.signature.name == "custom_blocking" and not (folder / "release").exists():
            (folder / "blocked").touch()
            time.sleep(0.02)
        super().launch(function, buffers, scalars)

    def graph(self, calls):
        graphs.add(graph := super().graph(calls))
        return graph

    def synchronize(self):
        gc.collect(1)
        alive = {"bytes": sum(sizes.values()), "functions": len(functions), "graphs": len(graphs)}
        (folder / "alive").write_text(json.dumps(alive))


class Rig:
    @hookimpl
    def loomgrad_allocator(self):
        return Allocator()

    @hookimpl
    def loomgrad_compiler(self, target):
        return Compiler(Processor.of(target))

    @hookimpl
    def loomgrad_runtime(self):
        return Runtime()

    @hookimpl
    def loomgrad_propose(self, kernel, target):
        """Names the template of a map of 77 elements after the settings that it sees."""
        if isinstance(kernel, Map) and max_volume(kernel.ranges) == 77:
            name = " ".join(repr(ALL[each]) for each in ("TC", "ALLOW_TF32", "IMAGE"))
            return [replace(next(shared_proposals(kernel, target)), template=name)]
        return None

    @hookimpl
    def loomgrad_claim(self, kernel):
        if kernel.name != "remote_test_double":
            return None
        b = Builder("doubling", kernel.operands[0].size)
        b.store_all(kernel.store(0, b.group, kernel.load(0, b.group) * 2))
        return Proposal("the rig's claim", (b.finish(),))

    @hookimpl
    def loomgrad_rewrites(self, stage):
        cube = UPat(Ops.ATAN, src=(UPat.var("x"),)), lambda x: x * x * x
        return PatternMatcher([cube]) if stage == "kernel" else None


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    ops.operation("remote_test_double")(lambda x: x + x)
    host.backend("CPU").register(Rig())
    main()

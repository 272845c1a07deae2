"""Compiles LLVM IR to object code, and JIT-links object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import llvmlite
import llvmlite.binding as llvm
from llvmlite.binding import ffi

from loomgrad.backend import CompileError, Compiler
from loomgrad_cpu.headroom import require_memory
from loomgrad_cpu.target import Processor, host_processor

T = TypeVar("T")

_LIBRARIES_IN_A_LINKER = 1024  # a linker leaks some kilobytes for each library, even unloaded
_BYTES_PER_INPUT_BYTE = 128  # LLVM takes up to about 40


def _require_memory(input_bytes: int = 0) -> None:
    require_memory("for LLVM to build or load a kernel", _BYTES_PER_INPUT_BYTE * input_bytes)


def _has_jit_link(processor: Processor) -> bool:
    """LLVM's older linker may map constants gigabytes from code, which then needs far addresses."""
    return "windows" not in processor.triple


class LLVMCompiler(Compiler):
    parallel = True

    def __init__(self, processor: Processor) -> None:
        _require_memory()
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self.processor = processor
        self._idle_machines: list[Any] = []

    @property
    def toolchain(self) -> str:
        return f"llvmlite {llvmlite.__version__} {llvm.llvm_version_info} {self.processor}"

    def compile(self, text: str) -> bytes:
        return self._emitted(text, _object_code)

    def assembly(self, text: str) -> str:
        return self._emitted(text, lambda machine, module: str(machine.emit_assembly(module)))

    def _emitted(self, text: str, emit: Callable[[Any, Any], T]) -> T:
        """A target machine serves one thread at a time."""
        _require_memory(len(text))
        try:
            machine = self._idle_machines.pop()
        except IndexError:
            machine = _target_machine(self.processor)
        try:
            return emit(machine, _module(text, machine))
        finally:
            self._idle_machines.append(machine)


def _target_machine(processor: Processor) -> Any:
    reloc, model = ("pic", "small") if _has_jit_link(processor) else ("static", "jitdefault")
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.cpu, processor.features, opt=2, reloc=reloc, codemodel=model, jit=True
    )


def _module(text: str, machine: Any) -> Any:
    try:
        module = llvm.parse_assembly(text, llvm.create_context())  # the global context leaks
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        module.verify()
    except RuntimeError as error:
        raise CompileError(f"LLVM refused a kernel: {error}") from None
    # The IR is vectorised and hoisted already, so it needs only its registers promoted.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(0)))
    return module


def _object_code(machine: Any, module: Any) -> bytes:
    """`emit_object`, which is most of the work, outside the one lock that llvmlite has for all.

    LLVM needs none between threads that share no context and no target machine.
    """
    emit = getattr(getattr(ffi.lib, "LLVMPY_TargetMachineEmitToMemory", None), "_cfn", None)
    if emit is None:  # a later llvmlite
        return bytes(machine.emit_object(module))
    with ffi.OutputString() as error:
        if not (code := emit(machine, module, 1, error)):
            raise CompileError(f"LLVM could not compile a kernel: {error}")
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(code), ffi.lib.LLVMPY_GetBufferSize(code)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(code)


_library_numbers = itertools.count()


@functools.lru_cache(maxsize=1)
def _linker(_generation: int) -> Any:
    """The current JIT linker. An earlier one is freed with the last of its libraries."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=_has_jit_link(host_processor()))


class Library(dict[str, int]):
    """Symbol addresses by name. Their code stays loaded for as long as this object lives."""


def link(binary: bytes, *names: str) -> Library:
    _require_memory(len(binary))
    builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
    for name in names:
        builder.export_symbol(name)
    number = next(_library_numbers)
    tracker = builder.link(_linker(number // _LIBRARIES_IN_A_LINKER), f"kernel{number}")
    library = Library({name: tracker[name] for name in names})
    weakref.finalize(library, _unload, tracker).atexit = False
    return library


def _unload(tracker: Any) -> None:
    try:
        _require_memory()
    except MemoryError:  # unloading allocates too, so these few pages have to stay
        tracker.detach()
    else:
        tracker.close()

"""Compiles LLVM IR to object code, and JIT-links object code into this process."""

from __future__ import annotations

import functools
import itertools
import weakref
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from loomgrad.backend import CompileError, Compiler
from loomgrad_cpu.headroom import require_memory
from loomgrad_cpu.target import Processor, host_processor

_LIBRARIES_IN_A_LINKER = 1024  # a linker leaks some kilobytes for each library, even unloaded
_BYTES_PER_INPUT_BYTE = 128  # LLVM takes up to about 40


def _require_memory(input_bytes: int = 0) -> None:
    require_memory("for LLVM to build or load a kernel", _BYTES_PER_INPUT_BYTE * input_bytes)


def _has_jit_link(processor: Processor) -> bool:
    """LLVM's older linker may map constants gigabytes from code, which then needs far addresses."""
    return "windows" not in processor.triple


class LLVMCompiler(Compiler):
    def __init__(self, processor: Processor) -> None:
        _require_memory()
        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        self.processor = processor
        reloc, model = ("pic", "small") if _has_jit_link(processor) else ("static", "jitdefault")
        self.machine = llvm.Target.from_triple(processor.triple).create_target_machine(
            processor.cpu, processor.features, opt=2, reloc=reloc, codemodel=model, jit=True
        )

    @property
    def toolchain(self) -> str:
        return f"llvmlite {llvmlite.__version__} {llvm.llvm_version_info} {self.processor}"

    def _module(self, text: str) -> Any:
        _require_memory(len(text))
        try:
            module = llvm.parse_assembly(text, llvm.create_context())  # the global context leaks
            module.triple, module.data_layout = self.machine.triple, str(self.machine.target_data)
            module.verify()
        except RuntimeError as error:
            raise CompileError(f"LLVM refused a kernel: {error}") from None
        # The IR is vectorised and hoisted already, so it needs only its registers promoted.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.run(
            module, llvm.create_pass_builder(self.machine, llvm.create_pipeline_tuning_options(0))
        )
        return module

    def compile(self, text: str) -> bytes:
        return bytes(self.machine.emit_object(self._module(text)))

    def assembly(self, text: str) -> str:
        return str(self.machine.emit_assembly(self._module(text)))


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

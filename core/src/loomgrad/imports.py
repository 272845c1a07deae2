"""Names that load at their first use, and module paths that have no file."""

from __future__ import annotations

import importlib
import sys
import time
from collections.abc import Callable, Mapping
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

STARTED_NS = time.time_ns()
"""When loomgrad began to load. Source files that are older are those that this process runs."""

_TINYGRAD_PATHS = {
    "device": {"runtime.device": "Device is_dtype_supported"},
    "engine": {},
    "engine.jit": {"tensor.jit": "TinyJit"},
    "llm": {},
    "llm.gguf": {"formats.ggml": "ggml_data_to_tensor", "formats.gguf": "gguf_load"},
    "uop.ops": {
        "uop.args": "KernelInfo",
        "uop.graph": "UOp",
        "uop.opcodes": "Ops",
        "uop.pattern": "PatternMatcher UPat",
        "uop.rewrite": "RetryLater StopDescent graph_rewrite",
        "uop.simplify": "resolve",
    },
}
# The modules that pickles of format 1 name. `formats.migration` stands in for them all.
_FORMAT_1_PATHS = frozenset({
    "engine.buffer", "engine.lineage", "engine.replayer", "engine.shards", "engine.storage", "jit",
    "jit.arguments", "jit.margins", "jit.recording", "jit.results", "jit.tiny_jit", "records",
    "records.kernels", "records.steps", "tensor.copying", "tensor.random", "uop.node", "uop.op",
})  # fmt: skip


def lazy_names(module: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for `module`. `homes` has the names that each of the core's modules gives."""
    home_of = {name: home for home, names in homes.items() for name in names.split()}

    def load(name: str) -> Any:
        if name not in home_of:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(f"loomgrad.{home_of[name]}"), name)
        setattr(sys.modules[module], name, value)
        return value

    return load


class _Finder:
    """Serves the paths above to Python's import system."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        package, _dot, path = name.partition(".")
        is_ours = package == "loomgrad" and (path in _TINYGRAD_PATHS or path in _FORMAT_1_PATHS)
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        homes = _TINYGRAD_PATHS.get(module.__name__.removeprefix("loomgrad."))
        if homes is None:
            from loomgrad.formats.migration import FORMAT_1_NAMES

            vars(module).update(FORMAT_1_NAMES)
            return
        load, names = lazy_names(module.__name__, homes), " ".join(homes.values()).split()
        vars(module).update({name: load(name) for name in names}, __all__=sorted(names))


sys.meta_path.append(_Finder())

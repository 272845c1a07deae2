"""A lazy tensor library with tinygrad's interface, and a compiler behind it.

Its names load at their first use, so that the compiler can be imported without `Tensor`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from loomgrad import imports as _imports  # noqa: F401 (first, since it notes the time)
from loomgrad.dtype import dtypes
from loomgrad.imports import lazy_names
from loomgrad.plugin import trace as _trace  # noqa: F401 (it listens to rewrites)
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.runtime.device import Device, engine_lock
from loomgrad.settings import Context
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad import fft, linalg, nn
    from loomgrad.helpers import fetch, getenv
    from loomgrad.tensor import Tensor
    from loomgrad.tensor.autocasting import autocast
    from loomgrad.tensor.jit import TinyJit, function
    from loomgrad.tensor.loops import scan
    from loomgrad.tensor.transforms import checkpoint, jvp, vmap
else:
    _load = lazy_names(
        __name__,
        {
            "helpers": "fetch getenv",
            "tensor": "Tensor",
            "tensor.autocasting": "autocast",
            "tensor.jit": "TinyJit function",
            "tensor.loops": "scan",
            "tensor.transforms": "checkpoint jvp vmap",
        },
    )

    def __getattr__(name: str) -> Any:
        if name not in ("device", "fft", "helpers", "linalg", "nn", "tensor", "tile"):
            return _load(name)
        with engine_lock:  # a fork waits for it, or the child would find the import locked
            return importlib.import_module(f"loomgrad.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


Variable = UOp.variable

__all__ = [
    "Context",
    "Device",
    "GlobalCounters",
    "Tensor",
    "TinyJit",
    "UOp",
    "Variable",
    "autocast",
    "checkpoint",
    "dtypes",
    "fetch",
    "fft",
    "function",
    "getenv",
    "jvp",
    "linalg",
    "nn",
    "scan",
    "vmap",
]

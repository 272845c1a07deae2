"""A lazy tensor library with tinygrad's interface, and a compiler behind it."""

import importlib
from typing import TYPE_CHECKING, Any

from loomgrad.device import Device, engine_lock
from loomgrad.dtype import dtypes
from loomgrad.engine.counters import GlobalCounters
from loomgrad.helpers import fetch, getenv
from loomgrad.jit import TinyJit, function
from loomgrad.plugin import trace as _trace  # noqa: F401 (it listens to rewrites)
from loomgrad.settings import Context
from loomgrad.tensor import Tensor
from loomgrad.uop.node import UOp

if TYPE_CHECKING:
    from loomgrad import nn
else:

    def __getattr__(name: str) -> Any:
        """`nn` and its file formats load at their first use, which keeps this import quick."""
        if name != "nn":
            raise AttributeError(f"module 'loomgrad' has no attribute {name!r}")
        with engine_lock:  # a fork waits for it, or the child would find the import locked
            return importlib.import_module("loomgrad.nn")


Variable = UOp.variable

__all__ = [
    "Context",
    "Device",
    "GlobalCounters",
    "Tensor",
    "TinyJit",
    "UOp",
    "Variable",
    "dtypes",
    "fetch",
    "function",
    "getenv",
    "nn",
]

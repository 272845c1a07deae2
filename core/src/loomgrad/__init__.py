"""A lazy tensor library with tinygrad's interface, and a compiler behind it."""

from loomgrad import nn
from loomgrad.device import Device
from loomgrad.dtype import dtypes
from loomgrad.engine.counters import GlobalCounters
from loomgrad.helpers import fetch, getenv
from loomgrad.jit import TinyJit, function
from loomgrad.plugin import trace as _trace  # noqa: F401 (it listens to rewrites)
from loomgrad.settings import Context
from loomgrad.tensor import Tensor
from loomgrad.uop.node import UOp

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

"""tinygrad's import path for TinyJit."""

from loomgrad.jit import TinyJit

__all__ = ["TinyJit"]

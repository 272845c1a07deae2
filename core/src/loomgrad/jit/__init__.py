"""Records a function's kernels once, and replays them without running its Python."""

from loomgrad.jit.function import function
from loomgrad.jit.tiny_jit import TinyJit

__all__ = ["TinyJit", "function"]

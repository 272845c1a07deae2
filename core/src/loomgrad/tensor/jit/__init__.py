"""Records a function's kernels once, and replays them without running its Python."""

from loomgrad.tensor.jit.functions import function
from loomgrad.tensor.jit.tiny_jit import TinyJit

__all__ = ["TinyJit", "function"]

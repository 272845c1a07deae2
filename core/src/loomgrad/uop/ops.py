"""tinygrad's import path for nodes and rewriting."""

from loomgrad.uop.args import KernelInfo
from loomgrad.uop.node import UOp
from loomgrad.uop.op import Ops
from loomgrad.uop.pattern import PatternMatcher, UPat
from loomgrad.uop.rewrite import RetryLater, StopDescent, graph_rewrite

__all__ = [
    "KernelInfo", "Ops", "PatternMatcher", "RetryLater", "StopDescent", "UOp", "UPat",
    "graph_rewrite",
]  # fmt: skip

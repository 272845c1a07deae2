"""PyTorch under torch.compile."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.libraries import eager
from benchmarks.libraries.eager import download, upload, version, wait

__all__ = ["OPERATIONS", "download", "prepare", "upload", "version", "wait"]

# func.grad puts the forward and backward passes in one compiled graph.
OPERATIONS = eager.OPERATIONS | {
    "gradients": torch.func.grad(eager.loss, argnums=(1, 2)),
    "dropout_attention": torch.func.grad(eager.dropout_loss, argnums=(0, 1, 2)),
}


def prepare(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # or rows that share a function would pay for each other's guards
    return torch.compile(function, dynamic=False)

"""The rows, their inputs, and the weights that all libraries load."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.rows import FLOATS, Array

ONNX = {
    "minilm": "float32",
    "minilm_optimised": "optimised",
    "minilm_int8": "optimised, dynamic int8",
    "minilm_4bit": "optimised, 4-bit",
}
PEERS = {
    "gpt2": ["eager", "compile"],
    "resnet": ["eager", "compile"],
    "decode": ["transformers"],
    "prompt": ["transformers"],
    **{row: ["onnxruntime"] for row in ONNX},
}
PROMPT = list(range(100, 132))
LEARNING_RATE = {"gpt2": 1e-4, "resnet": 1e-3}

Step: TypeAlias = Callable[[], Any]
"""Runs once, waits for the device, and gives numbers that the libraries must agree on."""


@dataclass(frozen=True)
class Work:
    """`small` shrinks all but the downloaded weights, to check that the benchmark runs."""

    row: str
    device: str
    small: bool
    folder: Path

    @property
    def dtype(self) -> str:
        return str(FLOATS[self.device])

    @property
    def decodes(self) -> bool:
        return self.row == "decode"

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a batch; for decoding, the batch and the tokens that are generated."""
        shapes: dict[str, list[tuple[int, ...]]] = {
            "gpt2": [(2, 16), (2, 256), (8, 1024)],
            "resnet": [(4, 3, 32, 32), (16, 3, 224, 224), (128, 3, 224, 224)],
            "decode": [(1, 12), (1, 64), (1, 64)],
            "prompt": [(1, 24), (1, 512), (1, 2048)],
            **{row: [(1, 8), (8, 128), (8, 128)] for row in ONNX},
        }
        small, cpu, cuda = shapes[self.row]
        return small if self.small else cpu if self.device == "CPU" else cuda

    @property
    def title(self) -> str:
        decoder = "SmolLM2-135M" if self.device == "CPU" else "Llama 3.2 1B"
        name = {
            "gpt2": "GPT-2 small, AdamW step",
            "resnet": "ResNet-18, SGD step",
            "decode": f"{decoder} shapes, a token",
            "prompt": f"{decoder} shapes, a prompt",
            **{row: f"MiniLM from ONNX, {form}" for row, form in ONNX.items()},
        }[self.row]
        return f"{name}, {'×'.join(map(str, self.shape))}" + " (shrunk)" * self.small

    def batch(self) -> tuple[Array, Array]:
        """Inputs and their targets."""
        random = np.random.default_rng(0)
        if self.row == "resnet":
            images = random.standard_normal(self.shape, np.float32)
            return images, random.integers(1000, size=self.shape[0])
        return random.integers(1000, size=self.shape), random.integers(1000, size=self.shape)

    def prompts(self) -> Iterator[list[int]]:
        """Each starts unlike the last, so that none is found in a cache."""
        tokens = self.batch()[0][0, 1:].tolist()
        return ([first, *tokens] for first in itertools.cycle((1, 2)))

    def onnx_inputs(self) -> dict[str, Array]:
        tokens = self.batch()[0]
        ones = np.ones_like(tokens)
        return {"input_ids": tokens, "attention_mask": ones, "token_type_ids": 0 * ones}

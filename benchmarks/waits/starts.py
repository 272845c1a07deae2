"""Starts: a recurrent layer with a cold cache, and a language model with a warm one."""

from __future__ import annotations

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PEER = """
import sys, time, torch, transformers.models.llama.modeling_llama
from transformers import AutoModelForCausalLM, AutoTokenizer
begun = time.perf_counter()
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
given = tokenizer(sys.argv[2], return_tensors="pt")
tokens = model.generate(**given, max_new_tokens=8, do_sample=False)[0, -8:]
print(time.perf_counter() - begun, tokenizer.decode(tokens))
"""


def lstm_seconds(cache: Path) -> float:
    """Two gradient steps over 200 time steps. It needs a process of its own."""
    os.environ["LOOM_CACHE_DIR"] = str(cache)
    from loomgrad import Tensor, nn

    layer, random = nn.LSTM(64, 128), np.random.default_rng(0)
    weights = [each.requires_grad_() for each in nn.state.get_parameters(layer)]
    Tensor.realize(*weights)
    begun = time.perf_counter()
    for _ in range(2):
        output, _ = layer(Tensor(random.standard_normal((200, 16, 64), np.float32)))
        for each in weights:
            each.grad = None
        output.square().mean().backward()
        Tensor.realize(*[each.grad for each in weights if each.grad is not None])
    return time.perf_counter() - begun


def eight_tokens(prompt: str) -> tuple[float, float]:
    """The seconds of our whole process, and those of `transformers` after its imports."""
    options = ["--model", MODEL, "--prompt", prompt, "--max-tokens", "8", "--temperature", "0"]
    begun = time.perf_counter()
    ours = _output("-m", "loomgrad", "generate", *options)
    seconds = time.perf_counter() - begun
    theirs, _, text = _output("-c", _PEER, MODEL, prompt).partition(" ")
    if not ours.strip().endswith(text.strip()):
        raise ValueError(f"loomgrad wrote {ours!r}, and transformers {text!r}")
    return seconds, float(theirs)


def _output(*arguments: str) -> str:
    return subprocess.check_output(
        [sys.executable, *arguments], text=True, stderr=subprocess.DEVNULL
    )

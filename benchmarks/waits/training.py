"""Training steps in loomgrad or in eager PyTorch. Each needs a process of its own."""

from __future__ import annotations

import importlib
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "llama": {},
}
_RATE = 1e-8  # so that it does not matter that PyTorch rounds small 16-bit updates away


class Model(NamedTuple):
    title: str
    kind: str
    batch: int
    sizes: dict[str, Any]


SMALL = Model(
    "a small GPT",
    "gpt2",
    8,
    {
        "n_layer": 4,
        "n_embd": 256,
        "n_head": 4,
        "vocab_size": 4096,
        "bos_token_id": 0,
        "eos_token_id": 0,
    },
)
BERT = Model("BERT-base", "bert", 32, {})
LLAMA = Model(
    "Llama 1B",
    "llama",
    4,
    {
        "vocab_size": 128256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
    },
)


class Step(NamedTuple):
    seconds: float
    loss: float
    compiled: bool = False


_state: dict[str, Callable[..., Step]] = {}


def _peer_class(model: Model) -> Any:
    name = "AutoModelForMaskedLM" if model.kind == "bert" else "AutoModelForCausalLM"
    return getattr(importlib.import_module("transformers"), name)


def save_weights(model: Model, folder: Path, device: str, dtype: str) -> None:
    """Random ones. Dropout is off, so that the libraries' losses can be compared."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    config = transformers.AutoConfig.for_model(model.kind, **model.sizes, **_NO_DROPOUT[model.kind])
    torch.manual_seed(0)
    with torch.device(device.lower()):
        _peer_class(model).from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)


def start(mode: str, cache: Path, model: Model, folder: Path, device: str, dtype: str) -> None:
    """`mode` is "pytorch", or for loomgrad "jit", "fixed" (with `DYNAMIC=0`) or "plain"."""
    os.environ.update(LOOM_CACHE_DIR=str(cache), LOOM_DYNAMIC=str(int(mode != "fixed")))
    prepare = _pytorch if mode == "pytorch" else _loomgrad
    _state["step"] = prepare(mode, model, folder, device, dtype)


def step(model: Model, length: int) -> Step:
    """On a padded batch. The time includes copying it in, and reading the loss."""
    random = np.random.default_rng(length)
    tokens, labels = random.integers(1, 1000, (2, model.batch, length), np.int32)
    is_token = np.arange(length) < random.integers(length // 2, length + 1, (model.batch, 1))
    batch = [tokens, np.where(is_token, labels, -100).astype(np.int32), is_token.astype(np.int32)]
    return _state["step"](*batch[: 3 if model.kind == "bert" else 2])


def _pytorch(_: str, model: Model, folder: Path, device: str, dtype: str) -> Callable[..., Step]:
    torch = importlib.import_module("torch")
    if device == "CUDA":  # cuDNN's attention plans anew for each length
        torch.backends.cuda.enable_cudnn_sdp(False)
    network = _peer_class(model).from_pretrained(folder, dtype="auto").to(device.lower()).train()
    network.config.use_cache = False
    optimizer = torch.optim.AdamW(network.parameters(), _RATE, fused=True)

    def run(*arrays: Any) -> Step:
        begun = time.perf_counter()
        tokens, labels, *mask = (
            torch.from_numpy(each).to(network.device).long() for each in arrays
        )
        logits = network(tokens, attention_mask=mask[0] if mask else None).logits.float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        value = loss.item()
        return Step(time.perf_counter() - begun, value)

    return run


def _loomgrad(mode: str, model: Model, folder: Path, _: str, dtype: str) -> Callable[..., Step]:
    from loomgrad import Tensor, TinyJit, nn
    from loomgrad_models.bert import MaskedBert
    from loomgrad_models.language import GPT2, Llama

    kind: Any = {"gpt2": GPT2, "bert": MaskedBert, "llama": Llama}[model.kind]
    network = kind.from_pretrained(folder, dtype)
    optimizer = nn.optim.AdamW(nn.state.get_parameters(network), _RATE)

    @Tensor.train()
    def train(tokens: Tensor, labels: Tensor, *mask: Tensor) -> Tensor:
        logits = network(tokens, *mask).float()
        loss: Tensor = logits.flatten(0, 1).cross_entropy(labels.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    function, cache = (
        train if mode == "plain" else TinyJit(train),
        Path(os.environ["LOOM_CACHE_DIR"]),
    )

    def run(*arrays: Any) -> Step:
        stored, begun = sum(1 for _ in cache.rglob("*")), time.perf_counter()
        value = function(*map(Tensor, arrays)).item()
        seconds = time.perf_counter() - begun
        return Step(seconds, value, sum(1 for _ in cache.rglob("*")) > stored)

    return run

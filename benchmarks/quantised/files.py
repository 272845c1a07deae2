"""The float16 GGUF files that llama.cpp's own quantiser starts from."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

from benchmarks.rows import Array

PUBLISHED, RANDOM = "SmolLM2-135M", "Llama-1B-shapes"
_HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ONE_BILLION = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
_ONE_BILLION |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def save(model: str, path: Path) -> None:
    config, tokenizer = (
        json.loads(Path(hf_hub_download(_HUB_NAME, name)).read_text("utf-8"))
        for name in ("config.json", "tokenizer.json")
    )
    config |= _ONE_BILLION if model == RANDOM else {}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    known = tokenizer["model"]["vocab"]
    unused = [f"<unused{number}>" for number in range(len(known), config["vocab_size"])]
    writer.add_token_list(sorted(known, key=known.get) + unused)
    writer.add_token_merges(tokenizer["model"]["merges"])
    for name, weight in (_random if model == RANDOM else _published)(config):
        writer.add_tensor(name, weight.astype("f2" if weight.ndim == 2 else "f4", copy=False))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _published(config: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(hf_hub_download(_HUB_NAME, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # GGUF has rotated channels side by side
            halves = weight.reshape(-1, 2, head_width // 2, weight.shape[-1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        yield str(names.get_name(name, (".weight",))), weight


def _random(config: dict[str, Any]) -> Iterator[tuple[str, Array]]:
    width, hidden = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    values = np.random.default_rng(0).normal(0, 0.02, 1 << 20).astype("f2")
    matrices = {"attn_q": (width, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices |= {"attn_output": (width, width), "ffn_down": (width, hidden)}
    matrices |= {"ffn_gate": (hidden, width), "ffn_up": (hidden, width)}
    yield "token_embd.weight", np.resize(values, (config["vocab_size"], width))
    yield "output_norm.weight", np.ones(width)
    for block in (f"blk.{number}" for number in range(config["num_hidden_layers"])):
        yield from ((f"{block}.{name}_norm.weight", np.ones(width)) for name in ("attn", "ffn"))
        yield from ((f"{block}.{x}.weight", np.resize(values, y)) for x, y in matrices.items())

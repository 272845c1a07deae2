"""The quantised rows in llama.cpp, and the GGUF file that it and loomgrad both load."""

from __future__ import annotations

import json
import statistics
import subprocess
from pathlib import Path

from benchmarks.end_to_end.work import PROMPT, Work

PROGRAM = "llama-bench"
_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def save_gguf(work: Work) -> None:
    """SmolLM2-135M, with every matrix in the row's format."""
    import gguf
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    config, tokenizer = (
        json.loads(Path(hf_hub_download(_MODEL, name)).read_text("utf-8"))
        for name in ("config.json", "tokenizer.json")
    )
    writer = gguf.GGUFWriter(work.gguf, "llama")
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
    vocabulary = tokenizer["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_merges(tokenizer["model"]["merges"])

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    head_width = config["hidden_size"] // config["num_attention_heads"]
    for name, weight in load_file(hf_hub_download(_MODEL, "model.safetensors")).items():
        if "q_proj" in name or "k_proj" in name:  # GGUF has rotated channels side by side
            halves = weight.reshape(-1, 2, head_width // 2, weight.shape[-1])
            weight = halves.swapaxes(1, 2).reshape(weight.shape)
        kind = gguf.GGMLQuantizationType[work.row.upper() if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.astype("float32"), kind)
        writer.add_tensor(str(names.get_name(name, (".weight",))), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def start() -> None:
    """Its program loads nothing in this process."""


def seconds_a_token(work: Work) -> float:
    """As llama.cpp's own benchmark times it, which leaves out choosing the token."""
    tokens = work.shape[1]
    options = {"model": work.gguf, "n-prompt": 0, "n-depth": len(PROMPT), "n-gen": tokens}
    options |= {"n-gpu-layers": 0, "repetitions": 3, "output": "json"}
    command = [PROGRAM, *(str(part) for key in options for part in (f"--{key}", options[key]))]
    (report,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return float(statistics.median(report["samples_ns"]) / tokens / 1e9)

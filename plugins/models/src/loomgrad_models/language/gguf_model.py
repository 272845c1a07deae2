"""The Llama family from GGUF files. Matrices stay packed, and the products decode them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import msgspec

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad.helpers import get_child
from loomgrad.nn.gguf import Packed, gguf_load_packed
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language.gguf_vocabulary import vocabulary_of
from loomgrad_models.language.llama import Llama, LlamaConfig
from loomgrad_models.language.vocabulary import Vocabulary
from loomgrad_models.pretrained import Renames, check_shapes, renamed

_RENAMES: Renames = {
    r"^embed_tokens": "token_embd",
    r"^blocks": "blk",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
}


class PackedLinear:
    """Stands in for `nn.Linear`. No decoded weight is kept, so each use can fuse its own."""

    def __init__(self, packed: Packed, dtype: DTypeLike, bias: Tensor | None = None) -> None:
        self.packed, self.dtype, self.bias = packed, dtype, bias

    @property
    def weight(self) -> Tensor:
        return self.packed.decode().cast(self.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.T, self.bias)


class PackedEmbedding(PackedLinear):
    def __call__(self, x: Tensor) -> Tensor:
        return replace(self.packed, data=self.packed.data[x]).decode().cast(self.dtype)


def load_gguf(path: str, dtype: DTypeLike, devices: Sequence[str]) -> tuple[Llama, Vocabulary]:
    metadata, stored = gguf_load_packed(path)
    try:
        config, vocabulary = _config(path, metadata, stored), vocabulary_of(path, metadata)
    except KeyError as error:
        raise ModelError(f"{path} lacks {error.args[0]}") from None
    except msgspec.ValidationError as error:
        raise ModelError(f"cannot use {path}: {summary(error)}") from error
    model = Llama(config).shard_(devices) if devices else Llama(config)
    tensors = nn.state.get_state_dict(model)
    names = {place: renamed(place, _RENAMES) for place in tensors}
    shapes = {name: each.shape for name, each in stored.items()}
    check_shapes(path, shapes, {names[place]: tensors[place] for place in tensors})
    for place, target in tensors.items():
        packed = stored[names[place]]
        data = packed.data
        if config.model_type == "llama" and (".q_proj" in place or ".k_proj" in place):
            # The file puts each pair of channels that is rotated together side by side.
            pairs = data.unflatten(0, (-1, config.head_width // 2, 2))
            data = pairs.transpose(1, 2).flatten(0, 2)
        blocks = packed.shape[-1] // (packed.format.block_elements if packed.format else 1)
        cuts_blocks = devices and target.uop.axis == target.ndim - 1 and blocks % len(devices)
        data = data.shard(devices) if cuts_blocks else data.shard_like(target)
        packed = replace(packed, data=data.realize())
        if target.ndim == 1:
            target.replace(packed.decode().cast(dtype)).realize()
        else:
            _install(model, place.removesuffix(".weight"), packed, dtype)
    return model, vocabulary


def _install(model: Llama, place: str, packed: Packed, dtype: DTypeLike) -> None:
    above, _, name = place.rpartition(".")
    owner = get_child(model, above) if above else model
    old = getattr(owner, name)
    if isinstance(old, nn.Embedding):
        setattr(owner, name, PackedEmbedding(packed, dtype))
    else:
        setattr(owner, name, PackedLinear(packed, dtype, old.bias))


def _config(path: str, metadata: Mapping[str, Any], stored: Mapping[str, Packed]) -> LlamaConfig:
    family = metadata["general.architecture"]
    if family not in ("llama", "qwen2"):
        raise ModelError(f"{path} has the architecture {family!r}; GGUF files need llama or qwen2")
    if metadata.get("split.count", 1) > 1:
        raise ModelError(f"{path} is one part of a split model: merge the parts first")
    scaling = metadata.get(f"{family}.rope.scaling.type", "linear")
    older_factor = metadata.get(f"{family}.rope.scale_linear")
    factor = metadata.get(f"{family}.rope.scaling.factor", older_factor)
    divisors = (
        stored["rope_freqs.weight"].decode().tolist() if "rope_freqs.weight" in stored else []
    )
    fields = {
        "model_type": family,
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "hidden_size": metadata[f"{family}.embedding_length"],
        "intermediate_size": metadata[f"{family}.feed_forward_length"],
        "num_hidden_layers": metadata[f"{family}.block_count"],
        "num_attention_heads": metadata[f"{family}.attention.head_count"],
        "num_key_value_heads": metadata.get(f"{family}.attention.head_count_kv"),
        "head_dim": metadata.get(f"{family}.attention.key_length"),
        "max_position_embeddings": metadata[f"{family}.context_length"],
        "rms_norm_eps": metadata[f"{family}.attention.layer_norm_rms_epsilon"],
        "attention_bias": "blk.0.attn_output.bias" in stored,
        "mlp_bias": "blk.0.ffn_up.bias" in stored,
        "tie_word_embeddings": "output.weight" not in stored,
        "rope_parameters": {
            "rope_type": "default" if scaling == "none" else scaling,
            "rope_theta": metadata.get(f"{family}.rope.freq_base"),
            "factor": factor or 1.0,
            "divisors": divisors,
        },
    }
    config = msgspec.convert(fields, LlamaConfig)
    rotated = 2 * len(divisors) or metadata.get(f"{family}.rope.dimension_count", config.head_width)
    if rotated != config.head_width:
        raise ModelError(
            f"{path} rotates {rotated} channels of heads that have {config.head_width}"
        )
    return config

"""The Llama family from GGUF files. Matrices stay packed, and the products decode them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import msgspec

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad.helpers import get_child
from loomgrad.nn.gguf import Packed, gguf_load_packed
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.config import Config, One
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language.gguf_vocabulary import keys_under, vocabulary_of
from loomgrad_models.language.llama import Llama, LlamaConfig
from loomgrad_models.language.vocabulary import Vocabulary
from loomgrad_models.packed_layers import install_packed
from loomgrad_models.pretrained import Renames, renamed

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


class _Settings(Config, frozen=True):
    """The keys under the name of the architecture."""

    _harmless = (
        r"vocab_size|tensor_data_layout|pooling_type|attention\.value_length"
        r"|rope\.scaling\.(finetuned|original_context_length)"
    )

    embedding_length: int
    feed_forward_length: int
    block_count: int
    context_length: int
    heads: int = msgspec.field(name="attention.head_count")
    eps: float = msgspec.field(name="attention.layer_norm_rms_epsilon")
    key_heads: int | None = msgspec.field(name="attention.head_count_kv", default=None)
    head_width: int | None = msgspec.field(name="attention.key_length", default=None)
    window: int | None = msgspec.field(name="attention.sliding_window", default=None)
    causal: Literal[True] = msgspec.field(name="attention.causal", default=True)
    rotated: int | None = msgspec.field(name="rope.dimension_count", default=None)
    theta: float | None = msgspec.field(name="rope.freq_base", default=None)
    scaling: str = msgspec.field(name="rope.scaling.type", default="linear")
    factor: float | None = msgspec.field(name="rope.scaling.factor", default=None)
    older_factor: float | None = msgspec.field(name="rope.scale_linear", default=None)
    attention_factor: One = msgspec.field(name="rope.scaling.attn_factor", default=1.0)


def load_gguf(path: str, dtype: DTypeLike, devices: Sequence[str]) -> tuple[Llama, Vocabulary]:
    metadata, stored = gguf_load_packed(path)
    checkpoint = Checkpoint(path, stored.items())
    try:
        config = _config(metadata, checkpoint)
    except KeyError as error:
        raise ModelError(f"{path} lacks {error.args[0]}") from None
    except ValueError as error:
        raise ModelError(f"cannot use {path}: {summary(error)}") from error
    vocabulary, model = vocabulary_of(path, metadata), Llama(config)
    _add_biases(model, checkpoint)
    tensors = nn.state.get_state_dict(model.shard_(devices) if devices else model)
    names = {place: renamed(place, _RENAMES) for place in tensors}
    weights = {place: checkpoint.take(name) for place, name in names.items()}
    checkpoint.finish()
    for place, target in tensors.items():
        packed = weights[place]
        checkpoint.check_shape(names[place], packed.shape, target.shape)
        data = packed.data
        if config.model_type == "llama" and (".q_proj" in place or ".k_proj" in place):
            # The file puts each pair of channels that is rotated together side by side.
            pairs = data.unflatten(0, (-1, config.head_width // 2, 2))
            data = pairs.transpose(1, 2).flatten(0, 2)
        blocks = packed.shape[-1] // (packed.format.block_elements if packed.format else 1)
        cuts_blocks = devices and target.uop.axis == target.ndim - 1 and blocks % len(devices)
        data = data.shard(devices) if cuts_blocks else data.shard_like(target)
        packed = Packed(data.realize(), packed.format)
        if target.ndim == 1:
            target.replace(packed.decode().cast(dtype)).realize()
        else:
            install_packed(model, place.removesuffix(".weight"), packed, dtype)
    return model, vocabulary


def _add_biases(model: Llama, checkpoint: Checkpoint[Packed]) -> None:
    """No setting says which layers have a bias: any in a block may."""
    for place, weight in nn.state.get_state_dict(model.blocks, "blocks.").items():
        layer = place.removesuffix(".weight")
        if weight.ndim == 2 and renamed(f"{layer}.bias", _RENAMES) in checkpoint.left:
            get_child(model, layer).bias = Tensor.zeros(len(weight))


def _config(metadata: Mapping[str, Any], checkpoint: Checkpoint[Packed]) -> LlamaConfig:
    family = metadata["general.architecture"]
    if family not in ("llama", "qwen2"):
        raise ValueError(f"it has the architecture {family!r}; GGUF files need llama or qwen2")
    if metadata.get("split.count", 1) not in (0, 1):
        raise ValueError("it is one part of a split model: merge the parts first")
    stored = _Settings._parse(keys_under(f"{family}.", metadata))
    has_divisors = "rope_freqs.weight" in checkpoint.left
    divisors = checkpoint.take("rope_freqs.weight").decode().tolist() if has_divisors else []
    fields = {
        "model_type": family,
        "vocab_size": len(metadata["tokenizer.ggml.tokens"]),
        "hidden_size": stored.embedding_length,
        "intermediate_size": stored.feed_forward_length,
        "num_hidden_layers": stored.block_count,
        "num_attention_heads": stored.heads,
        "num_key_value_heads": stored.key_heads,
        "head_dim": stored.head_width,
        "max_position_embeddings": stored.context_length,
        "sliding_window": stored.window,
        "rms_norm_eps": stored.eps,
        "tie_word_embeddings": "output.weight" not in checkpoint.left,
        "rope_parameters": {
            "rope_type": "default" if stored.scaling == "none" else stored.scaling,
            "rope_theta": stored.theta,
            "factor": stored.factor or stored.older_factor or 1.0,
            "divisors": divisors,
        },
    }
    config = msgspec.convert(fields, LlamaConfig)
    for rotated in (stored.rotated, 2 * len(divisors)):
        if rotated and rotated != config.head_width:
            raise ValueError(
                f"it rotates {rotated} channels of heads that have {config.head_width}"
            )
    return config

"""Decoders from GGUF files. Matrices stay packed, and the products decode them."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad.helpers import get_child
from loomgrad.nn.gguf import Packed, gguf_load_packed
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language.attention import CentredNorm
from loomgrad_models.language.generation_settings import GenerationSettings
from loomgrad_models.language.gguf_config import config_of
from loomgrad_models.language.gguf_vocabulary import keys_under, vocabulary_of
from loomgrad_models.language.llama import Llama
from loomgrad_models.language.llama_config import LlamaConfig
from loomgrad_models.language.vocabulary import Vocabulary
from loomgrad_models.packed_layers import install_packed, is_matrix
from loomgrad_models.pretrained import Renames, cast_for, renamed

_RENAMES: Renames = {
    r"^embed_tokens": "token_embd",
    r"^blocks": "blk",
    r"^norm": "output_norm",
    r"^lm_head": "output",
    r"input_layernorm": "attn_norm",
    r"(post_attention|pre_feedforward)_layernorm": "ffn_norm",
    r"post_feedforward_layernorm": "post_ffw_norm",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.sinks": "attn_sinks.weight",
    r"self_attn\.(\w+)_proj(_with)?": r"attn_\1",
    r"self_attn\.(\w+?)_(layer)?norm": r"attn_\1_norm",
    r"mlp\.(gate_)?(gate|up|down)_proj": r"ffn_\2",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.experts\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.shared_expert_gate": "ffn_gate_inp_shexp",
    r"linear_attn\.": "ssm_",
    r"ssm_in_proj_qkv": "attn_qkv",
    r"ssm_in_proj_z": "attn_gate",
    r"ssm_in_proj_a": "ssm_alpha",
    r"ssm_in_proj_b": "ssm_beta",
    r"ssm_out_proj": "ssm_out",
    r"ssm_A_log": "ssm_a",
    r"ssm_dt_bias": "ssm_dt.bias",
}
_PAIRED = "llama", "mixtral", "granite"  # these put channels that turn together side by side
_SAMPLING = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def load_gguf(path: str, dtype: DTypeLike, devices: Sequence[str]) -> tuple[Llama, Vocabulary]:
    metadata, checkpoint = _read_parts(path)
    try:
        model = Llama(config := config_of(metadata, checkpoint))
    except KeyError as error:
        raise ModelError(f"{path} lacks {error.args[0]}") from None
    except (ArithmeticError, ValueError) as error:
        raise ModelError(f"cannot use {path}: {summary(error)}") from error
    vocabulary, sampling = vocabulary_of(path, metadata), keys_under("general.sampling.", metadata)
    sampling = {_SAMPLING.get(key, key): value for key, value in sampling.items()}
    model.generation_settings = GenerationSettings.parse(sampling, path)
    _add_biases(model, checkpoint)
    tensors = nn.state.get_state_dict(model.shard_(devices) if devices else model)
    names = {place: _name_of(place, config) for place in tensors}
    weights = {place: _take(checkpoint, names[place], tensors[place], config) for place in names}
    checkpoint.finish()
    for place, target in tensors.items():
        packed, layer = weights.pop(place), place.rpartition(".")[0]
        data = packed.data
        if config.model_type in _PAIRED and (".q_proj" in place or ".k_proj" in place):
            pairs = data.unflatten(0, (-1, config.head_width // 2, 2))
            data = pairs.transpose(1, 2).flatten(0, 2)
        blocks = packed.shape[-1] // (packed.format.block_elements if packed.format else 1)
        cuts_blocks = devices and target.uop.axis == target.ndim - 1 and blocks % len(devices)
        data = data.shard(devices) if cuts_blocks else data.shard_like(target)
        packed = Packed(data.realize(), packed.format)
        if is_matrix(model, place):
            install_packed(model, layer, packed, dtype)
            continue
        value, owner = packed.decode(), get_child(model, layer)
        if isinstance(owner, CentredNorm):
            value = value.float() - 1
        elif place.endswith(".A_log"):
            value, owner.is_tiled = (-value.float()).log(), owner.heads > owner.key_heads
        target.replace(cast_for(place, value, dtype)).realize()
    return model, vocabulary


def _read_parts(path: str) -> tuple[Mapping[str, Any], Checkpoint[Packed]]:
    """A split model may be named by any of its parts. The first has the settings."""
    metadata, stored = gguf_load_packed(path)
    if (count := metadata.get("split.count", 1)) in (0, 1):
        return metadata, Checkpoint(path, stored.items())
    found = re.fullmatch(r"(?is)(.*-)\d{5}(-of-(\d{5})\.gguf)", path)
    if not found or int(found[3]) != count:
        raise ModelError(f"{path} is one of {count} parts, but not named NAME-00001-of-0000N.gguf")
    parts = []
    for number in range(int(found[3])):
        if not os.path.isfile(part := f"{found[1]}{number + 1:05}{found[2]}"):
            raise ModelError(f"{part} is missing, which is a part of {path}")
        parts.append(gguf_load_packed(part))
        if (stated := parts[-1][0].get("split.no")) != number:
            raise ModelError(f"{part} has a split.no of {stated}, not {number}")
    return parts[0][0], Checkpoint(path, (each for _, part in parts for each in part.items()))


def _name_of(place: str, config: LlamaConfig) -> str:
    family = config.family
    if family.output_norms or family.sinks or family.output_gate:
        place = place.replace("post_attention_layernorm", "post_attention_norm")
    return renamed(place, _RENAMES)


def _take(checkpoint: Checkpoint[Packed], name: str, target: Tensor, config: LlamaConfig) -> Packed:
    """The tensor in the shape of `target`."""
    if name.endswith("attn_kv_b.weight") and name not in checkpoint.left:
        heads, rank, parts = config.num_attention_heads, target.shape[1], []
        for part, shape in ("k", (rank, config.qk_nope_head_dim)), ("v", (config.v_head_dim, rank)):
            packed = checkpoint.take(own := name.replace("_kv_b", f"_{part}_b"))
            checkpoint.check_shape(own, packed.shape, (heads, *shape))
            parts.append(packed.decode().to(None))
        return Packed(parts[0].transpose(1, 2).cat(parts[1], dim=1).flatten(0, 1).contiguous())
    joined = name.replace("_gate_exps.weight", "_gate_up_exps.weight")
    if name not in checkpoint.left and joined in checkpoint.left:
        both, (count, hidden, width) = checkpoint.take(joined), target.shape
        checkpoint.check_shape(joined, both.shape, (count, 2 * hidden, width))
        for part, half in zip(("_gate", "_up"), both.data.to(None).chunk(2, 1), strict=True):
            checkpoint.left[joined.replace("_gate_up", part)] = Packed(half, both.format)
    packed = checkpoint.take(name)
    if len(packed.shape) < target.ndim and target.shape[-2] == 1:  # files drop such an axis
        packed = Packed(packed.data.unsqueeze(-2), packed.format)
    checkpoint.check_shape(name, packed.shape, target.shape)
    return packed


def _add_biases(model: Llama, checkpoint: Checkpoint[Packed]) -> None:
    """No setting says which layers have a bias: any in a block may, if it is applied whole."""
    kind: Any = nn.Linear
    layers: dict[str, Any] = nn.state.get_state_dict(model.blocks, "blocks.", kind)
    for place, layer in layers.items():
        if renamed(f"{place}.bias", _RENAMES) in checkpoint.left and "kv_b_proj" not in place:
            layer.bias = Tensor.zeros(len(layer.weight))

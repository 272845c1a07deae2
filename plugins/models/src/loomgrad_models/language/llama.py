"""One decoder for Llama and the families that grew out of it, which `families.py` lists."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from loomgrad import Tensor, nn
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.errors import ModelError
from loomgrad_models.language.attention import (
    GatedDeltaNet,
    GroupedQueryAttention,
    LatentAttention,
    norm_of,
)
from loomgrad_models.language.caches import CacheNeed, LayerCache, Placement
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.language.expert_files import STACKED, stored_experts, take_experts
from loomgrad_models.language.families import FULL, LINEAR, SLIDING
from loomgrad_models.language.feed_forward import GatedFeedForward, MixtureOfExperts
from loomgrad_models.language.llama_config import LlamaConfig, text_settings
from loomgrad_models.language.rotary import RopeConfig, Rotation
from loomgrad_models.layers import embedded
from loomgrad_models.pretrained import Renames, renamed
from loomgrad_models.quantization import Quantization, Stored

# The first of each pair of layers is split on its outputs and the second on its inputs, so that
# heads and hidden units stay on their device, and a block needs two all-reduces.
_SPLIT_AXES = {r"(q|k|v|gate|up)_proj|embed_tokens|lm_head": 0, r"(o|down)_proj\.weight": 1}
_GUESSING_LAYERS = "num_nextn_predict_layers", "num_mtp_layers"
_INDIVISIBLE = r"experts|linear_attn|kv_b_proj|qkv_proj|gate_up_proj"


class Block:
    def __init__(self, config: LlamaConfig, layer: int, kind: str, rotate: Rotation) -> None:
        self.dropout, self.gain = config.resid_pdrop, config.residual_multiplier
        self.input_layernorm, self.linear_attn = norm_of(config), None
        self.self_attn: GroupedQueryAttention | LatentAttention
        if kind == LINEAR:
            self.linear_attn = GatedDeltaNet(config)
        elif config.kv_lora_rank:
            self.self_attn = LatentAttention(config, rotate, config.kv_lora_rank)
        else:
            window = config.sliding_window if kind == SLIDING else None
            self.self_attn = GroupedQueryAttention(config, rotate, window)
        self.need: CacheNeed = (self.linear_attn or self.self_attn).need
        self.post_attention_layernorm = norm_of(config)
        self.mlp: MixtureOfExperts | GatedFeedForward
        if config.has_experts(layer):
            self.mlp = MixtureOfExperts(config)
        else:
            self.mlp = GatedFeedForward(config, config.intermediate_size)
        self.has_output_norms = config.family.output_norms
        if self.has_output_norms:
            self.pre_feedforward_layernorm = norm_of(config)
            self.post_feedforward_layernorm = norm_of(config)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        mixed = (self.linear_attn or self.self_attn)(self.input_layernorm(x), at, cache)
        if self.has_output_norms:
            x = x + self.post_attention_layernorm(mixed)
            return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        x = x + _scaled(mixed.dropout(self.dropout), self.gain)
        y = self.mlp(self.post_attention_layernorm(x))
        return x + _scaled(y.dropout(self.dropout), self.gain)


def _scaled(x: Tensor, by: float) -> Tensor:
    return x if by == 1 else x * by


class Llama(Decoder):
    config_type = LlamaConfig
    config: LlamaConfig
    renames: ClassVar[Renames] = {r"^blocks": "layers", r"^(?!lm_head)": "model."}
    _older_names: ClassVar[Renames] = {r"^language_model\.": "", r"^model\.language_model": "model"}
    _ties: ClassVar[Mapping[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: LlamaConfig) -> None:
        width, tied, self.config = config.hidden_size, config.tie_word_embeddings, config
        rope, rotated, context = config.rope, config.rotated_width, config.max_position_embeddings
        rotations = {FULL: rope.rotation(rotated, config.rope_theta, context)}
        if config.rope_local_base_freq:
            rotations[SLIDING] = RopeConfig().rotation(
                rotated, config.rope_local_base_freq, context
            )
        if rope.kind == "longrope":  # in a longer text, all the cached keys would turn otherwise
            context = min(context, rope.original_max_position_embeddings)
        self.context_length, self.vocabulary_size = context, config.vocab_size
        self.padding = config.pad_token_id and config.pad_token_id % config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.blocks = blocks = [
            Block(config, layer, kind, rotations.get(kind, rotations[FULL]))
            for layer, kind in enumerate(config.layer_kinds)
        ]
        self.cache_needs = [each.need for each in blocks]
        self.norm = norm_of(config)
        self.lm_head = None if tied else nn.Linear(width, config.vocab_size, bias=False)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        config = self.config
        gain = (
            config.hidden_size**0.5 if config.family.output_norms else config.embedding_multiplier
        )
        return _scaled(embedded(self.embed_tokens, tokens, self.padding), gain)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.norm(hidden) @ (self.lm_head or self.embed_tokens).weight.T
        if cap := self.config.final_logit_softcapping:
            return (logits / cap).tanh() * cap
        return _scaled(logits, 1 / self.config.logits_scaling)

    def shard_(self, devices: Sequence[str]) -> Self:
        weights, key_heads = nn.state.get_state_dict(self), self.config.key_heads
        if found := re.search(_INDIVISIBLE, " ".join(weights)):
            raise ModelError(f"a model with {found[0]} cannot be divided among devices")
        if key_heads % len(devices):
            raise ModelError(
                f"the model's {key_heads} heads of keys and values cannot be divided among"
                f" {len(devices)} devices"
            )
        for name, weight in weights.items():
            axis = next((axis for each, axis in _SPLIT_AXES.items() if re.search(each, name)), None)
            is_uneven = axis is not None and weight.shape[axis] % len(devices)
            weight.shard_(devices, None if is_uneven else axis)
        return self

    def _stored_name(self, path: str) -> str:
        return renamed(super()._stored_name(path), self.config.family.renames)

    def _take(
        self, checkpoint: Checkpoint[Tensor], name: str, quantization: Quantization | None
    ) -> Stored:
        if STACKED.fullmatch(name):
            return take_experts(checkpoint, name, quantization, self.config)
        return super()._take(checkpoint, name, quantization)

    def _unused(self) -> str:
        """Also what sees images, and the layers that guess further tokens."""
        unused = rf"{self._harmless}|(model\.)?(vision_tower|multi_modal_projector|visual|mtp)\..*"
        if any(map((self._stored_settings or {}).get, _GUESSING_LAYERS)):
            unused += rf"|model\.layers\.{len(self.blocks)}\..*"
        return unused

    @property
    def _architecture(self) -> str:
        return f"{self.config.family.name}ForCausalLM"

    def _saved_tensors(self) -> dict[str, Tensor]:
        return dict(stored_experts(super()._saved_tensors(), self.config))

    def _own_settings(self) -> dict[str, Any]:
        if self._stored_settings is not None:
            settings = text_settings(super()._own_settings())
            return {key: value for key, value in settings.items() if key != "auto_map"}
        self._check_biases()
        if any(getattr(getattr(each, "linear_attn", None), "is_tiled", 0) for each in self.blocks):
            raise ModelError("transformers has no setting for a GGUF file's order of linear heads")
        return self.config.saved()

    def _check_biases(self) -> None:
        """Any layer of a GGUF file may have one, which no configuration can say."""
        config, names = self.config, nn.state.get_state_dict(self.blocks)
        stated = {"[qkv]_proj": config.family.qkv_bias, "self_attn": config.attention_bias}
        stated["mlp"] = config.mlp_bias or config.family.clamped_experts
        allowed = "|".join(pattern for pattern, is_stated in stated.items() if is_stated)
        for name in names:
            if name.endswith(".bias") and not (allowed and re.search(allowed, name)):
                raise ModelError(f"transformers' configuration cannot describe blocks.{name}")

"""The Llama family: Llama 2 and 3, SmolLM2 and Qwen2."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Self

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Depth, One, Positive, Probability, TransformersConfig
from loomgrad_models.errors import ModelError
from loomgrad_models.language.caches import KeysAndValues, LayerCache, Placement, Scoring
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.language.rotary import RopeConfig, rotation
from loomgrad_models.layers import (
    check_heads,
    embedded,
    join_heads,
    split_heads,
)
from loomgrad_models.pretrained import Renames

# The first of each pair of layers is split on its outputs and the second on its inputs, so that
# heads and hidden units stay on their device, and a block needs two all-reduces.
_SPLIT_AXES = {r"(q|k|v|gate|up)_proj|embed_tokens|lm_head": 0, r"(o|down)_proj\.weight": 1}


class LlamaConfig(TransformersConfig, frozen=True):
    _harmless = "max_window_layers"

    model_type: Literal["llama", "qwen2"] = "llama"
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: float = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_parameters: RopeConfig | None = None
    rope_scaling: RopeConfig | None = None  # the older name of rope_parameters
    hidden_act: Literal["silu"] = "silu"
    use_sliding_window: Literal[False] = False
    sliding_window: int | None = None
    layer_types: tuple[Literal["full_attention"], ...] | None = None
    is_causal: Literal[True] = True
    partial_rotary_factor: One = 1.0
    attention_dropout: Probability = 0.0
    pad_token_id: int | None = None

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("model_type") == "qwen2":  # whose window needs use_sliding_window
            settings = {"max_position_embeddings": 32768} | settings | {"sliding_window": None}
        key = "original_max_position_embeddings"
        outer = {key: settings.pop(key)} if key in settings else {}
        for name in ("rope_parameters", "rope_scaling"):
            if (rope := settings.pop(name, None)) and isinstance(rope, dict):
                rope = {key: settings.get("max_position_embeddings", 2048)} | rope | outer
            settings[name] = rope or None
        return settings

    def __post_init__(self) -> None:
        if 0 < (self.sliding_window or 0) < self.max_position_embeddings:
            raise ValueError(f"a sliding_window of {self.sliding_window} tokens is not supported")
        check_heads(self.num_attention_heads, self.key_heads)
        if self.head_width not in range(2, 1 << 16, 2):
            raise ValueError(f"a head's width must be even and under 65,536, not {self.head_width}")

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads


class GroupedQueryAttention:
    """Attention in which several query heads share one head of keys and values."""

    def __init__(self, config: LlamaConfig, rotate: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.heads, self.key_heads = config.num_attention_heads, config.key_heads
        self.rotate, self.dropout = rotate, config.attention_dropout
        width, head = config.hidden_size, config.head_width
        bias = config.attention_bias or config.model_type == "qwen2"
        self.q_proj = nn.Linear(width, self.heads * head, bias)
        self.k_proj = nn.Linear(width, self.key_heads * head, bias)
        self.v_proj = nn.Linear(width, self.key_heads * head, bias)
        self.o_proj = nn.Linear(self.heads * head, width, config.attention_bias)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        queries = self.rotate(split_heads(self.q_proj(x), self.heads), at.positions)
        keys = self.rotate(split_heads(self.k_proj(x), self.key_heads), at.positions)
        values = split_heads(self.v_proj(x), self.key_heads)
        mixed = cache.attend(queries, keys, values, at, Scoring(dropout=self.dropout))
        return self.o_proj(join_heads(mixed))


class GatedFeedForward:
    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        self.gate_proj = nn.Linear(width, hidden, bias)
        self.up_proj = nn.Linear(width, hidden, bias)
        self.down_proj = nn.Linear(hidden, width, bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_proj(x).silu() * self.up_proj(x))


class Block:
    def __init__(self, config: LlamaConfig, rotate: Callable[[Tensor, Tensor], Tensor]) -> None:
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = GroupedQueryAttention(config, rotate)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = GatedFeedForward(config.hidden_size, config.intermediate_size, config.mlp_bias)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        x = x + self.self_attn(self.input_layernorm(x), at, cache)
        return x + self.mlp(self.post_attention_layernorm(x))


class Llama(Decoder):
    config_type = LlamaConfig
    renames: ClassVar[Renames] = {r"^blocks": "layers", r"^(?!lm_head)": "model."}
    _ties: ClassVar[Mapping[str, str]] = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: LlamaConfig) -> None:
        width, tied, self.config = config.hidden_size, config.tie_word_embeddings, config
        rope = config.rope_scaling or config.rope_parameters or RopeConfig()
        rotate = rotation(rope.frequencies(config.head_width, config.rope_theta))
        self.context_length = config.max_position_embeddings
        self.vocabulary_size, self.key_heads = config.vocab_size, config.key_heads
        self.padding = config.pad_token_id and config.pad_token_id % config.vocab_size
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.blocks = [Block(config, rotate) for _ in range(config.num_hidden_layers)]
        need = KeysAndValues(config.key_heads, config.head_width, config.head_width)
        self.cache_needs = [need] * config.num_hidden_layers
        self.norm = nn.RMSNorm(width, config.rms_norm_eps)
        self.lm_head = None if tied else nn.Linear(width, config.vocab_size, bias=False)

    @property
    def _architecture(self) -> str:
        return f"{self.config.model_type.title()}ForCausalLM"

    def _saved_settings(self) -> dict[str, Any]:
        settings, config = super()._saved_settings(), self.config
        if self._stored_settings is None:
            self._check_biases()
            rope = config.rope_scaling or config.rope_parameters or RopeConfig()
            settings.pop("rope_scaling", None)
            settings["rope_parameters"] = rope.saved(settings.pop("rope_theta"))
        return settings

    def _check_biases(self) -> None:
        """Any layer of a GGUF file may have one, which no configuration can say."""
        config, names = self.config, nn.state.get_state_dict(self.blocks)
        stated = {"[qkv]_proj": config.model_type == "qwen2", "self_attn": config.attention_bias}
        allowed = "|".join(k for k, x in (stated | {"mlp": config.mlp_bias}).items() if x)
        for name in names:
            if name.endswith(".bias") and not (allowed and re.search(allowed, name)):
                raise ModelError(f"transformers' configuration cannot describe blocks.{name}")

    def shard_(self, devices: Sequence[str]) -> Self:
        if self.key_heads % len(devices):
            raise ModelError(
                f"the model's {self.key_heads} heads of keys and values cannot be divided among"
                f" {len(devices)} devices"
            )
        for name, weight in nn.state.get_state_dict(self).items():
            axis = next((axis for each, axis in _SPLIT_AXES.items() if re.search(each, name)), None)
            is_uneven = axis is not None and weight.shape[axis] % len(devices)
            weight.shard_(devices, None if is_uneven else axis)
        return self

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return embedded(self.embed_tokens, tokens, self.padding)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden) @ (self.lm_head or self.embed_tokens).weight.T

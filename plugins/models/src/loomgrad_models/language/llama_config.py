"""The settings of the configurable decoder, under the names that transformers gives them."""

from __future__ import annotations

from typing import Annotated, Any, Literal

import msgspec

from loomgrad_models.config import (
    Count,
    Depth,
    Epsilon,
    Finite,
    Positive,
    Probability,
    TransformersConfig,
)
from loomgrad_models.errors import ModelError
from loomgrad_models.language.families import FAMILIES, FULL, LINEAR, SLIDING, WITH_VISION, Family
from loomgrad_models.language.rotary import RopeConfig
from loomgrad_models.layers import check_heads

_CONTEXT, _ORIGINAL = "max_position_embeddings", "original_max_position_embeddings"
_ALIASES = {
    "num_experts": "num_local_experts",
    "n_routed_experts": "num_local_experts",
    "sliding_window_pattern": "full_attention_interval",
}
_GPT_OSS_ROPE = {"rope_type": "yarn", "factor": 32.0, "truncate": False, _ORIGINAL: 4096}
_GPT_OSS_ROPE |= {"beta_fast": 32.0, "beta_slow": 1.0}


class LlamaConfig(TransformersConfig, frozen=True):
    """The defaults are Llama's. A file gets its family's, from `FAMILIES`."""

    # In turn: repeats of other settings; the loss that balances experts; layers that only guess
    # further tokens; Mamba's sizes, whose layers are refused; and one that transformers never uses.
    _harmless = (
        r"qk_head_dim|experts_per_token|router_aux_loss_coef"
        r"|output_router_logits|num_nextn_predict_layers|num_mtp_layers|mtp_\w+|mamba_\w+|embd_pdrop"
    )

    model_type: str = "llama"
    vocab_size: Count = 32000
    hidden_size: Count = 4096
    intermediate_size: Count = 11008
    num_hidden_layers: Depth = 32
    num_attention_heads: Count = 32
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count = 2048
    rms_norm_eps: Epsilon = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False
    rope_theta: Positive = 10000.0
    rope_parameters: RopeConfig | None = None
    rope_scaling: RopeConfig | None = None  # the older name of rope_parameters
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"
    is_causal: Literal[True] = True
    attention_dropout: Probability = 0.0
    pad_token_id: int | None = None

    # From here on, a setting is only for the families that list it.
    use_sliding_window: bool = False
    sliding_window: Count | None = None
    max_window_layers: int = 0
    layer_types: tuple[str, ...] | None = None
    full_attention_interval: Count | None = None
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    rope_local_base_freq: Positive | None = None
    query_pre_attn_scalar: Positive | None = None
    attn_logit_softcapping: Positive | None = None
    final_logit_softcapping: Positive | None = None
    attn_output_gate: Literal[True] = True
    resid_pdrop: Probability = 0.0
    embedding_multiplier: Finite = 1.0
    residual_multiplier: Finite = 1.0
    attention_multiplier: Finite | None = None
    logits_scaling: Positive = 1.0

    num_local_experts: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 0
    num_experts_per_tok: Count = 1
    moe_intermediate_size: Count | None = None
    norm_topk_prob: bool = True
    decoder_sparse_step: Count = 1
    mlp_only_layers: tuple[int, ...] = ()
    first_k_dense_replace: int = 0
    n_shared_experts: Annotated[int, msgspec.Meta(ge=0, le=4096)] = 0
    shared_expert_intermediate_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    routed_scaling_factor: Finite = 1.0
    swiglu_alpha: Finite = 1.702
    swiglu_limit: Positive = 7.0

    kv_lora_rank: Count | None = None
    q_lora_rank: Count | None = None
    qk_rope_head_dim: Count = 64
    qk_nope_head_dim: Count = 128
    v_head_dim: Count = 128
    rope_interleave: bool = False

    linear_conv_kernel_dim: Annotated[int, msgspec.Meta(ge=2, le=16)] = 4
    linear_key_head_dim: Count = 128
    linear_value_head_dim: Count = 128
    linear_num_key_heads: Count = 16
    linear_num_value_heads: Count = 32

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        settings = text_settings(settings)
        kind = str(settings.get("model_type", "llama"))
        own = _family_of(kind).settings
        settings |= {name: settings.pop(key) for key, name in _ALIASES.items() if key in settings}
        _resolve_quirks(kind, settings)
        for name in _OPTIONAL.keys() & settings.keys():
            is_off = settings[name] is None if name in own else not settings[name]
            if is_off and (name not in own or _OPTIONAL[name] is not None):
                del settings[name]
        settings = {**own, **settings}
        if not settings.get("use_sliding_window", True):
            settings["sliding_window"] = None
        outer = {_ORIGINAL: settings.pop(_ORIGINAL)} if _ORIGINAL in settings else {}
        for name in ("rope_parameters", "rope_scaling"):
            if (rope := settings.pop(name, None)) and isinstance(rope, dict):
                rope = {_ORIGINAL: settings.get(_CONTEXT, 2048)} | rope | outer
                if "partial_rotary_factor" in rope:
                    settings["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
                if kind == "phi3" and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
                    rope |= {"rope_type": "longrope", "type": None}
            settings[name] = rope or None
        return settings

    def __post_init__(self) -> None:
        for name, default in _OPTIONAL.items():
            value = getattr(self, name)
            is_idle = name == "sliding_window" and (value or 0) >= self.max_position_embeddings
            if name == "layer_types" and SLIDING not in self.layer_kinds:
                is_idle = set(value or ()) <= {FULL, "attention"}
            if name not in self.family.settings and value != default and not is_idle:
                raise ValueError(f"a {name} of {value!r:.60} is not supported in {self.model_type}")
        kinds = self.layer_kinds
        allowed = {FULL, LINEAR if "linear_key_head_dim" in self.family.settings else SLIDING}
        if len(kinds) != self.num_hidden_layers or not set(kinds) <= allowed:
            raise ValueError(f"layer_types must give each layer one of {sorted(allowed)}")
        if SLIDING in kinds and not self.sliding_window:
            raise ValueError(f"layer_types has {SLIDING}, but there is no sliding_window")
        check_heads(self.num_attention_heads, self.key_heads)
        check_heads(self.linear_num_value_heads, self.linear_num_key_heads)
        if self.rotated_width not in range(2, 1 << 16, 2):
            width = self.rotated_width
            raise ValueError(f"a head's width must be even and under 65,536, not {width}")
        if count := self.num_local_experts:
            size, rest = divmod(count, self.n_group)
            if rest or self.topk_group > self.n_group or size < min(self.n_group, 2):
                raise ValueError(f"{count} experts do not fit n_group and topk_group")
            if self.num_experts_per_tok > size * self.topk_group:
                raise ValueError("num_experts_per_tok is more than there are to choose from")

    @property
    def family(self) -> Family:
        return _family_of(self.model_type)

    @property
    def key_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def rotated_width(self) -> int:
        if self.kv_lora_rank:
            return self.qk_rope_head_dim
        return int(self.head_width * self.partial_rotary_factor)

    @property
    def rope(self) -> RopeConfig:
        return self.rope_scaling or self.rope_parameters or RopeConfig()

    @property
    def layer_kinds(self) -> list[str]:
        layers, own = range(self.num_hidden_layers), self.family.settings
        if self.layer_types and "layer_types" in own:
            return list(self.layer_types)
        if interval := self.full_attention_interval:
            other = LINEAR if "linear_key_head_dim" in own else SLIDING
            return [other if (at + 1) % interval else FULL for at in layers]
        slides = 0 < (self.sliding_window or 0) < self.max_position_embeddings
        return [SLIDING if slides and at >= self.max_window_layers else FULL for at in layers]

    def has_experts(self, layer: int) -> bool:
        is_dense = layer < self.first_k_dense_replace or layer in self.mlp_only_layers
        is_skipped = (layer + 1) % self.decoder_sparse_step
        return bool(self.num_local_experts) and not is_dense and not is_skipped

    def saved(self) -> dict[str, Any]:
        """As transformers' config.json, less what it would take for other families' settings."""
        own, rope = self.family.settings, self.rope.saved(self.rope_theta)
        settings: dict[str, Any] = {
            name: value
            for name, value in msgspec.to_builtins(self).items()
            if name in own
            or name == "pad_token_id"
            or (name not in _OPTIONAL and value is not None)
        }
        for name in "rope_scaling", "rope_theta", "rope_local_base_freq", "full_attention_interval":
            settings.pop(name, None)
        if "num_local_experts" in own and self.model_type.startswith(("qwen", "deepseek")):
            name = "num_experts" if self.model_type.startswith("qwen") else "n_routed_experts"
            settings[name] = settings.pop("num_local_experts")
        if "layer_types" in own:
            settings["layer_types"] = self.layer_kinds
        if "use_sliding_window" in own:
            settings["use_sliding_window"] = self.sliding_window is not None
        if "query_pre_attn_scalar" in own:
            settings["hidden_activation"] = settings.pop("hidden_act")
            settings["query_pre_attn_scalar"] = round(self.query_pre_attn_scalar or self.head_width)
        if "rope_local_base_freq" in own:
            local = RopeConfig().saved(self.rope_local_base_freq or self.rope_theta)
            rope = {FULL: rope, SLIDING: local}
        if self.model_type == "granitemoehybrid":
            raise ModelError("Granite 4 can be saved only with the config.json that it came with")
        if self.rope.kind == "longrope":
            settings[_ORIGINAL] = self.rope.original_max_position_embeddings
        return settings | {"rope_parameters": rope}


_FIELDS = msgspec.structs.fields(LlamaConfig)
_FIRST_OPTIONAL = LlamaConfig.__struct_fields__.index("use_sliding_window")
_OPTIONAL = {each.name: each.default for each in _FIELDS[_FIRST_OPTIONAL:]}


def _family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise ValueError(f"the model_type {model_type!r} is not one of {', '.join(FAMILIES)}")
    return FAMILIES[model_type]


def text_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """Those of the language model, if it is a part of one that also sees images."""
    if (kind := WITH_VISION.get(str(settings.get("model_type")))) is None:
        return dict(settings)
    inner = msgspec.convert(settings.get("text_config") or {}, dict[str, Any])
    shared = "tie_word_embeddings", "eos_token_id"
    return inner | {key: settings[key] for key in shared if key in settings} | {"model_type": kind}


def _resolve_quirks(kind: str, settings: dict[str, Any]) -> None:
    """Rewrites or takes out what only one family's files have."""

    def require(**only: object) -> None:
        for key, value in only.items():
            if (found := settings.pop(key, value)) != value:
                raise ValueError(f"the setting {key} = {found!r:.60} is not supported")

    if kind in ("phi3", "deepseek_v3"):  # the code that ran them before transformers could
        settings.pop("auto_map", None)
    if "max_window_layers" not in FAMILIES[kind].settings:
        settings.pop("max_window_layers", None)
    if kind.startswith("gemma"):
        settings["hidden_act"] = settings.pop("hidden_activation", None) or "gelu_pytorch_tanh"
        settings.pop("sliding_window_size", None)
    if kind == "gemma3_text" and isinstance(both := settings.get("rope_parameters"), dict):
        local = msgspec.convert(both.get(SLIDING) or {}, RopeConfig)
        if local.kind != "default" or not both.keys() <= {FULL, SLIDING}:
            raise ValueError(f"rope_parameters may only scale {FULL}")
        settings["rope_parameters"] = both.get(FULL)
        if local.rope_theta:
            settings["rope_local_base_freq"] = local.rope_theta
    elif kind == "phi3":
        settings.setdefault(_ORIGINAL, 4096)
        require(full_attn_mod=1, interpolate_factor=1)
    elif kind == "granitemoehybrid":
        settings.setdefault("position_embedding_type", None)
        if not settings.setdefault("num_local_experts", 8):
            settings.pop("num_experts_per_tok", None)
        require(position_embedding_type="rope", normalization_function="rmsnorm")
        if not settings.get("layer_types"):
            raise ValueError("without layer_types all layers are Mamba's, which is not supported")
        settings["intermediate_size"] = settings.pop("shared_intermediate_size", 1024)
    elif kind == "gpt_oss" and not (
        settings.get("rope_scaling") or settings.get("rope_parameters")
    ):
        settings["rope_parameters"] = _GPT_OSS_ROPE
    elif kind == "deepseek_v3":
        require(moe_layer_freq=1, scoring_func="sigmoid", topk_method="noaux_tc")

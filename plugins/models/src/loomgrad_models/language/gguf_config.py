"""The settings of a GGUF file, as the configuration that it was converted from."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from loomgrad.nn.gguf import Packed
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.config import Config, Count
from loomgrad_models.language.families import FAMILIES
from loomgrad_models.language.gguf_vocabulary import keys_under
from loomgrad_models.language.llama_config import LlamaConfig

_ARCHITECTURES = {name: name for name in ("llama", "qwen2", "qwen3", "gemma2", "phi3", "granite")}
_ARCHITECTURES |= {
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "gpt-oss": "gpt_oss",
    "deepseek2": "deepseek_v3",
}
# A key is taken only if the family has its setting. If it is left, it is refused.
_SETTING_OF = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "rope.freq_base_swa": "rope_local_base_freq",
    "attention.sliding_window_pattern": "full_attention_interval",
    "full_attention_interval": "full_attention_interval",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
# What files mean by leaving a key out, where transformers has another default.
_UNSTATED: dict[str, dict[str, Any]] = {
    "qwen3moe": {"norm_topk_prob": True},
    "granite": {"attention_multiplier": None},
    "deepseek2": {"n_group": 1, "topk_group": 1, "q_lora_rank": None, "norm_topk_prob": False}
    | {"routed_scaling_factor": 1.0},
}
# These may be lists, with a value for each layer. All layers must have the same.
_PER_LAYER = "attention.head_count", "attention.head_count_kv", "feed_forward_length"
_GEMMA_27B_LAYERS = {"gemma2": 46, "gemma3": 62}  # no key says that these scale scores otherwise


class _Settings(Config, frozen=True):
    """The other keys under the name of the architecture."""

    _harmless = (  # the tensors' shapes repeat the lengths
        r"vocab_size|tensor_data_layout|pooling_type|rope\.dimension_sections"
        r"|expert_(shared_)?feed_forward_length"
    )

    embedding_length: Count
    block_count: int
    context_length: int
    heads: Count = msgspec.field(name="attention.head_count")
    eps: float = msgspec.field(name="attention.layer_norm_rms_epsilon")
    feed_forward_length: int = 0
    nextn_predict_layers: int = 0
    expert_gating_func: int | None = None
    key_heads: int | None = msgspec.field(name="attention.head_count_kv", default=None)
    head_width: int | None = msgspec.field(name="attention.key_length", default=None)
    value_width: int | None = msgspec.field(name="attention.value_length", default=None)
    mla_key: int | None = msgspec.field(name="attention.key_length_mla", default=None)
    mla_value: int | None = msgspec.field(name="attention.value_length_mla", default=None)
    linear_values: int | None = msgspec.field(name="ssm.inner_size", default=None)
    window: int | None = msgspec.field(name="attention.sliding_window", default=None)
    causal: Literal[True] = msgspec.field(name="attention.causal", default=True)
    rotated: int | None = msgspec.field(name="rope.dimension_count", default=None)
    theta: float = msgspec.field(name="rope.freq_base", default=10000.0)
    scaling: str = msgspec.field(name="rope.scaling.type", default="linear")
    factor: float | None = msgspec.field(name="rope.scaling.factor", default=None)
    older_factor: float | None = msgspec.field(name="rope.scale_linear", default=None)
    original: int | None = msgspec.field(name="rope.scaling.original_context_length", default=None)
    gain: float = msgspec.field(name="rope.scaling.attn_factor", default=1.0)
    finetuned: bool | None = msgspec.field(name="rope.scaling.finetuned", default=None)
    beta_fast: float | None = msgspec.field(name="rope.scaling.yarn_beta_fast", default=None)
    beta_slow: float | None = msgspec.field(name="rope.scaling.yarn_beta_slow", default=None)
    log_gain: float = msgspec.field(name="rope.scaling.yarn_log_multiplier", default=0.0)


def config_of(metadata: Mapping[str, Any], checkpoint: Checkpoint[Packed]) -> LlamaConfig:
    """Takes from `checkpoint` the tensors that are settings, and drops layers that only guess."""
    name = metadata["general.architecture"]
    if not isinstance(name, str) or name not in _ARCHITECTURES:
        raise ValueError(
            f"it has the architecture {name!r}, not one of {', '.join(_ARCHITECTURES)}"
        )
    keys, kind = keys_under(f"{name}.", metadata), _ARCHITECTURES[name]
    kind = "mixtral" if kind == "llama" and keys.get("expert_count") else kind
    own = FAMILIES[kind].settings
    if name == "granite":  # Granite 4 states the sizes of the Mamba layers that it does not have
        keys = {key: value for key, value in keys.items() if not key.startswith("ssm.")}
    for key in _PER_LAYER:
        if isinstance(each := keys.get(key), list) and each and each.count(each[0]) == len(each):
            keys[key] = each[0]
    taken = {x: keys.pop(key) for key, x in _SETTING_OF.items() if key in keys and x in own}
    stored = _Settings._parse(keys)
    if stored.expert_gating_func not in ((2,) if name == "deepseek2" else (None, 1)):
        raise ValueError(f"an expert_gating_func of {stored.expert_gating_func} is not supported")
    if name == "granite" and stored.finetuned is False:  # which is its way to turn RoPE off
        raise ValueError("Granite without rope.scaling.finetuned is not supported")
    head = stored.head_width or stored.embedding_length // stored.heads or 1
    layers = stored.block_count - stored.nextn_predict_layers
    if stored.nextn_predict_layers:
        left = checkpoint.left.items()
        checkpoint.left = {key: x for key, x in left if not key.startswith(f"blk.{layers}.")}
    settings = {
        "model_type": kind,
        "vocab_size": len(msgspec.convert(metadata["tokenizer.ggml.tokens"], list)),
        "hidden_size": stored.embedding_length,
        "intermediate_size": stored.feed_forward_length or 1,
        "num_hidden_layers": layers,
        "num_attention_heads": stored.heads,
        "num_key_value_heads": stored.key_heads,
        "head_dim": head,
        "max_position_embeddings": stored.context_length,
        "rms_norm_eps": stored.eps,
        "tie_word_embeddings": "output.weight" not in checkpoint.left,
        "pad_token_id": None,
        **_UNSTATED.get(name, {}),
        **taken,
    }
    if stored.window:
        if "use_sliding_window" in own:  # no key says which layers have it
            raise ValueError(f"a sliding_window of {stored.window} is not supported in {name}")
        settings["sliding_window"] = stored.window
    elif name == "gemma3":  # no layer has a window, so all turn as the full ones do
        settings["full_attention_interval"] = 1
    if name in _GEMMA_27B_LAYERS:
        is_27b = layers == _GEMMA_27B_LAYERS[name]
        settings["query_pre_attn_scalar"] = (
            stored.embedding_length / stored.heads if is_27b else head
        )
    if stored.linear_values:
        heads = msgspec.convert(taken.get("linear_num_value_heads"), Count)
        settings["linear_value_head_dim"] = stored.linear_values // heads
    if name == "deepseek2":
        rotated = stored.rotated or 0
        settings |= {"qk_rope_head_dim": rotated, "head_dim": rotated}
        settings["qk_nope_head_dim"] = (stored.mla_key or head) - rotated
        settings["v_head_dim"] = stored.mla_value or stored.value_width
        settings["num_key_value_heads"] = stored.heads
    elif stored.rotated and stored.rotated != head:
        settings["partial_rotary_factor"] = (stored.rotated + 0.5) / head  # it is rounded down
    elif "partial_rotary_factor" in own:
        settings["partial_rotary_factor"] = 1.0
    rope = _rope(name, stored, checkpoint)
    if name == "phi3" and stored.original:
        settings["original_max_position_embeddings"] = stored.original
    return LlamaConfig._parse(settings | {"rope_scaling": rope})


def _rope(name: str, stored: _Settings, checkpoint: Checkpoint[Packed]) -> dict[str, Any]:
    def factors(tensor: str) -> Any:
        return checkpoint.take(tensor).decode().tolist() if tensor in checkpoint.left else []

    rope: dict[str, Any] = {
        "rope_theta": stored.theta,
        "original_max_position_embeddings": stored.original or stored.context_length,
    }
    if long := factors("rope_factors_long.weight"):
        rope |= {"long_factor": long, "short_factor": factors("rope_factors_short.weight")}
        return rope | {"rope_type": "longrope", "attention_factor": stored.gain}
    if name == "phi3" and (stored.original or stored.context_length) < stored.context_length:
        raise ValueError("its context is stretched, but its converter left out rope_factors_long")
    if stored.gain != 1 or (stored.log_gain and name != "deepseek2"):
        raise ValueError("rope.scaling.attn_factor and yarn_log_multiplier are not supported here")
    factor = stored.factor or stored.older_factor or 1.0
    is_plain = stored.scaling == "none" or (stored.scaling == "linear" and factor == 1)
    return rope | {
        "rope_type": "default" if is_plain else stored.scaling,
        "factor": factor,
        "divisors": factors("rope_freqs.weight"),
        "beta_fast": stored.beta_fast,
        "beta_slow": stored.beta_slow,
        "truncate": name != "gpt-oss",
        **dict.fromkeys(["mscale", "mscale_all_dim"], 10 * stored.log_gain or None),
    }

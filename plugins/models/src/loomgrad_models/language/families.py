"""What sets each family of decoders apart from Llama, by transformers' `model_type`."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

from loomgrad_models.pretrained import Renames

SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


class Family(NamedTuple):
    name: str
    """Of its classes in transformers, without "ForCausalLM"."""
    settings: Mapping[str, Any] = MappingProxyType({})
    """Those that it has beyond Llama's or with another default, with their defaults."""
    qkv_bias: bool = False
    head_norms: bool = False
    """Queries and keys are normalised in each head."""
    centred_norms: bool = False
    """A norm multiplies by 1 + its weight."""
    output_norms: bool = False
    """Each half of a block normalises its output too, and embeddings grow by sqrt(width)."""
    output_gate: bool = False
    """`q_proj` also gives a gate for the result of attention."""
    sinks: bool = False
    fused_qkv: bool = False
    fused_gate: bool = False
    routing: Literal["softmax", "grouped_sigmoid"] = "softmax"
    clamped_experts: bool = False
    """Experts and their router have biases, and the activation is gpt-oss's."""
    renames: Renames = MappingProxyType({})
    """From the usual names of tensors to its own."""


def _sizes(vocabulary: int, width: int, hidden: int, layers: int, *heads: int) -> dict[str, Any]:
    names = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    names += " num_key_value_heads head_dim"
    return dict(zip(names.split(), (vocabulary, width, hidden, layers, *heads), strict=False))


def _experts(count: int, chosen: int, **others: Any) -> dict[str, Any]:
    return {"num_local_experts": count, "num_experts_per_tok": chosen, **others}


_CONTEXT = "max_position_embeddings"
_QWEN = {_CONTEXT: 32768, "use_sliding_window": False, "sliding_window": 4096}
_QWEN2 = _sizes(151936, 4096, 22016, 32) | _QWEN | {"max_window_layers": 28, "layer_types": None}
_QWEN3_MOE = _experts(128, 8, moe_intermediate_size=768, norm_topk_prob=False)
_QWEN3_MOE |= {"decoder_sparse_step": 1, "mlp_only_layers": ()}
_QWEN3_5 = _sizes(248320, 4096, 12288, 32, 16, 4, 256) | {
    _CONTEXT: 32768,
    "layer_types": None,
    "full_attention_interval": 4,
    "partial_rotary_factor": 0.25,
    "attn_output_gate": True,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}
_QWEN3_5_MOE = _QWEN3_5 | _sizes(248320, 2048, 12288, 40, 16, 2)
_QWEN3_5_MOE |= _experts(256, 8, moe_intermediate_size=512, shared_expert_intermediate_size=512)
_MISTRAL = _sizes(32000, 4096, 14336, 32, 32, 8) | {_CONTEXT: 131072, "sliding_window": 4096}
_MIXTRAL = _MISTRAL | _experts(8, 2, sliding_window=None, rope_theta=1e6, rms_norm_eps=1e-5)
_GEMMA = _sizes(256000, 2304, 9216, 26, 8, 4, 256) | {
    "hidden_act": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "pad_token_id": 0,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "layer_types": None,
}
_GEMMA2 = _GEMMA | {_CONTEXT: 8192, "full_attention_interval": 2}
_GEMMA2 |= {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0}
_GEMMA3 = _GEMMA | {_CONTEXT: 131072, "vocab_size": 262208, "full_attention_interval": 6}
_GEMMA3 |= {"final_logit_softcapping": None, "rope_theta": 1e6, "rope_local_base_freq": 1e4}
_PHI3 = _sizes(32064, 3072, 8192, 32, 32) | {_CONTEXT: 4096, "rms_norm_eps": 1e-5}
_PHI3 |= {"sliding_window": None, "partial_rotary_factor": 1.0, "resid_pdrop": 0.0}
_GRANITE = dict.fromkeys(
    ["embedding_multiplier", "residual_multiplier", "attention_multiplier", "logits_scaling"], 1.0
)
_GPT_OSS = _sizes(201088, 2880, 2880, 36, 64, 8, 64) | {
    _CONTEXT: 131072,
    "rms_norm_eps": 1e-5,
    "attention_bias": True,
    "sliding_window": 128,
    "layer_types": None,
    "full_attention_interval": 2,
    "rope_theta": 150000.0,
    **_experts(128, 4, swiglu_alpha=1.702, swiglu_limit=7.0),
}
_DEEPSEEK = _sizes(129280, 7168, 18432, 61, 128) | {
    _CONTEXT: 4096,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_interleave": True,
    "first_k_dense_replace": 3,
    "routed_scaling_factor": 2.5,
    "norm_topk_prob": True,
    **_experts(256, 8, moe_intermediate_size=2048, n_shared_experts=1, n_group=8, topk_group=4),
}

_LIKE_GEMMA = Family("Gemma2", _GEMMA2, centred_norms=True, output_norms=True)
_LIKE_QWEN3_5 = Family("Qwen3_5", _QWEN3_5, head_norms=True, centred_norms=True, output_gate=True)
_MIXTRAL_NAMES = {r"\.mlp\.": ".block_sparse_moe.", "gate_proj": "w1", "down_proj": "w2"}
_GRANITE_4_NAMES = {r"mlp\.gate_up_proj": "shared_mlp.input_linear"}

FAMILIES = {
    "llama": Family("Llama"),
    "qwen2": Family("Qwen2", _QWEN2, qkv_bias=True),
    "qwen3": Family("Qwen3", _QWEN2 | {"head_dim": 128}, head_norms=True),
    "qwen3_moe": Family(
        "Qwen3Moe", _sizes(151936, 2048, 6144, 24, 32, 4) | _QWEN | _QWEN3_MOE, head_norms=True
    ),
    "qwen3_5_text": _LIKE_QWEN3_5,
    "qwen3_5_moe_text": _LIKE_QWEN3_5._replace(
        name="Qwen3_5Moe", settings=_QWEN3_5_MOE, renames={"shared_experts": "shared_expert"}
    ),
    "gemma2": _LIKE_GEMMA,
    "gemma3_text": _LIKE_GEMMA._replace(name="Gemma3", settings=_GEMMA3, head_norms=True),
    "mistral": Family("Mistral", _MISTRAL),
    "mixtral": Family("Mixtral", _MIXTRAL, renames=_MIXTRAL_NAMES | {"up_proj": "w3"}),
    "phi3": Family("Phi3", _PHI3, fused_qkv=True, fused_gate=True),
    "granite": Family("Granite", _GRANITE),
    "granitemoehybrid": Family(  # of Granite 4, the models with neither Mamba layers nor experts
        "GraniteMoeHybrid",
        _GRANITE,
        fused_gate=True,
        renames=_GRANITE_4_NAMES | {r"mlp\.down_proj": "shared_mlp.output_linear"},
    ),
    "gpt_oss": Family(
        "GptOss", _GPT_OSS, sinks=True, clamped_experts=True, renames={r"\.gate\.": ".router."}
    ),
    "deepseek_v3": Family("DeepseekV3", _DEEPSEEK, routing="grouped_sigmoid"),
}
WITH_VISION = {"gemma3": "gemma3_text", "qwen3_5": "qwen3_5_text"}
WITH_VISION["qwen3_5_moe"] = "qwen3_5_moe_text"
"""Models that also see images, and the family of the part that is loaded."""

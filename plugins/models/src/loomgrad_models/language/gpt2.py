"""GPT-2."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Depth, Epsilon, Probability, TransformersConfig
from loomgrad_models.language.caches import KeysAndValues, LayerCache, Placement, Scoring
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.layers import (
    Activation,
    FeedForward,
    check_heads,
    join_heads,
    split_heads,
)
from loomgrad_models.pretrained import Renames

_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class GPT2Config(TransformersConfig, frozen=True):
    _harmless = r"(summary|classifier)_\w+|hidden_dropout|reorder_and_upcast_attn"

    model_type: Literal["gpt2"] = "gpt2"
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Depth = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: Epsilon = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False
    embd_pdrop: Probability = 0.0
    attn_pdrop: Probability = 0.0
    resid_pdrop: Probability = 0.0
    is_causal: Literal[True] = True

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        aliased = {name: settings.pop(key) for key, name in _ALIASES.items() if key in settings}
        return dict.fromkeys(["embd_pdrop", "attn_pdrop", "resid_pdrop"], 0.1) | settings | aliased

    def __post_init__(self) -> None:
        check_heads(self.n_embd, self.n_head)


class Block:
    def __init__(self, config: GPT2Config) -> None:
        width, self.heads = config.n_embd, config.n_head
        self.attention_dropout, self.dropout = config.attn_pdrop, config.resid_pdrop
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = FeedForward(width, config.n_inner or 4 * width, config.activation_function)

    def __call__(self, x: Tensor, at: Placement, cache: LayerCache) -> Tensor:
        queries, keys, values = split_heads(self.qkv(self.ln_1(x)), 3 * self.heads).chunk(3, dim=1)
        mixed = cache.attend(queries, keys, values, at, Scoring(dropout=self.attention_dropout))
        x = x + self.out(join_heads(mixed)).dropout(self.dropout)
        return x + self.mlp(self.ln_2(x)).dropout(self.dropout)


class GPT2(Decoder):
    config_type = GPT2Config
    renames: ClassVar[Renames] = {
        r"^blocks": "h",
        r"\.qkv": ".attn.c_attn",
        r"\.out": ".attn.c_proj",
        r"\.fc1": ".c_fc",
        r"\.fc2": ".c_proj",
    }
    _older_names: ClassVar[Renames] = {r"^transformer\.": ""}
    _saved_prefixes: ClassVar[Renames] = {r"^(?!lm_head)": "transformer."}
    _architecture = "GPT2LMHeadModel"
    _ties: ClassVar[Mapping[str, str]] = {"lm_head.weight": "wte.weight"}
    _harmless = rf"{Decoder._harmless}|h\.\d+\.attn\.(masked_)?bias"  # which is the causal mask

    def __init__(self, config: GPT2Config) -> None:
        width, self.config, self.dropout = config.n_embd, config, config.embd_pdrop
        self.context_length, self.vocabulary_size = config.n_positions, config.vocab_size
        self.wte = nn.Embedding(config.vocab_size, width)
        self.wpe = nn.Embedding(config.n_positions, width)
        self.blocks = [Block(config) for _ in range(config.n_layer)]
        head = width // config.n_head
        self.cache_needs = [KeysAndValues(config.n_head, head, head)] * config.n_layer
        self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else nn.Linear(width, config.vocab_size, bias=False)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return (self.wte(tokens) + self.wpe(positions)).dropout(self.dropout)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ln_f(hidden) @ (self.lm_head or self.wte).weight.T

    @classmethod
    def _rearranged(cls, name: str, tensor: Tensor) -> Tensor:
        """The files hold the blocks' matrices as (in, out)."""
        is_matrix = tensor.ndim == 2 and re.search(r"\.c_\w+\.weight$", name)
        return tensor.to(None).T.contiguous() if is_matrix else tensor

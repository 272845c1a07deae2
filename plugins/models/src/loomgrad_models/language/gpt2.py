"""GPT-2."""

from __future__ import annotations

import re
from typing import ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.layers import (
    Activation,
    FeedForward,
    KeyValueCache,
    Position,
    causal_attention,
    check_heads,
    join_heads,
    split_heads,
)
from loomgrad_models.pretrained import Config, Count, Depth, Renames


class GPT2Config(Config, frozen=True):
    model_type: Literal["gpt2"] = "gpt2"
    vocab_size: Count = 50257
    n_positions: Count = 1024
    n_embd: Count = 768
    n_layer: Depth = 12
    n_head: Count = 12
    n_inner: Count | None = None
    activation_function: Activation = "gelu_new"
    layer_norm_epsilon: float = 1e-5
    tie_word_embeddings: bool = True
    scale_attn_weights: Literal[True] = True
    scale_attn_by_inverse_layer_idx: Literal[False] = False

    def __post_init__(self) -> None:
        check_heads(self.n_embd, self.n_head)


class Block:
    def __init__(self, config: GPT2Config) -> None:
        width, self.heads = config.n_embd, config.n_head
        self.ln_1 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.ln_2 = nn.LayerNorm(width, config.layer_norm_epsilon)
        self.mlp = FeedForward(width, config.n_inner or 4 * width, config.activation_function)

    def __call__(self, x: Tensor, start: Position, cache: KeyValueCache | None) -> Tensor:
        queries, keys, values = split_heads(self.qkv(self.ln_1(x)), 3 * self.heads).chunk(3, dim=1)
        x = x + self.out(join_heads(causal_attention(queries, keys, values, start, cache)))
        return x + self.mlp(self.ln_2(x))


class GPT2(Decoder):
    config_type = GPT2Config
    renames: ClassVar[Renames] = {
        r"^blocks": "h",
        r"\.qkv": ".attn.c_attn",
        r"\.out": ".attn.c_proj",
        r"\.fc1": ".c_fc",
        r"\.fc2": ".c_proj",
    }

    def __init__(self, config: GPT2Config) -> None:
        width = config.n_embd
        self.context_length, self.vocabulary_size = config.n_positions, config.vocab_size
        self.wte = nn.Embedding(config.vocab_size, width)
        self.wpe = nn.Embedding(config.n_positions, width)
        self.blocks = [Block(config) for _ in range(config.n_layer)]
        self.ln_f = nn.LayerNorm(width, config.layer_norm_epsilon)
        tied = config.tie_word_embeddings
        self.lm_head = None if tied else nn.Linear(width, config.vocab_size, bias=False)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        return self.wte(tokens) + self.wpe(positions)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.ln_f(hidden) @ (self.lm_head or self.wte).weight.T

    def _standardize(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        # The files hold the blocks' matrices as (in, out).
        return {
            name.removeprefix("transformer."): (
                tensor.to(None).T.contiguous() if re.search(r"\.c_\w+\.weight$", name) else tensor
            )
            for name, tensor in stored.items()
        }

"""BERT."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Depth, Epsilon, Probability, TransformersConfig
from loomgrad_models.errors import ModelError
from loomgrad_models.layers import (
    ACTIVATIONS,
    Activation,
    Attention,
    FeedForward,
    check_fits,
    check_heads,
    embedded,
)
from loomgrad_models.pretrained import Renames
from loomgrad_models.saving import Savable

_OTHER_HEADS = r"(pooler|classifier|qa_outputs|cls\.seq_relationship)\..*"


class BertConfig(TransformersConfig, frozen=True):
    _harmless = r"(classifier|pooler|sbert)_\w+|embedding_size"

    model_type: Literal["bert"] = "bert"
    vocab_size: Count = 30522
    hidden_size: Count = 768
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 12
    intermediate_size: Count = 3072
    hidden_act: Activation = "gelu"
    hidden_dropout_prob: Probability = 0.1
    max_position_embeddings: Count = 512
    type_vocab_size: Count = 2
    layer_norm_eps: Epsilon = 1e-12
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False
    tie_word_embeddings: Literal[True] = True
    attention_probs_dropout_prob: Probability = 0.0
    pad_token_id: int | None = None

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return {"attention_probs_dropout_prob": 0.1, "pad_token_id": 0} | settings

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads)


class Block:
    """Unlike later transformers, BERT normalises after each residual sum."""

    def __init__(self, config: BertConfig) -> None:
        width, self.dropout = config.hidden_size, config.hidden_dropout_prob
        self.attention = Attention(
            width, config.num_attention_heads, dropout=config.attention_probs_dropout_prob
        )
        self.attention_norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = FeedForward(width, config.intermediate_size, config.hidden_act)
        self.mlp_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def __call__(self, x: Tensor, mask: Tensor | None) -> Tensor:
        x = self.attention_norm(x + self.attention(x, mask=mask).dropout(self.dropout))
        return self.mlp_norm(x + self.mlp(x).dropout(self.dropout))


class Bert(Savable):
    """The encoder, which gives a vector for each token."""

    config_type = BertConfig
    renames: ClassVar[Renames] = {
        r"^(word|position|token_type)\.": r"embeddings.\1_embeddings.",
        r"^norm": "embeddings.LayerNorm",
        r"^blocks": "encoder.layer",
        r"q_proj": "self.query",
        r"k_proj": "self.key",
        r"v_proj": "self.value",
        r"out_proj": "output.dense",
        r"attention_norm": "attention.output.LayerNorm",
        r"mlp\.fc1": "intermediate.dense",
        r"mlp\.fc2": "output.dense",
        r"mlp_norm": "output.LayerNorm",
        r"^head_dense": "cls.predictions.transform.dense",
        r"^head_norm": "cls.predictions.transform.LayerNorm",
        r"^head_bias": "cls.predictions.bias",
    }
    _older_names: ClassVar[Renames] = {r"^bert\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}
    _harmless = rf"{_OTHER_HEADS}|cls\.predictions\..*"
    _architecture = "BertModel"

    def __init__(self, config: BertConfig) -> None:
        width, self.config = config.hidden_size, config
        self.word = nn.Embedding(config.vocab_size, width)
        self.position = nn.Embedding(config.max_position_embeddings, width)
        self.token_type = nn.Embedding(config.type_vocab_size, width)
        self.norm = nn.LayerNorm(width, config.layer_norm_eps)
        self.blocks = [Block(config) for _ in range(config.num_hidden_layers)]

    def __call__(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        token_types: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """All are (batch, time). `mask` is 0 at padding."""
        check_fits(tokens, mask=mask, token_types=token_types, positions=positions)
        length, most = tokens.shape[1], self.config.max_position_embeddings
        if positions is None and length > most:
            raise ModelError(f"the text has {length} tokens, past the context length of {most}")
        types = self.token_type.weight[0] if token_types is None else self.token_type(token_types)
        words = embedded(self.word, tokens, self.config.pad_token_id)
        places = self.position.weight[:length] if positions is None else self.position(positions)
        x = self.norm(words + types + places)
        x = x.dropout(self.config.hidden_dropout_prob)
        for block in self.blocks:
            x = block(x, None if mask is None else mask[:, None, None] != 0)
        return x


class MaskedBert(Bert):
    """BERT with the head that it was trained with, which gives the logits of each token."""

    _ties: ClassVar[Mapping[str, str]] = {
        "cls.predictions.decoder.weight": "embeddings.word_embeddings.weight",
        "cls.predictions.decoder.bias": "cls.predictions.bias",
    }
    _harmless = _OTHER_HEADS
    _saved_prefixes: ClassVar[Renames] = {r"^(?!cls)": "bert."}
    _architecture = "BertForMaskedLM"

    def __init__(self, config: BertConfig) -> None:
        super().__init__(config)
        self.head_dense = nn.Linear(config.hidden_size, config.hidden_size)
        self.head_norm = nn.LayerNorm(config.hidden_size, config.layer_norm_eps)
        self.head_bias = Tensor.zeros(config.vocab_size)

    def __call__(
        self,
        tokens: Tensor,
        mask: Tensor | None = None,
        token_types: Tensor | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        x = self.head_dense(super().__call__(tokens, mask, token_types, positions))
        x = self.head_norm(ACTIVATIONS[self.config.hidden_act](x))
        return x.linear(self.word.weight.T, self.head_bias)

"""Whisper's two networks."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, TypeAlias

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Depth, Probability, TransformersConfig
from loomgrad_models.errors import ModelError
from loomgrad_models.layers import (
    Attention,
    FeedForward,
    KeyValueCache,
    Position,
    check_heads,
    embedded,
    positions,
)
from loomgrad_models.pretrained import Pretrained, Renames

Heard: TypeAlias = list[tuple[Tensor, Tensor]]
"""The keys and values of the audio, for each block of the decoder."""


class WhisperConfig(TransformersConfig, frozen=True):
    # transformers does not apply scale_embedding either.
    _harmless = "num_hidden_layers|scale_embedding|use_weighted_layer_sum"

    model_type: Literal["whisper"] = "whisper"
    vocab_size: Count = 51865
    num_mel_bins: Count = 80
    d_model: Count = 384
    encoder_layers: Depth = 4
    encoder_attention_heads: Count = 6
    encoder_ffn_dim: Count = 1536
    decoder_layers: Depth = 4
    decoder_attention_heads: Count = 6
    decoder_ffn_dim: Count = 1536
    max_source_positions: Count = 1500
    max_target_positions: Count = 448
    activation_function: Literal["gelu"] = "gelu"
    tie_word_embeddings: Literal[True] = True
    is_causal: Literal[True] = True
    dropout: Probability = 0.0
    attention_dropout: Probability = 0.0
    activation_dropout: Probability = 0.0
    encoder_layerdrop: Probability = 0.0
    decoder_layerdrop: Probability = 0.0
    apply_spec_augment: bool = False
    pad_token_id: int | None = None

    def __post_init__(self) -> None:
        check_heads(self.d_model, self.encoder_attention_heads)
        check_heads(self.d_model, self.decoder_attention_heads)


def _attention(config: WhisperConfig, heads: int) -> Attention:
    attention = Attention(config.d_model, heads, dropout=config.attention_dropout)
    attention.k_proj.bias = None  # it would shift all of a query's scores alike
    return attention


class EncoderBlock:
    def __init__(self, config: WhisperConfig) -> None:
        width, self.dropout = config.d_model, config.dropout
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.self_attn = _attention(config, config.encoder_attention_heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, config.encoder_ffn_dim, "gelu", config.activation_dropout)

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x)).dropout(self.dropout)
        return x + self.mlp(self.final_layer_norm(x)).dropout(self.dropout)


class Encoder:
    def __init__(self, config: WhisperConfig) -> None:
        width, self.dropout = config.d_model, config.dropout
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(config.max_source_positions, width)
        self.layers = [EncoderBlock(config) for _ in range(config.encoder_layers)]
        self.layer_norm = nn.LayerNorm(width)

    def __call__(self, spectrogram: Tensor) -> Tensor:
        x = self.conv1(spectrogram.cast(self.conv1.weight.dtype)).gelu(approximate="none")
        x = self.conv2(x).gelu(approximate="none").transpose(1, 2)
        x = (x + self.embed_positions.weight).dropout(self.dropout)
        return self.layer_norm(x.sequential(self.layers))


class DecoderBlock:
    def __init__(self, config: WhisperConfig) -> None:
        width, heads, self.dropout = config.d_model, config.decoder_attention_heads, config.dropout
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(width), _attention(config, heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = _attention(config, heads)
        self.final_layer_norm = nn.LayerNorm(width)
        self.mlp = FeedForward(width, config.decoder_ffn_dim, "gelu", config.activation_dropout)

    def __call__(
        self, x: Tensor, audio: tuple[Tensor, Tensor], start: Position, cache: KeyValueCache | None
    ) -> Tensor:
        change = self.self_attn.causal(self.self_attn_layer_norm(x), start, cache)
        x = x + change.dropout(self.dropout)
        change = self.encoder_attn.attend(self.encoder_attn_layer_norm(x), *audio)
        x = x + change.dropout(self.dropout)
        return x + self.mlp(self.final_layer_norm(x)).dropout(self.dropout)


class Decoder:
    def __init__(self, config: WhisperConfig) -> None:
        width, self.dropout, self.padding = config.d_model, config.dropout, config.pad_token_id
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(config.max_target_positions, width)
        self.layers = [DecoderBlock(config) for _ in range(config.decoder_layers)]
        self.layer_norm = nn.LayerNorm(width)

    def __call__(
        self,
        tokens: Tensor,
        heard: Heard,
        start: Position = 0,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        places = self.embed_positions(positions(start, tokens.shape[1], tokens))
        x = (embedded(self.embed_tokens, tokens, self.padding) + places).dropout(self.dropout)
        for at, layer in enumerate(self.layers):
            x = layer(x, heard[at], start, caches[at] if caches else None)
        return self.layer_norm(x) @ self.embed_tokens.weight.T


class Whisper(Pretrained):
    config_type = WhisperConfig
    renames: ClassVar[Renames] = {r"^": "model.", r"\.mlp": ""}
    _ties: ClassVar[Mapping[str, str]] = {"proj_out.weight": "model.decoder.embed_tokens.weight"}

    def __init__(self, config: WhisperConfig) -> None:
        self.config, self.encoder, self.decoder = config, Encoder(config), Decoder(config)

    def __call__(self, spectrogram: Tensor, tokens: Tensor) -> Tensor:
        """The logits of what follows each token."""
        return self.decoder(tokens, self.listen(spectrogram))

    def listen(self, spectrogram: Tensor) -> Heard:
        for name in ("encoder_layerdrop", "decoder_layerdrop", "apply_spec_augment"):
            if Tensor.training and getattr(self.config, name):
                raise ModelError(f"the setting {name} is not supported in training")
        audio = self.encoder(spectrogram)
        return [layer.encoder_attn.keys_and_values(audio) for layer in self.decoder.layers]

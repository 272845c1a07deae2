"""Whisper's two networks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar, Literal, TypeAlias

from loomgrad import Tensor, nn
from loomgrad_models.layers import (
    Attention,
    FeedForward,
    KeyValueCache,
    Position,
    check_heads,
    positions,
)
from loomgrad_models.pretrained import Config, Count, Depth, Pretrained, Renames

Heard: TypeAlias = list[tuple[Tensor, Tensor]]
"""The keys and values of the audio, for each block of the decoder."""


class WhisperConfig(Config, frozen=True):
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

    def __post_init__(self) -> None:
        check_heads(self.d_model, self.encoder_attention_heads)
        check_heads(self.d_model, self.decoder_attention_heads)


def _attention(width: int, heads: int) -> Attention:
    attention = Attention(width, heads)
    attention.k_proj.bias = None  # it would shift all of a query's scores alike
    return attention


class EncoderBlock:
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(width), _attention(width, heads)
        self.final_layer_norm, self.mlp = nn.LayerNorm(width), FeedForward(width, hidden, "gelu")

    def __call__(self, x: Tensor) -> Tensor:
        x = x + self.self_attn(self.self_attn_layer_norm(x))
        return x + self.mlp(self.final_layer_norm(x))


class Encoder:
    def __init__(self, config: WhisperConfig) -> None:
        width, heads = config.d_model, config.encoder_attention_heads
        self.conv1 = nn.Conv1d(config.num_mel_bins, width, 3, padding=1)
        self.conv2 = nn.Conv1d(width, width, 3, stride=2, padding=1)
        self.embed_positions = nn.Embedding(config.max_source_positions, width)
        self.layers = [
            EncoderBlock(width, heads, config.encoder_ffn_dim) for _ in range(config.encoder_layers)
        ]
        self.layer_norm = nn.LayerNorm(width)

    def __call__(self, spectrogram: Tensor) -> Tensor:
        x = self.conv1(spectrogram.cast(self.conv1.weight.dtype)).gelu(approximate="none")
        x = self.conv2(x).gelu(approximate="none").transpose(1, 2)
        return self.layer_norm((x + self.embed_positions.weight).sequential(self.layers))


class DecoderBlock:
    def __init__(self, width: int, heads: int, hidden: int) -> None:
        self.self_attn_layer_norm, self.self_attn = nn.LayerNorm(width), _attention(width, heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)
        self.encoder_attn = _attention(width, heads)
        self.final_layer_norm, self.mlp = nn.LayerNorm(width), FeedForward(width, hidden, "gelu")

    def __call__(
        self, x: Tensor, audio: tuple[Tensor, Tensor], start: Position, cache: KeyValueCache | None
    ) -> Tensor:
        x = x + self.self_attn.causal(self.self_attn_layer_norm(x), start, cache)
        x = x + self.encoder_attn.attend(self.encoder_attn_layer_norm(x), *audio)
        return x + self.mlp(self.final_layer_norm(x))


class Decoder:
    def __init__(self, config: WhisperConfig) -> None:
        width, heads = config.d_model, config.decoder_attention_heads
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.embed_positions = nn.Embedding(config.max_target_positions, width)
        self.layers = [
            DecoderBlock(width, heads, config.decoder_ffn_dim) for _ in range(config.decoder_layers)
        ]
        self.layer_norm = nn.LayerNorm(width)

    def __call__(
        self,
        tokens: Tensor,
        heard: Heard,
        start: Position = 0,
        caches: Sequence[KeyValueCache] | None = None,
    ) -> Tensor:
        x = self.embed_tokens(tokens) + self.embed_positions(
            positions(start, tokens.shape[1], tokens)
        )
        for at, layer in enumerate(self.layers):
            x = layer(x, heard[at], start, caches[at] if caches else None)
        return self.layer_norm(x) @ self.embed_tokens.weight.T


class Whisper(Pretrained):
    config_type = WhisperConfig
    renames: ClassVar[Renames] = {r"^": "model.", r"\.mlp": ""}

    def __init__(self, config: WhisperConfig) -> None:
        self.config, self.encoder, self.decoder = config, Encoder(config), Decoder(config)

    def __call__(self, spectrogram: Tensor, tokens: Tensor) -> Tensor:
        """The logits of what follows each token."""
        return self.decoder(tokens, self.listen(spectrogram))

    def listen(self, spectrogram: Tensor) -> Heard:
        audio = self.encoder(spectrogram)
        return [layer.encoder_attn.keys_and_values(audio) for layer in self.decoder.layers]

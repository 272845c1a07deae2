"""CLIP, and the OpenCLIP models that are published in its format."""

from __future__ import annotations

import math
from typing import Any, ClassVar, Literal

import msgspec

from loomgrad import Tensor, nn
from loomgrad_models.config import Count, Depth, Epsilon, Probability, TransformersConfig
from loomgrad_models.errors import ModelError
from loomgrad_models.layers import Activation, Attention, FeedForward, check_heads
from loomgrad_models.pretrained import Pretrained, Renames


class _TowerConfig(TransformersConfig, frozen=True):
    _harmless = "dropout|tie_word_embeddings"  # older files have them, and nothing reads them

    hidden_size: Count = 512
    intermediate_size: Count = 2048
    num_hidden_layers: Depth = 12
    num_attention_heads: Count = 8
    hidden_act: Activation = "quick_gelu"
    layer_norm_eps: Epsilon = 1e-5

    def __post_init__(self) -> None:
        check_heads(self.hidden_size, self.num_attention_heads)


class ClipTextConfig(_TowerConfig, frozen=True):
    vocab_size: Count = 49408
    max_position_embeddings: Count = 77
    eos_token_id: int = 49407
    projection_dim: Count = 512
    attention_dropout: Probability = 0.0
    is_causal: Literal[True] = True
    model_type: Literal["clip_text_model"] = "clip_text_model"

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        if settings.get("model_type") != "clip":
            return settings
        shared = {"projection_dim": settings.get("projection_dim", 512)}
        return _tower_of(settings, "text_config") | shared


class ClipVisionConfig(_TowerConfig, frozen=True):
    hidden_size: Count = 768
    intermediate_size: Count = 3072
    num_attention_heads: Count = 12
    num_channels: Count = 3
    image_size: Count = 224
    patch_size: Count = 32
    attention_dropout: Probability = 0.0


class ClipConfig(TransformersConfig, frozen=True):
    _harmless = "logit_scale_init_value|tie_word_embeddings"

    model_type: Literal["clip"] = "clip"
    text_config: ClipTextConfig = ClipTextConfig()
    vision_config: ClipVisionConfig = ClipVisionConfig()
    projection_dim: Count = 512

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {
            key: _tower_of(settings, key) for key in ("text_config", "vision_config")
        }


def _tower_of(settings: dict[str, Any], key: str) -> dict[str, Any]:
    """Older files have a tower's settings twice, and then those under `<key>_dict` count."""
    older = settings.get(f"{key}_dict")
    return msgspec.convert((settings.get(key) or {}) if older is None else older, dict[str, Any])


_RENAMES: Renames = {
    r"\bblocks": "encoder.layers",
    r"\b((token|position|patch|class)_embedding)": r"embeddings.\1",
    r"\bpre_layernorm": "pre_layrnorm",  # so it is spelt in the files
}


class Block:
    def __init__(self, config: ClipTextConfig | ClipVisionConfig, causal: bool) -> None:
        width, self.causal = config.hidden_size, causal
        self.layer_norm1 = nn.LayerNorm(width, config.layer_norm_eps)
        self.self_attn = Attention(
            width, config.num_attention_heads, dropout=config.attention_dropout
        )
        self.layer_norm2 = nn.LayerNorm(width, config.layer_norm_eps)
        self.mlp = FeedForward(width, config.intermediate_size, config.hidden_act)

    def __call__(self, x: Tensor) -> Tensor:
        normal = self.layer_norm1(x)
        x = x + (self.self_attn.causal(normal) if self.causal else self.self_attn(normal))
        return x + self.mlp(self.layer_norm2(x))


class ClipText(Pretrained):
    """The text tower, which Stable Diffusion also uses alone."""

    config_type = ClipTextConfig
    renames: ClassVar[Renames] = _RENAMES
    _older_names: ClassVar[Renames] = {r"^text_model\.": ""}
    _harmless = r"vision_model\..*|(text|visual)_projection\.weight|logit_scale"

    def __init__(self, config: ClipTextConfig) -> None:
        width, self.config = config.hidden_size, config
        self.token_embedding = nn.Embedding(config.vocab_size, width)
        self.position_embedding = nn.Embedding(config.max_position_embeddings, width)
        self.blocks = [Block(config, causal=True) for _ in range(config.num_hidden_layers)]
        self.final_layer_norm = nn.LayerNorm(width, config.layer_norm_eps)

    def __call__(self, tokens: Tensor) -> Tensor:
        """A vector for each token."""
        return self.final_layer_norm(self.hidden_states(tokens)[-1])

    def hidden_states(self, tokens: Tensor) -> list[Tensor]:
        """The embedded tokens, and the output of each block."""
        length, most = tokens.shape[1], self.config.max_position_embeddings
        if length > most:
            raise ModelError(f"the text has {length} tokens, past the context length of {most}")
        states = [self.token_embedding(tokens) + self.position_embedding.weight[:length]]
        for block in self.blocks:
            states.append(block(states[-1]))
        return states

    def pooled(self, tokens: Tensor) -> Tensor:
        """A vector for each text: that of its end token, which has attended to all the others."""
        # Older configurations give 2 by mistake. Their end token is the highest of all.
        end = self.config.eos_token_id
        ends = (tokens if end == 2 else (tokens == end).int()).argmax(1)
        return self(tokens)[Tensor.arange(tokens.shape[0]), ends]


class ProjectedClipText(ClipText):
    """The text tower with the projection of its pooled output, as SDXL has it."""

    def __init__(self, config: ClipTextConfig) -> None:
        super().__init__(config)
        self.text_projection = nn.Linear(config.hidden_size, config.projection_dim, bias=False)

    def pooled(self, tokens: Tensor) -> Tensor:
        return self.text_projection(super().pooled(tokens))


class ClipVision:
    """A vision transformer, which gives a vector for each image."""

    def __init__(self, config: ClipVisionConfig) -> None:
        width, patch = config.hidden_size, config.patch_size
        self.patch_embedding = nn.Conv2d(config.num_channels, width, patch, patch, bias=False)
        self.class_embedding = Tensor.randn(width)
        self.position_embedding = nn.Embedding((config.image_size // patch) ** 2 + 1, width)
        self.pre_layernorm = nn.LayerNorm(width, config.layer_norm_eps)
        self.blocks = [Block(config, causal=False) for _ in range(config.num_hidden_layers)]
        self.post_layernorm = nn.LayerNorm(width, config.layer_norm_eps)

    def __call__(self, images: Tensor) -> Tensor:
        patches = self.patch_embedding(images).flatten(2).transpose(1, 2)
        x = self.class_embedding.expand(patches[:, :1].shape).cat(patches, dim=1)
        x = self.pre_layernorm(x + self.position_embedding.weight).sequential(self.blocks)
        return self.post_layernorm(x[:, 0])


class Clip(Pretrained):
    """Embeds images and texts in one space."""

    config_type = ClipConfig
    renames: ClassVar[Renames] = _RENAMES

    def __init__(self, config: ClipConfig) -> None:
        text, vision, shared = config.text_config, config.vision_config, config.projection_dim
        self.text_model, self.vision_model = ClipText(text), ClipVision(vision)
        self.text_projection = nn.Linear(text.hidden_size, shared, bias=False)
        self.visual_projection = nn.Linear(vision.hidden_size, shared, bias=False)
        self.logit_scale = Tensor(math.log(1 / 0.07))

    def __call__(self, images: Tensor, tokens: Tensor) -> Tensor:
        """How well each text fits each image, as logits that are (images, texts)."""
        return self.embed_images(images) @ self.embed_texts(tokens).T * self.logit_scale.exp()

    def embed_images(self, images: Tensor) -> Tensor:
        return self.visual_projection(self.vision_model(images)).normalize()

    def embed_texts(self, tokens: Tensor) -> Tensor:
        return self.text_projection(self.text_model.pooled(tokens)).normalize()

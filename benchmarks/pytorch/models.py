"""The models, as `transformers` builds them, with random weights and dropout off."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Row(NamedTuple):
    title: str
    architecture: str
    settings: dict[str, Any]
    inputs: str
    """The name of the function that makes them."""
    sizes: dict[str, tuple[int, int]]
    """For each device, the batch and the length or the side."""
    trains: bool


def _sizes(cpu: tuple[int, int], gpu: tuple[int, int]) -> dict[str, tuple[int, int]]:
    return {"CPU": cpu, "CUDA": gpu}


_SMOL = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30}
_SMOL |= {"num_attention_heads": 9, "num_key_value_heads": 3, "vocab_size": 49152}
_QWEN = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
_QWEN |= {"num_attention_heads": 14, "num_key_value_heads": 2}
_TIED = {"tie_word_embeddings": True}
_RESNET18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}
_IMAGENET = {"num_labels": 1000}
_ROBERTA = {"max_position_embeddings": 514}
_T5 = {"decoder_start_token_id": 0}

_TEXT, _LONG = _sizes((4, 128), (32, 512)), _sizes((1, 256), (8, 1024))
_IMAGES, _FEW_IMAGES = _sizes((8, 224), (128, 224)), _sizes((2, 224), (64, 224))

ROWS = {
    "bert": Row("BERT-base", "BertForSequenceClassification", {}, "padded", _TEXT, True),
    "gpt2": Row("GPT-2", "GPT2LMHeadModel", {}, "text", _LONG, True),
    "t5": Row("T5-small", "T5ForConditionalGeneration", _T5, "text", _TEXT, True),
    "vit": Row("ViT-B/16", "ViTForImageClassification", _IMAGENET, "images", _FEW_IMAGES, True),
    "resnet18": Row(
        "ResNet-18", "ResNetForImageClassification", _RESNET18 | _IMAGENET, "images", _IMAGES, True
    ),
    "distilbert": Row("DistilBERT", "DistilBertForMaskedLM", {}, "text", _TEXT, True),
    "smollm2": Row("SmolLM2-135M", "LlamaForCausalLM", _SMOL | _TIED, "text", _LONG, False),
    "qwen2": Row("Qwen2-0.5B", "Qwen2ForCausalLM", _QWEN | _TIED, "text", _LONG, False),
    "roberta": Row("RoBERTa-base", "RobertaForMaskedLM", _ROBERTA, "padded", _TEXT, False),
    "resnet50": Row(
        "ResNet-50", "ResNetForImageClassification", _IMAGENET, "images", _IMAGES, False
    ),
    "convnext": Row(
        "ConvNeXt-T", "ConvNextForImageClassification", _IMAGENET, "images", _IMAGES, False
    ),
    "whisper": Row(
        "Whisper-tiny",
        "WhisperForConditionalGeneration",
        {},
        "speech",
        _sizes((1, 64), (32, 128)),
        False,
    ),
}


def built(row: Row, device: str, small: bool) -> tuple[Any, dict[str, Any]]:
    """The model and its inputs, which are the same in every process."""
    import torch
    import transformers

    kind = getattr(transformers, row.architecture)
    config = kind.config_class(**row.settings)
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, 0.0)
    config.use_cache = False
    torch.manual_seed(0)
    batch, size = row.sizes[device]
    with torch.device(device.lower()):
        inputs = _INPUTS[row.inputs](config, 2 if small else batch, 32 if small else size)
        model = kind(config).train(row.trains)
    return model, inputs if row.trains else {k: x for k, x in inputs.items() if k != "labels"}


def _text(config: Any, batch: int, length: int) -> dict[str, Any]:
    import torch

    tokens = torch.randint(3, config.vocab_size, (batch, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _padded(config: Any, batch: int, length: int) -> dict[str, Any]:
    import torch

    mask = torch.arange(length) < torch.linspace(length, length // 2, batch)[:, None]
    labels = torch.randint(config.num_labels, (batch,))
    return _text(config, batch, length) | {"attention_mask": mask.long(), "labels": labels}


def _images(config: Any, batch: int, side: int) -> dict[str, Any]:
    import torch

    side = config.image_size if config.model_type == "vit" else side
    labels = torch.randint(config.num_labels, (batch,))
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": labels}


def _speech(config: Any, batch: int, length: int) -> dict[str, Any]:
    import torch

    features = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions)
    tokens = _text(config, batch, length)["input_ids"]
    return {"input_features": features, "decoder_input_ids": tokens}


_INPUTS: dict[str, Callable[[Any, int, int], dict[str, Any]]] = {
    each.__name__.lstrip("_"): each for each in (_text, _padded, _images, _speech)
}

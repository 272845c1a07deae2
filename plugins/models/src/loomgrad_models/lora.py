"""Low-rank adaptation, with the settings and the files of the peft library."""

from __future__ import annotations

import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, Literal

import msgspec

from loomgrad import Tensor, autocast, nn
from loomgrad.extend import replacing
from loomgrad.helpers import get_child
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.config import Config, Count, Finite, Probability
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.packed_layers import ComputedLayer, PackedEmbedding, PackedLinear, install
from loomgrad_models.saving import Savable

__all__ = ["LoraConfig", "add_lora", "load_adapter", "merge_lora", "save_adapter"]

_USUAL_TARGETS = "q_proj", "v_proj", "c_attn", "query", "value"
_HEADS = r"lm_head|cls\..*"
_PREFIX = "base_model.model."
_MATCH_SECONDS = 3
_MATCHER = """
import json, re, sys
pattern, names = json.load(sys.stdin)
print(json.dumps([bool(re.fullmatch(pattern, name)) for name in names]))
"""


class LoraConfig(Config, frozen=True):
    """`target_modules` has the endings of layers' names in transformers' files.

    As text, it is a regular expression for the whole name, or "all-linear".
    """

    _harmless = (
        r"auto_mapping|base_model_name_or_path|fan_in_fan_out|inference_mode|megatron_core"
        r"|peft_version|qalora_group_size|revision|task_type"
    )

    r: Count = 8
    lora_alpha: Finite = 8
    lora_dropout: Probability = 0.0
    target_modules: Sequence[str] | str | None = None
    use_rslora: bool = False
    peft_type: Literal["LORA"] = "LORA"
    bias: Literal["none"] = "none"
    init_lora_weights: Literal["gaussian"] | bool = True  # others change the base weights

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        # This 0 names the first layer, and would pass for a setting that is turned off.
        if settings.get("layers_to_transform") in (0, [0]):
            raise ValueError("the setting layers_to_transform is not supported")
        return settings

    def __post_init__(self) -> None:
        if self.r < 1:
            raise ValueError(f"LoRA's rank must be positive, not {self.r}")
        if isinstance(self.target_modules, str):
            try:
                re.compile(self.target_modules)
            except (re.error, OverflowError) as error:
                raise ValueError(f"target_modules is not a regular expression: {error}") from None

    def _targets(self, names: list[str]) -> list[bool]:
        if self.target_modules == "all-linear":
            return [not re.fullmatch(_HEADS, name) for name in names]
        if isinstance(self.target_modules, str):
            return _matches(self.target_modules, names)
        endings = tuple(f".{each}" for each in self.target_modules or _USUAL_TARGETS)
        return [f".{name}".endswith(endings) for name in names]


def _matches(pattern: str, names: list[str]) -> list[bool]:
    """In another process, since `re` may backtrack for years and has no time limit."""
    command, given = [sys.executable, "-I", "-S", "-c", _MATCHER], json.dumps([pattern, names])
    try:
        output = subprocess.check_output(command, input=given.encode(), timeout=_MATCH_SECONDS)
    except subprocess.TimeoutExpired:
        raise ModelError(
            f"target_modules {pattern!r} takes over {_MATCH_SECONDS} s to match the layers' names:"
            " simplify the regular expression, or list the layers"
        ) from None
    except (OSError, subprocess.CalledProcessError) as error:
        raise ModelError(f"Python could not be run to match target_modules {pattern!r}") from error
    return list(json.loads(output))


class LoraLinear(ComputedLayer):
    """`base_layer(x)` plus a product of two thin float32 matrices, which by default starts at 0."""

    def __init__(self, base_layer: nn.Linear | PackedLinear, config: LoraConfig) -> None:
        self.base_layer, self.config, weight = base_layer, config, base_layer.weight
        (outputs, inputs), rank = weight.shape, config.r
        options = {"device": weight.device, "dtype": "float32"}
        if config.init_lora_weights == "gaussian":
            self.lora_A = Tensor.normal(rank, inputs, std=1 / rank, **options)
        else:
            self.lora_A = Tensor.uniform(rank, inputs, low=-(b := inputs**-0.5), high=b, **options)
        if config.init_lora_weights:
            self.lora_B = Tensor.zeros(outputs, rank, **options)
        else:
            self.lora_B = Tensor.uniform(outputs, rank, low=-(b := rank**-0.5), high=b, **options)
        self.scaling = config.lora_alpha / (math.sqrt(rank) if config.use_rslora else rank)

    @property
    def weight(self) -> Tensor:
        base = self.base_layer.weight
        with autocast(enabled=False):
            return (base + self.lora_B @ self.lora_A * self.scaling).cast(base.dtype)

    @property
    def bias(self) -> Tensor | None:  # type: ignore[override]
        return self.base_layer.bias

    def __call__(self, x: Tensor) -> Tensor:
        y, dropout = self.base_layer(x), self.config.lora_dropout
        thin = (x.dropout(dropout) if dropout else x).linear(self.lora_A.T)
        return (y + thin.linear(self.lora_B.T) * self.scaling).cast(y.dtype)


def _layers(model: object) -> Iterator[tuple[str, str, Any]]:
    """Each linear layer, with its path and its name in files."""
    kinds: Any = nn.Linear, ComputedLayer
    for path, layer in nn.state.get_state_dict(model, tensor_type=kinds).items():
        name = model._saved_name(f"{path}.weight") if isinstance(model, Savable) else path
        if not isinstance(layer, PackedEmbedding) and ".experts." not in path:
            yield path, name.removesuffix(".weight"), layer


def _adapters(model: object) -> list[tuple[str, str, LoraLinear]]:
    if not (found := [each for each in _layers(model) if isinstance(each[2], LoraLinear)]):
        raise ModelError("this model has no LoRA adapters")
    return found


def _made_for(model: object, config: LoraConfig) -> list[tuple[str, str, LoraLinear]]:
    layers = list(_layers(model))
    if any(isinstance(layer, LoraLinear) for *_, layer in layers):
        raise ModelError("this model already has LoRA adapters: merge them first")
    if not (chosen := [*compress(layers, config._targets([name for _, name, _ in layers]))]):
        names = sorted({name.rpartition(".")[2] for _, name, _ in layers})
        wanted = config.target_modules or _USUAL_TARGETS
        raise ModelError(f"no layer matches {wanted}: this model has {', '.join(names)}")
    for path, name, _ in chosen:
        owner = path.rpartition(".")[0]
        if owner and getattr(get_child(model, owner), "is_tiled", False):
            raise ModelError(
                f"{name} cannot have an adapter: a GGUF file orders its heads unlike peft's files"
            )
    return [(path, name, LoraLinear(layer, config)) for path, name, layer in chosen]


def _put_in(model: object, adapters: list[tuple[str, str, LoraLinear]]) -> list[Tensor]:
    for each in nn.state.get_parameters(model):
        each.requires_grad = False
    for path, _, adapter in adapters:
        install(model, path, adapter)
    return [each for *_, adapter in adapters for each in (adapter.lora_A, adapter.lora_B)]


def add_lora(model: object, config: LoraConfig) -> list[Tensor]:
    """Freezes `model`, gives the targeted layers adapters, and lists the tensors to train."""
    return _put_in(model, _made_for(model, config))


def merge_lora(model: object) -> None:
    """Adds each adapter to its layer's weight, and removes it. The weights stay frozen."""
    for path, _, adapter in _adapters(model):
        merged = nn.Linear(0, 0, bias=False)
        merged.weight = adapter.weight.detach().clone().requires_grad_(False).realize()
        merged.bias = adapter.bias
        install(model, path, merged)


def _tensors(adapters: list[tuple[str, str, LoraLinear]]) -> dict[str, Tensor]:
    return {
        f"{_PREFIX}{name}.{part}.weight": getattr(adapter, part)
        for _, name, adapter in adapters
        for part in ("lora_A", "lora_B")
    }


def save_adapter(model: object, save_directory: str | os.PathLike[str]) -> None:
    """Writes the adapters alone, as a folder that peft and `load_adapter` read."""
    adapters, folder = _adapters(model), Path(save_directory).expanduser()
    settings = msgspec.to_builtins(adapters[0][2].config)
    settings["target_modules"] = [name for _, name, _ in adapters]
    settings["fan_in_fan_out"] = any(".c_" in name for _, name, _ in adapters)  # as GPT-2's are
    if isinstance(model, Savable) and model._source is not None:
        settings["base_model_name_or_path"] = model._source[0]
    folder.mkdir(parents=True, exist_ok=True)
    nn.state.safe_save(_tensors(adapters), folder / "adapter_model.safetensors", {"format": "pt"})
    with replacing(folder / "adapter_config.json") as partial:
        partial.write_text(json.dumps(settings, indent=2), "utf-8")


def load_adapter(model: object, source: str | os.PathLike[str]) -> list[Tensor]:
    """`add_lora`, with the settings and the weights of a folder or of a name on the hub."""
    folder = Folder(source)
    adapters = _made_for(model, folder.json("adapter_config.json", LoraConfig))
    checkpoint, targets = (
        Checkpoint(folder, folder.tensors("adapter_model").items()),
        _tensors(adapters),
    )
    values = {name: checkpoint.take(name) for name in targets}
    checkpoint.finish()
    for name, target in targets.items():
        checkpoint.check_shape(name, values[name].shape, target.shape)
        target.replace(values[name].shard_like(target).float()).realize()
    return _put_in(model, adapters)

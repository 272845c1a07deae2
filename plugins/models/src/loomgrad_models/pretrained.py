"""What all models share: loading a configuration, and weights by name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Self, TypeAlias

import numpy as np

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad.nn.gguf import Packed
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.config import Config
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.folder import Folder
from loomgrad_models.packed_layers import install_packed, is_matrix
from loomgrad_models.quantization import ACTIVATION_SCALES, Quantization, Stored, take_weight

Renames: TypeAlias = Mapping[str, str | Callable[[re.Match[str]], str]]

_ROWS_COMPARED = 4096  # at a time, which bounds the memory


class _Storage(Config, frozen=True):
    _harmless = ".*"  # the rest of the file is the model's own

    quantization_config: Quantization | None = None


class Pretrained:
    """A model that `from_pretrained` can load. Its constructor gives random weights."""

    config_type: ClassVar[type[Config]]
    weights_stem: ClassVar[str] = "model"
    renames: ClassVar[Renames] = {}
    """Regular expressions that, applied in order, turn a tensor's path into its name in files."""
    _older_names: ClassVar[Renames] = {}
    """The same, from the other names that some files use."""
    _ties: ClassVar[Mapping[str, str]] = {}
    """For each name under which files may repeat a tied tensor, that tensor's own name."""
    _harmless: ClassVar[str] = ""
    """Matches the tensors that change none of this model's results, such as other tasks' heads."""
    _source: tuple[str, str] | None = None
    """The arguments of the `Folder` that it was loaded from."""
    _stored_settings: dict[str, Any] | None = None

    def __init__(self, config: Any) -> None:
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | Folder,
        dtype: DTypeLike = "float32",
        devices: Sequence[str] = (),
        frozen: bool = False,
        shard: Callable[[Any], object] | None = None,
    ) -> Self:
        """Loads a folder or a model of the Hugging Face hub: over `devices`, or the default one.

        A tensor or a setting that changes the results and cannot be applied is a `ModelError`.
        If `frozen`, it cannot be trained: matrices that are stored narrower than `dtype` stay so,
        and are widened as they are used. With `shard=loomgrad_distributed.shard`, each rank of a
        job keeps only its part of each weight.
        """
        folder = source if isinstance(source, Folder) else Folder(source)
        config = folder.json("config.json", cls.config_type)
        quantization = folder.json("config.json", _Storage).quantization_config
        if folder.find("adapter_config.json"):
            raise ModelError(
                f"{folder} has an adapter_config.json: use `load_adapter` on its base model"
            )
        stored = folder.tensors(cls.weights_stem).items()
        checkpoint = Checkpoint(folder, ((renamed(k, cls._older_names), v) for k, v in stored))
        if getattr(config, "tie_word_embeddings", False):
            _merge_ties(checkpoint.left, cls._ties)
        try:
            model = cls(cls._fitted(config, checkpoint))
        except (ArithmeticError, LookupError, ValueError) as error:
            raise ModelError(f"{folder} describes no possible model: {summary(error)}") from error
        whole = os.path.abspath(folder.source) if os.path.isdir(folder.source) else folder.source
        model._source = whole, folder.part
        model._stored_settings = folder.json("config.json", dict[str, Any])
        if devices:
            model.shard_(devices)
        if shard is not None:
            shard(model)
        state = nn.state.get_state_dict(model)
        # A BatchNorm's counter matters to no result.
        paths = {model._stored_name(k): k for k, v in state.items() if v.is_floating_point()}
        weights = {name: model._take(checkpoint, name, quantization) for name in paths}
        checkpoint.finish(model._unused() + (f"|{ACTIVATION_SCALES}" if quantization else ""))
        for name, path in paths.items():
            target, weight = state[path], weights.pop(name)
            value = cls._rearranged(name, weight.decode())
            checkpoint.check_shape(name, value.shape, target.shape)
            value = value.shard_like(target)
            cast = value.cast(dtype)
            packed = weight if isinstance(weight, Packed) else Packed(value)
            is_narrower = packed.data.element_size() < cast.element_size()
            if frozen and is_narrower and is_matrix(model, path):
                packed.data.realize()
                install_packed(model, path.removesuffix(".weight"), packed, dtype)
                if shard is not None:
                    shard(model)
                continue
            target.replace(cast_for(path, value, dtype)).realize()
        return model

    def shard_(self, devices: Sequence[str]) -> Self:
        """Divides the weights, and so the work of each layer, among `devices`."""
        raise ModelError(f"{type(self).__name__} cannot be divided among devices, as Llama can")

    def _stored_name(self, path: str) -> str:
        return renamed(path, self.renames)

    def _take(
        self, checkpoint: Checkpoint[Tensor], name: str, quantization: Quantization | None
    ) -> Stored:
        return take_weight(checkpoint, name, quantization)

    def _unused(self) -> str:
        """`_harmless`, and whatever the configuration adds to it."""
        return self._harmless

    @classmethod
    def _fitted(cls, config: Any, checkpoint: Checkpoint[Tensor]) -> Any:
        """The configuration, corrected where the tensors overrule it."""
        return config

    @classmethod
    def _rearranged(cls, name: str, tensor: Tensor) -> Tensor:
        """A stored tensor in the layout that the model has it in."""
        return tensor


def cast_for(path: str, value: Tensor, dtype: DTypeLike) -> Tensor:
    """Some tensors are made of many small updates, which 16 bits would round away."""
    is_delicate = path.endswith((".running_mean", ".running_var", ".e_score_correction_bias"))
    cast = value.cast(dtype)
    return value.float() if is_delicate and cast.element_size() < 4 else cast


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def _merge_ties(stored: dict[str, Tensor], ties: Mapping[str, str]) -> None:
    """Leaves each tied tensor under its own name only. A repeat that differs from it stays."""
    for repeat, own in ties.items():
        if repeat in stored and (own not in stored or _are_equal(stored[repeat], stored[own])):
            stored.setdefault(own, stored.pop(repeat))


def _are_equal(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape or not first.ndim:
        return False
    parts = [slice(at, at + _ROWS_COMPARED) for at in range(0, len(first), _ROWS_COMPARED)]
    return all(np.array_equal(first[part].numpy(), second[part].numpy()) for part in parts)

"""Finds out which language model a source holds, and loads it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import msgspec

from loomgrad.dtype import DTypeLike
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.language.decoder import Decoder
from loomgrad_models.language.families import FAMILIES, WITH_VISION
from loomgrad_models.language.generation_settings import GenerationSettings
from loomgrad_models.language.gguf_model import load_gguf
from loomgrad_models.language.gpt2 import GPT2
from loomgrad_models.language.llama import Llama
from loomgrad_models.language.vocabulary import Vocabulary

_ARCHITECTURES: dict[str, type[Decoder]] = {"gpt2": GPT2}
_ARCHITECTURES |= dict.fromkeys([*FAMILIES, *WITH_VISION], Llama)


class _Kind(msgspec.Struct):
    model_type: str


def load(
    source: str | os.PathLike[str],
    dtype: DTypeLike = "float32",
    devices: Sequence[str] = (),
    frozen: bool = False,
) -> tuple[Decoder, Vocabulary]:
    """A model from the Hugging Face hub, a folder or a GGUF file, which computes in `dtype`.

    Given `devices`, each holds a share of every layer. For `frozen`, see `from_pretrained`.
    """
    folder = Folder(source)
    if os.path.isfile(folder.source):
        return load_gguf(folder.source, dtype, devices)
    if folder.source.lower().endswith(".gguf") and not os.path.isdir(folder.source):
        raise ModelError(f"there is no file {folder}")
    kind = folder.json("config.json", _Kind).model_type
    if kind not in _ARCHITECTURES:
        raise ModelError(
            f"{folder} has the architecture {kind!r}; text is generated with"
            f" {', '.join(_ARCHITECTURES)}"
        )
    vocabulary = Vocabulary.from_folder(folder)
    model = _ARCHITECTURES[kind].from_pretrained(folder, dtype, devices, frozen)
    if folder.find(name := "generation_config.json"):
        stated = folder.json(name, dict[str, Any])
        model.generation_settings = GenerationSettings.parse(stated, folder)
    return model, vocabulary

"""Writes a model as a folder that both transformers and `from_pretrained` load."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import msgspec

from loomgrad import Tensor, nn
from loomgrad.extend import replacing
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.packed_layers import ComputedLayer
from loomgrad_models.pretrained import Pretrained, Renames, renamed

_COMPANIONS = (
    "tokenizer.json tokenizer_config.json vocab.txt special_tokens_map.json added_tokens.json"
    " chat_template.jinja generation_config.json"
).split()


class Savable(Pretrained):
    """A model that can be fine-tuned and saved."""

    config: Any
    _saved_prefixes: ClassVar[Renames] = {}
    """Restores what `_older_names` takes off the names that transformers writes."""

    @property
    def _architecture(self) -> str:
        """The name of its class in transformers."""
        raise NotImplementedError

    def _saved_name(self, path: str) -> str:
        return renamed(self._stored_name(path), self._saved_prefixes)

    def save_pretrained(self, save_directory: str | os.PathLike[str]) -> None:
        """Writes the weights, the configuration, and the tokenizer that it was loaded with.

        LoRA adapters are merged into what is written, and stay as they are in the model.
        """
        folder = Path(save_directory).expanduser()
        if (folder / "adapter_config.json").exists():
            raise ModelError(f"{folder} holds an adapter, which would be applied twice")
        tensors = self._saved_tensors()
        settings = self._saved_settings() | {"dtype": next(iter(tensors.values())).dtype.name}
        folder.mkdir(parents=True, exist_ok=True)
        nn.state.safe_save(tensors, folder / f"{self.weights_stem}.safetensors", {"format": "pt"})
        with replacing(folder / "config.json") as partial:
            partial.write_text(json.dumps(settings, indent=2, sort_keys=True), "utf-8")
        for path in self._companions():  # last, since the hub may be out of reach by now
            with replacing(folder / path.name) as partial:
                partial.write_bytes(path.read_bytes())

    def _companions(self) -> Iterator[Path]:
        if self._source is None:
            return
        source = Folder(*self._source)
        is_gone = os.path.isabs(source.source) and not os.path.isdir(source.source)
        yield from filter(None, map(source.find, () if is_gone else _COMPANIONS))

    def _saved_tensors(self) -> dict[str, Tensor]:
        # Each rearrangement is its own inverse.
        return {
            self._saved_name(path): self._rearranged(self._stored_name(path), each)
            for path, each in _weights_of(self)
        }

    def _own_settings(self) -> dict[str, Any]:
        if self._stored_settings is None:
            settings = msgspec.to_builtins(self.config)
            return {k: x for k, x in settings.items() if x is not None or k == "pad_token_id"}
        outdated = "quantization_config", "torch_dtype"
        return {k: x for k, x in self._stored_settings.items() if k not in outdated}

    def _saved_settings(self) -> dict[str, Any]:
        settings, tied = self._own_settings(), self.config.tie_word_embeddings
        return settings | {"architectures": [self._architecture], "tie_word_embeddings": tied}


def _weights_of(model: object) -> Iterator[tuple[str, Tensor]]:
    kinds: Any = Tensor, ComputedLayer
    parts: dict[str, Any] = nn.state.get_state_dict(model, tensor_type=kinds)
    for path, part in parts.items():
        if isinstance(part, Tensor):
            yield path, part.detach()
            continue
        yield f"{path}.weight", part.weight.detach()
        if part.bias is not None:
            yield f"{path}.bias", part.bias.detach()

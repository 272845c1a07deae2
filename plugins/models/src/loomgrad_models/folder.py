"""A model's files in Hugging Face's layout, on this machine or on the hub."""

from __future__ import annotations

import functools
import json
import os
from http import HTTPStatus
from pathlib import Path, PureWindowsPath
from typing import TypeVar, cast

import msgspec
from tokenizers import Tokenizer

from loomgrad import Tensor, nn
from loomgrad.extend import refuse_lfs_pointer
from loomgrad_models.config import Config
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.hub_answers import HubAnswers

T = TypeVar("T")

_CHECK_THE_NAME = "check the name, and your access if the model is gated"


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


class Folder:
    """`source` is a folder, or else a name on the hub, whose files are fetched as needed.

    `part` is the subfolder that holds one network of a pipeline.
    """

    def __init__(self, source: str | os.PathLike[str], part: str = "") -> None:
        self.source, self.part = os.path.expanduser(source), part

    def __str__(self) -> str:
        return f"{self.source}/{self.part}" if self.part else self.source

    def find(self, name: str) -> Path | None:
        """The file's path on this machine, or None if the model has no such file."""
        written = PureWindowsPath(name)  # which knows both separators, and drives
        if written.anchor or ".." in written.parts:
            raise ModelError(f"{self} names the file {name!r}, which is outside its folder")
        if not os.path.isdir(self.source):
            return self._on_hub(name)
        if not os.path.isfile(path := Path(self.source, self.part, name)):
            return None
        refuse_lfs_pointer(path)
        return path

    def file(self, name: str) -> Path:
        if path := self.find(name):
            return path
        if os.path.isdir(self.source):
            raise ModelError(f"{self} has no {name}")
        raise self._unfetched(name, _CHECK_THE_NAME)

    def _unfetched(self, name: str, advice: str) -> ModelError:
        return ModelError(
            f"{self} is not a folder, and its {name} could not be fetched from the Hugging Face"
            f" hub: {advice}"
        )

    def _on_hub(self, name: str) -> Path | None:
        answers, whole = self._answers, f"{self.part}/{name}"
        if whole in answers.files:
            return Path(known) if (known := answers.files[whole]) else None
        path = self._download(name)
        from huggingface_hub import constants

        if path or not constants.HF_HUB_OFFLINE:  # offline, a file may only seem to be absent
            answers.note(whole, path)
        return path

    @functools.cached_property
    def _answers(self) -> HubAnswers:
        return HubAnswers(self.source)

    def _download(self, name: str) -> Path | None:
        import huggingface_hub  # slow to import, and a local folder does without it
        from huggingface_hub import errors

        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name, subfolder=self.part))
        except errors.LocalEntryNotFoundError as error:
            if self._is_known_absent(name, error.__cause__):
                return None
            advice = "check the connection, or set HF_HUB_OFFLINE=1 to use only the cached files"
            raise self._unfetched(name, advice) from error
        except errors.EntryNotFoundError:
            return None
        except errors.RepositoryNotFoundError as error:
            raise self._unfetched(name, _CHECK_THE_NAME) from error
        except errors.HFValidationError:
            raise ModelError(f"{self} is neither a model's folder nor a name on the hub") from None
        except Exception as error:  # the types are those of whichever HTTP client it uses
            raise ModelError(f"cannot fetch {name} of {self}: {summary(error)}") from error

    def _is_known_absent(self, name: str, cause: BaseException | None) -> bool:
        """Tells a file that does not exist from one that a fault kept from being fetched."""
        import huggingface_hub

        if huggingface_hub.constants.HF_HUB_OFFLINE:  # the cache then stands for the folder
            return True
        answer = (
            cause.response if isinstance(cause, huggingface_hub.errors.HfHubHTTPError) else None
        )
        if answer is not None and answer.status_code == HTTPStatus.NOT_FOUND:  # a mirror's way
            return True
        path = f"{self.part}/{name}" if self.part else name
        cached = huggingface_hub.try_to_load_from_cache(self.source, path)
        return cached is huggingface_hub._CACHED_NO_EXIST

    def json(self, name: str, schema: type[T]) -> T:
        """A JSON file, checked against `schema`."""
        path = self.file(name)
        try:
            # Python's own parser, since these files are written by it and may hold Infinity.
            stored = json.loads(path.read_bytes())
            if isinstance(schema, type) and issubclass(schema, Config):
                return cast(T, schema._parse(stored))
            return msgspec.convert(stored, schema, strict=False)
        except (OSError, ValueError, RecursionError) as error:
            raise ModelError(f"cannot use {path}: {summary(error)}") from error

    def tokenizer(self) -> Tokenizer:
        path = self.file("tokenizer.json")
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the only type that the library raises
            raise ModelError(f"cannot use {path}: {summary(error)}") from error
        # Some files keep these settings from training, and they would change a text silently.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def tensors(self, stem: str = "model") -> dict[str, Tensor]:
        """The weights of one safetensors file or of all its shards, not yet read."""
        whole, index = f"{stem}.safetensors", f"{stem}.safetensors.index.json"
        if self.find(whole) or not self.find(index):
            return nn.state.safe_load(self.file(whole))
        files = self.json(index, _ShardIndex).weight_map
        shards = {file: nn.state.safe_load(self.file(file)) for file in sorted({*files.values()})}
        listed = {name: shards[file][name] for name, file in files.items() if name in shards[file]}
        # A tensor that the index leaves out is part of the model all the same.
        return {name: each for shard in shards.values() for name, each in shard.items()} | listed

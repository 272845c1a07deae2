"""A vector for each text, from a BERT in the layout of the sentence-transformers library."""

from __future__ import annotations

import math
import os
import posixpath
import threading
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
import numpy as np
from numpy.typing import NDArray

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.dtype import DTypeLike
from loomgrad_models.bert import Bert
from loomgrad_models.config import Config, Count
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.language.vocabulary import Vocabulary

__all__ = ["Embedder"]

_MOST_ROWS = 32

# Each takes (batch, time, width) and a mask of (batch, time, 1). Several are joined in this order.
_POOLS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": lambda x, mask: x[:, 0],
    "max": lambda x, mask: mask.where(x, -math.inf).max(1),
    "mean": lambda x, mask: mask.where(x, 0).sum(1) / mask.sum(1),
    "mean_sqrt_len": lambda x, mask: mask.where(x, 0).sum(1) / mask.sum(1).sqrt(),
}


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _Encoding(Config, frozen=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class _Prompts(msgspec.Struct):
    prompts: dict[str, str] = msgspec.field(default_factory=dict)
    default_prompt_name: str | None = None


class _Pooling(Config, frozen=True):
    _harmless = r"(word_)?embedding_dimension"

    pooling_mode: str | None = None
    pooling_mode_cls_token: bool = False
    pooling_mode_max_tokens: bool = False
    pooling_mode_mean_tokens: bool = True
    pooling_mode_mean_sqrt_len_tokens: bool = False
    include_prompt: Literal[True] = True

    def __post_init__(self) -> None:
        if not self.modes or self.modes[0] not in _POOLS:
            raise ValueError(f"the pooling_mode must be one of {', '.join(_POOLS)}")

    @property
    def modes(self) -> list[str]:
        if self.pooling_mode:
            return [self.pooling_mode]
        return [
            x for x, is_on in zip(_POOLS, msgspec.structs.astuple(self)[1:5], strict=True) if is_on
        ]


class Embedder:
    """Pools and normalises as the folder's modules.json says. Without one, it takes the mean.

    Threads may share it. Texts are cut to `max_length` tokens, as in sentence-transformers.
    """

    def __init__(self, source: str | os.PathLike[str], dtype: DTypeLike = "float32") -> None:
        folder = Folder(source)
        modules = _optional(folder, "modules.json", list[_Module])
        kinds = [each.type.rpartition(".")[2] for each in modules]
        usual = ["Transformer", "Pooling", "Normalize"]
        if kinds not in ([], usual[:2], usual):
            raise ModelError(
                f"{folder} has the modules {', '.join(kinds)}; only a Transformer, a Pooling and"
                " a Normalize can be applied"
            )
        for each in modules[:2]:  # which refuses a path that leads outside
            folder.file(posixpath.join(each.path, "config.json"))
        encoder = Folder(source, modules[0].path) if modules else folder
        pooling = _Pooling()
        if modules:
            pooling = Folder(source, modules[1].path).json("config.json", _Pooling)
        encoding = _optional(encoder, "sentence_bert_config.json", _Encoding)
        prompts = _optional(folder, "config_sentence_transformers.json", _Prompts)
        self.model = Bert.from_pretrained(encoder, dtype)
        most = self.model.config.max_position_embeddings
        self.max_length: int = min(encoding.max_seq_length or most, most)
        self.width: int = self.model.config.hidden_size * len(pooling.modes)
        self._modes, self._normalizes = pooling.modes, kinds == usual
        self._prompt: str = prompts.prompts.get(prompts.default_prompt_name, "")
        self._lowers: bool = encoding.do_lower_case
        self._vocabulary = Vocabulary.from_folder(encoder)
        self._vocabulary.tokenizer.enable_truncation(self.max_length)
        self._lock = threading.Lock()

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """(texts, `width`)."""
        if isinstance(texts, str):
            raise ModelError("give a list of texts, even for one")
        return self.of_tokens([self.encode(text) for text in texts])

    def encode(self, text: str, cut: bool = True) -> list[int]:
        """Unless `cut`, a text of over `max_length` tokens is an error."""
        text = (self._prompt + text).strip()
        tokens = self._vocabulary.encode(text := text.lower() if self._lowers else text)
        is_full = len(tokens) == self.max_length
        if not cut and is_full and self._vocabulary.tokenizer.encode(text).overflowing:
            raise ModelError(f"a text has more than the model's {self.max_length} tokens")
        return tokens

    def of_tokens(self, texts: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """The same for texts that `encode` gave."""
        known = self.model.config.vocab_size
        for text in texts:
            if not 0 < len(text) <= self.max_length:
                raise ModelError(f"a text must have 1 to {self.max_length} tokens, not {len(text)}")
            if unknown := [token for token in text if not 0 <= token < known]:
                raise ModelError(f"token {unknown[0]} is not among the model's {known}")
        vectors = np.empty((len(texts), self.width), np.float32)
        order = sorted(range(len(texts)), key=lambda at: len(texts[at]))  # so little is padding
        for first in range(0, len(order), _MOST_ROWS):
            batch = order[first : first + _MOST_ROWS]
            tokens = np.full((_MOST_ROWS, self.max_length), -1, np.int32)
            for row, at in enumerate(batch):
                tokens[row, : len(texts[at])] = texts[at]
            rows = Variable("rows", 1, _MOST_ROWS).bind(len(batch))
            length = Variable("length", 1, self.max_length).bind(len(texts[batch[-1]]))
            with self._lock:
                vectors[batch] = self._run(Tensor(tokens)[:rows, :length]).numpy()
        return vectors

    @TinyJit
    def _run(self, tokens: Tensor) -> Tensor:
        """Padding is -1."""
        with Tensor.train(False):
            x, mask = self.model(tokens.maximum(0), tokens >= 0).float(), (tokens >= 0)[..., None]
            pooled = Tensor.cat(*[_POOLS[mode](x, mask) for mode in self._modes], dim=-1)
            norms = pooled.square().sum(-1, keepdim=True).sqrt().maximum(1e-12)
            return pooled / norms if self._normalizes else pooled


def _optional(folder: Folder, name: str, schema: Any) -> Any:
    return folder.json(name, schema) if folder.find(name) else schema()

"""Keeps a special token that someone has typed, such as `<|im_end|>`, from being read as one."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping
from typing import Any

from tokenizers import Tokenizer

_MARK = "\ufdd0"  # a noncharacter, which Unicode leaves to a program's own use


class Escaper:
    """Breaks special tokens with a mark, which its `tokenizer` drops after looking for them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._original = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        texts = "|".join(re.escape(token.content) for token in added if token.special)
        self._starts = re.compile(f"(?={texts or '(?!)'}).", re.DOTALL)

    def escaped(self, value: Any) -> Any:
        """A copy of nested lists and mappings, with all their strings escaped."""
        if isinstance(value, str):
            return self._starts.sub(rf"\g<0>{_MARK}", value)
        if isinstance(value, Mapping):
            return {self.escaped(key): self.escaped(each) for key, each in value.items()}
        return [*map(self.escaped, value)] if isinstance(value, list | tuple) else value

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        settings = json.loads(self._original.to_str())
        for token in settings["added_tokens"]:  # a normalized one is looked for after the drop
            token["normalized"] &= not token["special"]
        drop = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
        steps = [step for step in (drop, settings["normalizer"]) if step]
        settings["normalizer"] = {"type": "Sequence", "normalizers": steps}
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        tokenizer.encode_special_tokens = self._original.encode_special_tokens
        return tokenizer

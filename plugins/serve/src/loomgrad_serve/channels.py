"""Tells gpt-oss's reasoning from its answer, by the headers of its messages."""

from __future__ import annotations

from typing import Literal

from tokenizers import Tokenizer


class Channels:
    """A header is `<|start|>assistant<|channel|>NAME<|message|>`. Other models write none."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        ids = [*map(tokenizer.token_to_id, ["<|start|>", "<|channel|>", "<|message|>"])]
        self._starts, self._end = () if None in ids else ids[:2], ids[2]
        self._decode = tokenizer.decode
        self._header: list[int] | None = None
        self._is_reasoning = False

    def of(self, token: int) -> Literal["header", "reasoning", "answer"]:
        """What the next token is a part of."""
        if self._header is None and token not in self._starts:
            return "reasoning" if self._is_reasoning else "answer"
        self._header = [*(self._header or ()), token]
        if token == self._end:
            self._is_reasoning, self._header = "analysis" in self._decode(self._header), None
        return "header"

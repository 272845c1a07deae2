"""What tokenizer_config.json and its companions add to a tokenizer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import msgspec
from tokenizers import AddedToken, Tokenizer, pre_tokenizers, processors

from loomgrad_models.errors import ModelError, summary
from loomgrad_models.folder import Folder


class _Token(msgspec.Struct):
    content: str
    single_word: bool = False
    lstrip: bool = False
    rstrip: bool = False
    normalized: bool = True
    special: bool = False


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class TokenizerSettings(msgspec.Struct):
    named: dict[str, str]
    """The text of `bos_token`, `pad_token` and so on."""
    added_tokens_decoder: dict[int, _Token] = {}
    add_bos_token: bool | None = None
    add_eos_token: bool | None = None
    add_prefix_space: bool | None = None
    split_special_tokens: bool = False
    model_max_length: float | None = None
    chat_template: str | list[_NamedTemplate] | None = None

    @staticmethod
    def from_folder(folder: Folder) -> TokenizerSettings:
        def read(name: str) -> dict[str, Any]:
            return folder.json(name, dict[str, Any]) if folder.find(name) else {}

        stored = read("tokenizer_config.json")
        if "added_tokens_decoder" not in stored:  # which took the place of these two files
            stored |= read("special_tokens_map.json")
            added = read("added_tokens.json").items()
            stored["added_tokens_decoder"] = {str(at): {"content": text} for text, at in added}
        extra = stored.get("extra_special_tokens")
        tokens = {key: value for key, value in stored.items() if key.endswith("_token")}
        named = {
            key: token.get("content") if isinstance(token, dict) else token
            for key, token in (tokens | (extra if isinstance(extra, dict) else {})).items()
            if token and isinstance(token, str | dict)
        }
        try:
            settings = msgspec.convert(stored | {"named": named}, TokenizerSettings, strict=False)
            msgspec.json.encode(settings)  # refuses half a surrogate pair, as a tokenizer would
        except ValueError as error:
            raise ModelError(f"cannot use the tokenizer in {folder}: {summary(error)}") from error
        return settings

    def add_tokens_to(self, tokenizer: Tokenizer, source: object) -> None:
        """Has the tokenizer find the added and the named tokens whole in any text."""
        present = {token.content for token in tokenizer.get_added_tokens_decoder().values()}
        for text in self.named.values():
            if text not in present and tokenizer.token_to_id(text) is not None:
                tokenizer.add_special_tokens([AddedToken(text, normalized=False)])
        for number, token in sorted(self.added_tokens_decoder.items()):
            if token.content not in present:
                tokenizer.add_tokens([AddedToken(**msgspec.structs.asdict(token))])
            if (found := tokenizer.token_to_id(token.content)) != number:
                raise ModelError(
                    f"the files of {source} number the token {token.content!r} both {number} and"
                    f" {found}"
                )

    def configure(self, tokenizer: Tokenizer, bos: int | None, eos: int | None) -> None:
        """Applies the settings for spaces and special tokens, which overrule tokenizer.json."""
        tokenizer.encode_special_tokens = self.split_special_tokens
        splitter = tokenizer.pre_tokenizer
        if isinstance(splitter, pre_tokenizers.ByteLevel) and self.add_prefix_space is not None:
            splitter.add_prefix_space = self.add_prefix_space
        if isinstance(splitter, pre_tokenizers.Metaspace) and self.add_prefix_space is False:
            splitter.prepend_scheme = "never"
        if self.add_bos_token is None and self.add_eos_token is None:
            return
        before, after = _frame_of(tokenizer)
        if self.add_bos_token is not None:
            before = [bos] if self.add_bos_token and bos is not None else []
        if self.add_eos_token is not None:
            after = [eos] if self.add_eos_token and eos is not None else []
        set_frame(tokenizer, before, after)

    def default_template(self) -> str | None:
        if not isinstance(self.chat_template, list):
            return self.chat_template
        return next((each.template for each in self.chat_template if each.name == "default"), None)


def set_frame(tokenizer: Tokenizer, before: Sequence[int], after: Sequence[int]) -> None:
    """Has the tokenizer put these special tokens around each text."""
    marks = {f"mark{token}": token for token in (*before, *after)}
    pieces = [*(f"mark{token}" for token in before), "$A", *(f"mark{token}" for token in after)]
    tokenizer.post_processor = processors.TemplateProcessing(
        pieces, special_tokens=list(marks.items())
    )


def _frame_of(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that it puts before a text, and those after."""
    sample = tokenizer.encode(tokenizer.id_to_token(0) or "a")
    marked = list(zip(sample.ids, sample.special_tokens_mask, strict=True))
    before = [token for token, _ in itertools.takewhile(lambda each: each[1], marked)]
    return before, [token for token, is_added in marked[len(before) :] if is_added]

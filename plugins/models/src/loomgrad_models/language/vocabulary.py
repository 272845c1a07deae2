"""Text to tokens and back, and conversations to text."""

from __future__ import annotations

import datetime
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NoReturn

import msgspec
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import Tokenizer

from loomgrad_models.errors import ModelError, summary
from loomgrad_models.folder import Folder


class _TokenIds(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class _AddedToken(msgspec.Struct):
    content: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None
    chat_template: str | list[_NamedTemplate] | None = None


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, the tokens that begin and end a text, and the model's chat template."""

    tokenizer: Tokenizer
    bos: int | None = None
    eos: int | None = None
    stop: frozenset[int] = frozenset()
    chat_template: str | None = None

    @staticmethod
    def from_folder(folder: Folder) -> Vocabulary:
        tokenizer = folder.tokenizer()
        has_settings = folder.find("generation_config.json")
        ids = folder.json("generation_config.json" if has_settings else "config.json", _TokenIds)
        ends = [ids.eos_token_id] if isinstance(ids.eos_token_id, int) else ids.eos_token_id or []
        named = _TokenizerConfig()
        if folder.find("tokenizer_config.json"):
            named = folder.json("tokenizer_config.json", _TokenizerConfig)

        def id_of(token: str | _AddedToken | None, default: int | None) -> int | None:
            text = token.content if isinstance(token, _AddedToken) else token
            return tokenizer.token_to_id(text) if text else default

        template = named.chat_template
        if path := folder.find("chat_template.jinja"):
            template = path.read_text("utf-8-sig", errors="replace")
        elif isinstance(template, list):
            template = next((each.template for each in template if each.name == "default"), None)
        bos = id_of(named.bos_token, ids.bos_token_id)
        eos = id_of(named.eos_token, next(iter(ends), None))
        return Vocabulary(tokenizer, bos, eos, frozenset(ends), template)

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens. An empty text is the token that begins a text."""
        return self._tokens(text, True) or ([] if self.bos is None else [self.bos])

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of a conversation, up to where the assistant's next reply starts."""
        if self.chat_template is None:
            raise ModelError("this model has no chat template: use `loomgrad generate`")
        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = lambda x, **options: json.dumps(x, ensure_ascii=False, **options)
        try:
            text = jinja.from_string(self.chat_template).render(
                messages=messages,
                add_generation_prompt=True,
                bos_token="" if self.bos is None else self.tokenizer.id_to_token(self.bos),
                eos_token="" if self.eos is None else self.tokenizer.id_to_token(self.eos),
                tools=None,
                raise_exception=_refuse,
                strftime_now=datetime.datetime.now().strftime,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise ModelError(f"the model's chat template failed: {summary(error)}") from error
        return self._tokens(text, False)

    def _tokens(self, text: str, add_special_tokens: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ModelError(f"the text is not valid UTF-8 at character {error.start}") from None
        return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `after`, in pieces that never split a character."""
        # How a token is spelt depends on the one before it: a first token loses its space.
        before, held, piece = list(after), [], ""
        for token in tokens:
            held.append(token)
            piece = self.tokenizer.decode(before + held)[len(self.tokenizer.decode(before)) :]
            if piece and not piece.endswith("\N{REPLACEMENT CHARACTER}"):
                yield piece
                before, held, piece = held, [], ""
        if piece:
            yield piece


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

"""Text to tokens and back, and conversations to text."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from tokenizers import Tokenizer

from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.language.escaping import Escaper
from loomgrad_models.tokenizer_settings import TokenizerSettings

_LONG_TEXT = 10_000  # characters


class _TokenIds(msgspec.Struct):
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, the tokens that begin and end a text, and the model's chat template."""

    tokenizer: Tokenizer
    bos: int | None = None
    eos: int | None = None
    stop: frozenset[int] = frozenset()
    chat_template: str | None = None
    named_tokens: Mapping[str, str] = field(default_factory=dict, hash=False)
    """What the template may call `pad_token`, `unk_token` and so on."""

    @staticmethod
    def from_folder(folder: Folder) -> Vocabulary:
        tokenizer, settings = folder.tokenizer(), TokenizerSettings.from_folder(folder)
        settings.add_tokens_to(tokenizer, folder)
        files = [name for name in ("generation_config.json", "config.json") if folder.find(name)]
        stated = [folder.json(name, _TokenIds) for name in files]
        begin = next((ids.bos_token_id for ids in stated if ids.bos_token_id is not None), None)
        end = next((ids.eos_token_id for ids in stated if ids.eos_token_id is not None), None)
        ends = [end] if isinstance(end, int) else end or []

        def id_of(name: str, default: int | None) -> int | None:
            if name in settings.named:
                return tokenizer.token_to_id(settings.named[name])
            return default if 0 <= (default or 0) < tokenizer.get_vocab_size() else None

        bos, eos = id_of("bos_token", begin), id_of("eos_token", next(iter(ends), None))
        settings.configure(tokenizer, bos, eos)
        template = settings.default_template()
        if path := folder.find("chat_template.jinja"):
            template = path.read_text("utf-8-sig", errors="replace")
        stop = frozenset(ends if ends or eos is None else [eos])
        return Vocabulary(tokenizer, bos, eos, stop, template, settings.named)

    def encode(self, text: str) -> list[int]:
        """A prompt's tokens. An empty text is the token that begins a text."""
        return self._tokens(text, True) or ([] if self.bos is None else [self.bos])

    def encode_chat(
        self,
        messages: Sequence[Mapping[str, object]],
        variables: Mapping[str, object] | None = None,
    ) -> list[int]:
        """The tokens of a conversation, up to where the assistant's next reply starts.

        `variables` are for the template, such as `tools`. Only the template can write a special
        token: one that is typed in a message stays text.
        """
        if self.chat_template is None:
            raise ModelError("this model has no chat template: use `loomgrad generate`")
        from loomgrad_models.language.chat import render_chat  # Jinja is slow to import

        ids = {"bos_token": self.bos, "eos_token": self.eos}
        texts = {name: self.tokenizer.id_to_token(at) for name, at in ids.items() if at is not None}
        ends = {name: text for name, text in texts.items() if text}
        given = {**(variables or {}), "messages": [*messages]}
        escaped = self._escaper.escaped(given)
        text = render_chat(self.chat_template, {**self.named_tokens, **ends, **escaped})
        return self._tokens(text, False, None if escaped == given else self._escaper.tokenizer)

    @functools.cached_property
    def template_variables(self) -> set[str]:
        """The names that the chat template takes, such as `tools` or `enable_thinking`."""
        from loomgrad_models.language.chat import variables_of

        return variables_of(self.chat_template or "")

    @functools.cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.tokenizer)

    def _tokens(
        self, text: str, add_special_tokens: bool, tokenizer: Tokenizer | None = None
    ) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ModelError(f"the text is not valid UTF-8 at character {error.start}") from None
        tokenizer = tokenizer or self.tokenizer
        if len(text) > _LONG_TEXT:  # a batch leaves the GIL to other threads meanwhile
            return list(tokenizer.encode_batch_fast([text], False, add_special_tokens)[0].ids)
        return list(tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)

    def stream(self, tokens: Iterable[int], after: Sequence[int] = ()) -> Iterator[str]:
        """The text that `tokens` add to `after`, in pieces that never split a character."""
        detokenizer = Detokenizer(self.tokenizer, after)
        yield from filter(None, map(detokenizer.add, tokens))
        if rest := detokenizer.flush():
            yield rest


class Detokenizer:
    """Gives the text that each token adds, and holds back a character that is not yet whole."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        # How a token is spelt depends on the one before it: a first token loses its space.
        self._decode, self._before = tokenizer.decode, list(after)
        self._held: list[int] = []

    def add(self, token: int) -> str:
        self._held.append(token)
        piece = self._text_held()
        if not piece or piece.endswith("\N{REPLACEMENT CHARACTER}"):
            return ""
        self._before, self._held = self._held, []
        return piece

    def flush(self) -> str:
        piece, self._held = self._text_held(), []
        return piece

    def _text_held(self) -> str:
        return str(self._decode(self._before + self._held)[len(self._decode(self._before)) :])

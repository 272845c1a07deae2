"""Text to tokens and back, and conversations to text."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec
from tokenizers import Tokenizer

from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.tokenizer_settings import TokenizerSettings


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

    def encode_chat(self, messages: Sequence[Mapping[str, str]]) -> list[int]:
        """The tokens of a conversation, up to where the assistant's next reply starts."""
        if self.chat_template is None:
            raise ModelError("this model has no chat template: use `loomgrad generate`")
        from loomgrad_models.language.chat import render_chat  # Jinja is slow to import

        ids = {"bos_token": self.bos, "eos_token": self.eos}
        texts = {name: self.tokenizer.id_to_token(at) for name, at in ids.items() if at is not None}
        ends = {name: text for name, text in texts.items() if text}
        text = render_chat(self.chat_template, messages, {**self.named_tokens, **ends})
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

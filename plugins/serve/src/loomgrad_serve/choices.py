"""Turns one job's tokens into text, up to a stop string, and into tool calls."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from loomgrad_models.language.vocabulary import Detokenizer
from loomgrad_serve.channels import Channels
from loomgrad_serve.engine import Event, Job, Logprobs
from loomgrad_serve.tool_calls import HERMES, CallForm

_TOKENS_BEFORE = 8  # of a prompt, which is enough to spell the next one


class Scored(NamedTuple):
    """A token, and where it starts in the choice's text."""

    token: int
    offset: int
    logprobs: Logprobs


@dataclass
class Delta:
    """A part of a choice, or all of it."""

    text: str = ""
    scored: list[Scored] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    finish: str | None = None
    reasoning: str = ""

    def extend(self, later: Delta) -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.scored += later.scored
        self.calls, self.finish = later.calls, later.finish


class Choice:
    """Text that may be the start of a stop string or of a call to `functions` is held back.

    If it `continues` its prompt, its first token is spelt as it would be after that. If not, it is
    an answer in a chat, whose reasoning is set apart.
    """

    def __init__(
        self,
        job: Job,
        tokenizer: Tokenizer,
        stops: Sequence[str],
        functions: Collection[str] = (),
        form: CallForm = HERMES,
        continues: bool = False,
    ) -> None:
        self.job, self._stops, self._functions = job, stops, functions
        self.tokens, self._form = 0, form
        self._triggers = form.triggers(functions) if functions else []
        self._channels = None if continues else Channels(tokenizer)
        self._reasoning = Detokenizer(tokenizer)
        self._detokenizer = Detokenizer(
            tokenizer, job.prompt[-_TOKENS_BEFORE:] if continues else ()
        )
        # These may be special tokens, which the detokenizer would leave out.
        self._tags = {tokenizer.token_to_id(tag): tag for tag in form.markers if functions}
        self._held, self._length = "", 0
        self._calls = ""  # all from the first trigger on

    def add(self, event: Event) -> Delta:
        self.tokens += 1
        delta, piece = Delta(finish=event.finish), ""
        channel = self._channels.of(event.token) if self._channels else "answer"
        if event.finish != "stop" and channel == "reasoning":
            delta.reasoning = self._reasoning.add(event.token)
        elif event.finish != "stop" and channel == "answer":
            if event.logprobs:
                delta.scored.append(Scored(event.token, self._length, event.logprobs))
            tag = self._tags.get(event.token)
            piece = self._detokenizer.flush() + tag if tag else self._detokenizer.add(event.token)
        if event.finish:
            piece += self._detokenizer.flush()
        self._length += len(piece)
        if self._calls:
            self._calls += piece
        else:
            self._release(self._held + piece, delta)
        if delta.finish:
            self.job.is_cancelled = True
            delta.calls = self._form.parse(self._calls, self._functions)
            if not delta.calls:
                delta.text += self._calls
            elif delta.finish == "stop":
                delta.finish = "tool_calls"
        return delta

    def _release(self, text: str, delta: Delta) -> None:
        marks = [*self._stops, *self._triggers]
        # The mark that ends first, which is the one that smaller tokens would have found.
        found = [(at + len(mark), at, mark) for mark in marks if (at := text.find(mark)) >= 0]
        if not found:
            end = len(text) - (0 if delta.finish else _unfinished(text, marks))
            delta.text, self._held = text[:end], text[end:]
            return
        _, at, mark = min(found)
        delta.text = text[:at]
        if mark in self._stops:
            delta.finish = "stop"
        else:
            self._calls = text[at:]


def _unfinished(text: str, marks: Sequence[str]) -> int:
    """The length of the longest end of `text` that starts a mark."""
    starts = (at for at in range(len(text)) if any(x.startswith(text[at:]) for x in marks))
    return len(text) - next(starts, len(text))

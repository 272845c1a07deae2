"""The forms in which models write tool calls. One description serves the grammar and the parser."""

from __future__ import annotations

import json
import re
import secrets
import string
from collections.abc import Collection
from typing import Any, NamedTuple

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_ID_LETTERS, _ID_LENGTH = string.ascii_letters + string.digits, 9  # as Mistral's templates demand


class CallForm(NamedTuple):
    """`opening`, one or more calls with `separator` between them, and `closing`.

    A call is one of the `heads`, with the function's name for `%s`, then its arguments as JSON, and
    `tail`. A newline stands for optional white space.
    """

    sign: str
    """What a chat template has, if it writes this form."""
    markers: tuple[str, ...]
    """The parts that may be special tokens. The first starts the opening."""
    opening: str
    heads: tuple[str, ...]
    tail: str
    separator: str | None
    closing: str = ""

    def triggers(self, names: Collection[str]) -> list[str]:
        """The texts with which calls start."""
        starts = [head.partition("%s")[0] for head in self.heads]
        return [*self.markers[:1]] or [f'{start}{name}"' for start in starts for name in names]

    def parse(self, text: str, names: Collection[str]) -> list[dict[str, Any]]:
        """The calls that make up `text`, in OpenAI's form. Empty unless all of them are whole."""
        calls: list[dict[str, Any]] = []
        at, lead = 0, self.opening
        while not (calls and _pattern(self.closing + "\n").fullmatch(text, at)):
            found = (_pattern(lead + head).match(text, at) for head in self.heads)
            if (head := next(filter(None, found), None)) is None or head[1] not in names:
                return []
            try:
                arguments, end = json.JSONDecoder().raw_decode(text, head.end())
            except (ValueError, RecursionError):
                return []
            if not isinstance(arguments, dict) or not (
                tail := _pattern(self.tail).match(text, end)
            ):
                return []
            function = {"name": head[1], "arguments": text[head.end() : end]}
            identity = "".join(secrets.choice(_ID_LETTERS) for _ in range(_ID_LENGTH))
            calls.append({"id": identity, "type": "function", "function": function})
            at, lead = tail.end(), self.separator or ""
        return calls


def _pattern(part: str) -> re.Pattern[str]:
    lines = (re.escape(line).replace("%s", r"([\w.-]+)") for line in part.split("\n"))
    return re.compile(r"\s*".join(lines))


_OBJECT, _CALLS = '{"name": "%s", "arguments": ', "[TOOL_CALLS]"
_LLAMA_HEADS = tuple(f'{{{x}"name": "%s", "parameters": ' for x in ("", '"type": "function", '))
HERMES = CallForm(OPEN, (OPEN, CLOSE), f"{OPEN}\n", (_OBJECT,), f"}}\n{CLOSE}", f"\n{OPEN}\n")
LLAMA_3 = CallForm('{"name": function name, "parameters":', (), "", _LLAMA_HEADS, "}", None)
MISTRAL_NAMES = CallForm("[ARGS]", (_CALLS, "[ARGS]"), _CALLS, ("%s[ARGS]",), "", _CALLS)
MISTRAL_LIST = CallForm(_CALLS, (_CALLS,), f"{_CALLS}\n[", (_OBJECT,), "}", ",\n", "]")


def form_of(template: str) -> CallForm | None:
    """The one that a chat template writes, if any."""
    if "<function=" in template:  # Qwen3.5 puts XML between the tags of Hermes
        return None
    forms = HERMES, LLAMA_3, MISTRAL_NAMES, MISTRAL_LIST
    return next((form for form in forms if form.sign in template), None)


def has_unknown_form(template: str) -> bool:
    """Whether the model was taught calls whose start no trigger would notice."""
    knows_tools = re.search(r"\btools\b|tool_calls", template) is not None
    return knows_tools and form_of(template) is None and OPEN not in template

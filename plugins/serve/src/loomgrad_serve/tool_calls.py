"""Tool calls in the Hermes form: a JSON object with a name and arguments, between two tags.

Qwen's and Granite's chat templates write it themselves. Any other model is told of it in its system
message, and gets earlier calls and their results as text.
"""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from loomgrad_serve.errors import ApiError
from loomgrad_serve.protocol import ChatRequest, Message, parse_json

OPEN, CLOSE = "<tool_call>", "</tool_call>"
_INSTRUCTIONS = f"""You may call these functions:
<tools>
%s
</tools>

To call one, answer with:
{OPEN}
{{"name": <function name>, "arguments": <JSON object>}}
{CLOSE}"""


def conversation(request: ChatRequest, template: str) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages and the tools, as the chat template is to get them."""
    messages = [_plain(message) for message in request.messages]
    tools = [] if request.tool_choice == "none" else msgspec.to_builtins(request.tools)
    if OPEN in template and "<function=" not in template:
        return messages, tools
    spelt: list[dict[str, Any]] = []
    for before, message in zip([None, *messages], messages, strict=False):
        calls = [each["function"] for each in message.pop("tool_calls", [])]
        texts = [message["content"], *(f"{OPEN}\n{_dumps(call)}\n{CLOSE}" for call in calls)]
        text, role = "\n".join(filter(None, texts)), message["role"]
        if role == "tool":
            text, role = f"<tool_response>\n{text}\n</tool_response>", "user"
            if before and before["role"] == "tool":  # many templates want the roles to alternate
                text = f"{spelt.pop()['content']}\n{text}"
        spelt.append(message | {"role": role, "content": text})
    if tools:
        own = [spelt.pop(0)["content"]] if spelt[0]["role"] == "system" else []
        text = "\n\n".join([*own, _INSTRUCTIONS % "\n".join(map(_dumps, tools))])
        spelt.insert(0, {"role": "system", "content": text})
    return spelt, []


def _dumps(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _plain(message: Message) -> dict[str, Any]:
    content = message.content
    if content is None and message.role != "assistant":
        raise ApiError(f"a message of the role {message.role} needs its content", "messages")
    plain: dict[str, Any] = {k: x for k, x in msgspec.to_builtins(message).items() if x}
    plain["role"] = "system" if message.role == "developer" else message.role
    parts = [part.text for part in content] if isinstance(content, list) else [content or ""]
    plain["content"] = "\n".join(parts)
    for call in plain.get("tool_calls", []):
        try:
            call["function"]["arguments"] = parse_json(call["function"]["arguments"] or "{}")
        except ValueError as error:
            raise ApiError(f"a tool call's arguments are not JSON: {error}", "messages") from None
    return plain


def parse_calls(text: str, names: Collection[str]) -> Sequence[dict[str, Any]]:
    """The calls that make up `text`, in OpenAI's form. Empty unless all of them are whole."""
    calls, at = [], 0
    while opening := re.compile(rf"\s*{OPEN}\s*").match(text, at):
        try:
            call, at = json.JSONDecoder().raw_decode(text, opening.end())
        except (ValueError, RecursionError):
            return []
        match call, re.compile(rf"\s*{CLOSE}").match(text, at):
            case {"name": str(name), "arguments": dict(arguments)}, re.Match() as closing if (
                name in names
            ):
                function, at = {"name": name, "arguments": _dumps(arguments)}, closing.end()
                identity = f"call_{secrets.token_hex(12)}"
                calls.append({"id": identity, "type": "function", "function": function})
            case _:
                return []
    return [] if text[at:].strip() else calls

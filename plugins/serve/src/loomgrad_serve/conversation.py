"""A request's messages and tools, as a chat template is to get them."""

from __future__ import annotations

import json
from typing import Any

import msgspec

from loomgrad_serve.errors import ApiError
from loomgrad_serve.protocol import ChatRequest, Message, parse_json
from loomgrad_serve.tool_calls import CLOSE, OPEN

_INSTRUCTIONS = f"""You may call these functions:
<tools>
%s
</tools>

To call one, answer with:
{OPEN}
{{"name": <function name>, "arguments": <JSON object>}}
{CLOSE}"""


def conversation(
    request: ChatRequest, writes_calls: bool
) -> tuple[list[dict[str, Any]], list[Any]]:
    """The messages and the tools.

    Unless the template `writes_calls`, the model is told of the Hermes form in its first message,
    and gets earlier calls and their results as text.
    """
    messages = [_plain(message) for message in request.messages]
    tools = [] if request.tool_choice == "none" else msgspec.to_builtins(request.tools)
    if writes_calls:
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
        # Not in a system message of its own, which some templates refuse.
        instructions = _INSTRUCTIONS % "\n".join(map(_dumps, tools))
        spelt[0]["content"] = f"{instructions}\n\n{spelt[0]['content']}"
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

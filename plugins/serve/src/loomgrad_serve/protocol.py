"""The requests of OpenAI's protocol. A parameter that is not listed here is refused by name."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import Meta

from loomgrad_serve.errors import ApiError

MOST_CHOICES = 16
_DEEPEST = 64
# These change no answer.
_IGNORED = frozenset(
    "user safety_identifier metadata store service_tier prediction prompt_cache_key"
    " prompt_cache_options prompt_cache_retention".split()
)

_Count: TypeAlias = Annotated[int, Meta(ge=1)]
_Penalty: TypeAlias = Annotated[float, Meta(ge=-2, le=2)]
_Stop: TypeAlias = Annotated[str, Meta(min_length=1, max_length=256)]
_Texts: TypeAlias = str | Annotated[list[str | int | list[int]], Meta(min_length=1)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True, omit_defaults=True):
    pass


class _StreamOptions(_Strict):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class Generation(_Strict, kw_only=True):
    """What both kinds of completion take. `top_k` and `repetition_penalty` are not OpenAI's."""

    model: str
    max_tokens: _Count | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    seed: int | None = None
    frequency_penalty: _Penalty = 0.0
    presence_penalty: _Penalty = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    logit_bias: dict[int, Annotated[float, Meta(ge=-100, le=100)]] = {}
    stop: _Stop | Annotated[list[_Stop], Meta(max_length=16)] = []
    stream: bool = False
    stream_options: _StreamOptions = msgspec.field(default_factory=_StreamOptions)

    @property
    def stops(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop


class CompletionRequest(Generation, kw_only=True):
    prompt: _Texts
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    echo: bool = False
    best_of: _Count | None = None


class _TextPart(msgspec.Struct):
    type: Literal["text"]
    text: str


class _Called(msgspec.Struct):
    name: str
    arguments: str


class _ToolCall(msgspec.Struct):
    id: str
    function: _Called
    type: Literal["function"] = "function"


class Message(msgspec.Struct):
    """Clients send back whole replies, with fields of their own, so others are allowed."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_TextPart] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    function_call: None = None
    audio: None = None


class Function(_Strict):
    name: Annotated[str, Meta(pattern=r"^[A-Za-z0-9_.-]{1,64}\Z")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(_Strict):
    type: Literal["function"]
    function: Function


class _Schema(_Strict):
    name: str = ""
    description: str | None = None
    schema: dict[str, Any] = {}
    strict: bool | None = None


class _ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class ChatRequest(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    tools: Annotated[list[_Tool], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat | None = None
    modalities: tuple[Literal["text"]] = ("text",)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: dict[Literal["enable_thinking", "thinking"], bool] = {}

    @property
    def schema(self) -> dict[str, Any] | None:
        """What the answer must fit."""
        if self.response_format is None or self.response_format.type == "text":
            return None
        if self.response_format.type == "json_object":
            return {"type": "object"}
        if self.response_format.json_schema is None:
            raise ApiError("response_format lacks its json_schema", "response_format")
        return self.response_format.json_schema.schema


class EmbeddingRequest(_Strict):
    model: str
    input: _Texts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: _Count | None = None


R = TypeVar("R", bound=_Strict)


def parse(body: bytes, kind: type[R]) -> R:
    """A parameter that is null has its default."""
    try:
        fields = parse_json(body)
        if not isinstance(fields, dict):
            raise ValueError("it is not an object")
    except ValueError as error:
        raise ApiError(f"cannot read the body as JSON: {error}") from None
    given = {key: x for key, x in fields.items() if x is not None and key not in _IGNORED}
    if unknown := [key for key in given if key not in kind.__struct_fields__]:
        name = unknown[0][:100]
        raise ApiError(f"the parameter {name} is not supported", name, code="unsupported_parameter")
    try:
        return msgspec.convert(given, kind, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)", str(error)) or re.search(r"field `(\w+)`", str(error))
        raise ApiError(str(error).replace("`$.", "`"), named and named[1]) from None


def parse_json(text: bytes | str) -> Any:
    """Raises a `ValueError`, also for nesting that would exhaust the stack of later readers."""
    try:
        level = [value := msgspec.json.decode(text)]
    except (RecursionError, msgspec.DecodeError) as error:
        raise ValueError(str(error)) from None
    for _ in range(_DEEPEST):
        inner = (x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list))
        level = [each for items in inner for each in items]
    if level:
        raise ValueError(f"it is nested over {_DEEPEST} deep")
    return value


def texts_in(given: _Texts, name: str) -> list[str | list[int]]:
    """Of one text or several, each a string or a list of tokens."""
    if isinstance(given, str):
        return [given]
    tokens = [each for each in given if isinstance(each, int)]
    texts = [each for each in given if not isinstance(each, int)]
    if tokens and texts:
        raise ApiError(f"{name} has both tokens and texts", name)
    return texts or [tokens]

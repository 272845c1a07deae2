"""Holds answers to JSON schemas, and tool calls to their parameters, through llguidance."""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from loomgrad_serve.errors import ApiError
from loomgrad_serve.protocol import Function
from loomgrad_serve.tool_calls import CLOSE, OPEN

# With free white space, a small model may write nothing else.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class GrammarConstraint:
    """The engine's `Constraint`. Given a `trigger`, it holds only for what follows that text."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, trigger: bytes = b"") -> None:
        self._matcher, self._tokenizer, self._trigger = matcher, tokenizer, trigger
        self._recent = b""

    def copy(self) -> GrammarConstraint:
        return GrammarConstraint(self._matcher.deep_copy(), self._tokenizer, self._trigger)

    def allowed(self) -> bytes | None:
        if self._trigger:
            return None
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        if not self._trigger:
            self._matcher.consume_token(token)
            self._check()
            return
        self._recent = self._recent[-len(self._trigger) :] + self._tokenizer.decode_bytes([token])
        _, found, rest = self._recent.partition(self._trigger)
        tokens = self._tokenizer.tokenize_bytes(rest) if rest else []
        if found and self._matcher.validate_tokens(tokens) == len(tokens):
            self._trigger = b""
            self._matcher.consume_tokens(tokens)

    def _check(self) -> None:
        if self._matcher.is_error():
            raise ValueError(f"the grammar failed: {self._matcher.get_error():.300}")


class Grammars:
    def __init__(self, tokenizer: Tokenizer, size: int, stop: Collection[int]) -> None:
        size = max(size, tokenizer.get_vocab_size())
        self._tokenizer = LLTokenizer(tokenizer.to_str(), size, sorted(stop) or None)

    def bytes_of(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    def constraint(
        self,
        schema: Mapping[str, Any] | None,
        functions: Sequence[Function],
        must_call: bool,
        may_repeat: bool,
    ) -> GrammarConstraint:
        """For an answer that fits `schema`, or is free without one, or else calls `functions`."""
        rules, trigger = [], b""
        if schema is not None:
            rules.append(f"answer: {self._json(schema, 'response_format')}")
        if not functions:
            return self._compiled(["start: answer", *rules], b"")
        for number, function in enumerate(functions):
            opening = json.dumps(f'{{"name": "{function.name}", "arguments": ')
            parameters = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
            rules.append(f'call_{number}: {opening} {self._json(parameters, "tools")} "}}"')
        calls = " | ".join(f"call_{number}" for number in range(len(functions)))
        opening, closing = self._marker(OPEN), self._marker(CLOSE)
        rules.append(f'call: "\\n"? ({calls}) "\\n"? {closing}')
        rules.append("calls: call" + f' ("\\n"? {opening} call)*' * may_repeat)
        if must_call:
            start = f"{opening} calls"
        elif schema is not None:
            start = f"answer | {opening} calls"
        else:
            start, trigger = "calls", OPEN.encode()
        return self._compiled([f"start: {start}", *rules], trigger)

    def _marker(self, text: str) -> str:
        first, *others = self._tokenizer.tokenize_str(text)
        is_added = not others and self._tokenizer.is_special_token(first)
        return f"<[{first}]>" if is_added else json.dumps(text)

    def _json(self, schema: Mapping[str, Any], parameter: str) -> str:
        rule = "%json " + json.dumps({**schema, "x-guidance": _SPACING | {"coerce_one_of": True}})
        limits = LLParserLimits(verbose_errors=False)
        if error := LLMatcher.validate_grammar(f"start: {rule}", limits=limits):
            problem = error.partition("\n")[0].rpartition("JSON schema: ")[2]
            raise ApiError(f"cannot follow the schema in {parameter}: {problem:.300}", parameter)
        return rule

    def _compiled(self, rules: list[str], trigger: bytes) -> GrammarConstraint:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, "\n".join(rules), log_level=0, limits=limits)
        if matcher.is_error():
            raise ApiError(f"cannot follow the schemas: {matcher.get_error():.300}")
        return GrammarConstraint(matcher, self._tokenizer, trigger)

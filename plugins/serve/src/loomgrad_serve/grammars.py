"""Holds answers to JSON schemas, and tool calls to their parameters, through llguidance."""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from loomgrad_serve.errors import ApiError
from loomgrad_serve.protocol import Function
from loomgrad_serve.schema_limits import check_schema
from loomgrad_serve.tool_calls import CallForm

# With free white space, a small model may write nothing else.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


class GrammarConstraint:
    """The engine's `Constraint`. Given `triggers`, it holds only from the first such text on."""

    def __init__(self, matcher: LLMatcher, tokenizer: LLTokenizer, triggers: Sequence[str]) -> None:
        self._matcher, self._tokenizer, self._triggers = matcher, tokenizer, triggers
        self._recent = b""

    def copy(self) -> GrammarConstraint:
        return GrammarConstraint(self._matcher.deep_copy(), self._tokenizer, self._triggers)

    def allowed(self) -> bytes | None:
        if self._triggers:
            return None
        mask = self._matcher.compute_bitmask()
        self._check()
        return mask

    def accept(self, token: int) -> None:
        if not self._triggers:
            self._matcher.consume_token(token)
            self._check()
            return
        kept = self._recent[-max(map(len, self._triggers)) :]
        self._recent = kept + self._tokenizer.decode_bytes([token])
        for trigger in self._triggers:
            _, found, rest = self._recent.partition(trigger.encode())
            if not found:
                continue
            tokens = self._tokenizer.tokenize_str(trigger) + self._tokenizer.tokenize_bytes(rest)
            if self._matcher.validate_tokens(tokens) == len(tokens):
                self._triggers = ()
                self._matcher.consume_tokens(tokens)
                return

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
        form: CallForm,
        must_call: bool,
        may_repeat: bool,
    ) -> GrammarConstraint:
        """For an answer that fits `schema`, or is free without one, or else calls `functions`."""
        rules = []
        if schema is not None:
            rules.append(f"answer: {self._json(schema, 'response_format')}")
        if not functions:
            return self._compiled(["start: answer", *rules])
        calls = []
        for number, function in enumerate(functions):
            parameters = {"type": "object", **(function.parameters or _NO_PARAMETERS)}
            if parameters["type"] != "object":  # any other call would reach the client as text
                raise ApiError(f'the parameters of {function.name} need the type "object"', "tools")
            rules.append(f"arguments_{number}: {self._json(parameters, 'tools')}")
            heads = " | ".join(self._literal(head % function.name, form) for head in form.heads)
            calls.append(f"({heads}) arguments_{number}")
        rules.append(f"call: ({' | '.join(calls)}) {self._literal(form.tail, form)}")
        opening, closing = self._literal(form.opening, form), self._literal(form.closing, form)
        further = ""
        if may_repeat and form.separator:
            further = f"({self._literal(form.separator, form)} call)*"
        rules.append(f"calls: {opening} call {further} {closing}")
        if must_call or schema is not None:
            return self._compiled([f"start: {'calls' if must_call else 'answer | calls'}", *rules])
        triggers = form.triggers([function.name for function in functions])
        return self._compiled(["start: calls", *rules], triggers)

    def _literal(self, text: str, form: CallForm) -> str:
        """A part of `form`, in the grammar's notation."""
        spelt = {marker: self._marker(marker) for marker in form.markers} | {"\n": r"/[ \n]/?"}
        parts = filter(None, re.split(f"({'|'.join(map(re.escape, spelt))})", text))
        return " ".join(spelt.get(part) or json.dumps(part) for part in parts)

    def _marker(self, text: str) -> str:
        first, *others = self._tokenizer.tokenize_str(text)
        is_added = not others and self._tokenizer.is_special_token(first)
        return f"<[{first}]>" if is_added else json.dumps(text)

    def _json(self, schema: Mapping[str, Any], parameter: str) -> str:
        check_schema(schema, parameter)
        rule = "%json " + json.dumps({**schema, "x-guidance": _SPACING | {"coerce_one_of": True}})
        limits = LLParserLimits(verbose_errors=False)
        if error := LLMatcher.validate_grammar(f"start: {rule}", limits=limits):
            problem = error.partition("\n")[0].rpartition("JSON schema: ")[2]
            raise ApiError(f"cannot follow the schema in {parameter}: {problem:.300}", parameter)
        return rule

    def _compiled(self, rules: list[str], triggers: Sequence[str] = ()) -> GrammarConstraint:
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._tokenizer, "\n".join(rules), log_level=0, limits=limits)
        matcher.compute_bitmask()  # only this finds a schema that nothing can start
        if matcher.is_error():
            problem = matcher.get_error().partition("\n")[0]
            raise ApiError(f"cannot follow the schemas: {problem:.300}")
        return GrammarConstraint(matcher, self._tokenizer, triggers)

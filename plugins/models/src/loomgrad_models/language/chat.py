"""Renders chat templates, with the names and extensions that transformers gives them."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from loomgrad_models.errors import ModelError, summary


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes none of it."""

    tags = {"generation"}  # noqa: RUF012  # Jinja declares it so

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


def render_chat(
    template: str, messages: Sequence[Mapping[str, str]], tokens: Mapping[str, str]
) -> str:
    """A conversation up to the assistant's next reply. `tokens` are `bos_token` and the like."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    try:
        return jinja.from_string(template).render(
            tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ModelError(f"the model's chat template failed: {summary(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

"""Renders chat templates, with the names and extensions that transformers gives them."""

from __future__ import annotations

import datetime
import functools
import json
from collections.abc import Mapping
from typing import NoReturn

from jinja2 import Template, TemplateError, meta, nodes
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


_JINJA = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
)
_JINJA.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    return _JINJA.from_string(template)


def variables_of(template: str) -> set[str]:
    """The names that a template takes from outside."""
    try:
        return meta.find_undeclared_variables(_JINJA.parse(template))
    except TemplateError as error:
        raise ModelError(f"the model's chat template failed: {summary(error)}") from error


def render_chat(template: str, variables: Mapping[str, object]) -> str:
    """Up to the assistant's next reply. `variables` are `messages`, `bos_token` and the like."""
    try:
        return _compiled(template).render(
            {"tools": None, "documents": None, **variables},
            add_generation_prompt=True,
            raise_exception=_refuse,
            strftime_now=datetime.datetime.now().strftime,
        )
    except Exception as error:  # a template is a program, and may raise anything
        raise ModelError(f"the model's chat template failed: {summary(error)}") from error


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)

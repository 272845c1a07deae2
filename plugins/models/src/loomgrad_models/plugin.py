"""Adds `generate` and `chat` to the `loomgrad` command. What they need is imported as they run."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from loomgrad.extend import Command, collecting_seldom, hookimpl

API_VERSION = 2


def _shared_arguments(parser: ArgumentParser, max_tokens: int) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name, a folder or a GGUF file")
    add("--max-tokens", type=int, default=max_tokens, help="the most to add (default: %(default)s)")
    add("--temperature", type=float, help="0 is greedy (default: the model's, or else 0.7)")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that sum to P")
    add("--seed", type=int, help="makes the draws repeatable")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--devices", nargs="+", default=[], metavar="DEVICE", help="divide each layer among these")


def _generate_arguments(parser: ArgumentParser) -> None:
    _shared_arguments(parser, max_tokens=100)
    parser.add_argument("--prompt", required=True, help="the text to continue")


def _chat_arguments(parser: ArgumentParser) -> None:
    _shared_arguments(parser, max_tokens=512)
    parser.add_argument("--system", help="the system message")
    parser.add_argument(
        "--context", type=int, default=4096, help="the most tokens to hold (default: %(default)s)"
    )


@collecting_seldom()
def _generate(arguments: Namespace) -> int:
    from loomgrad_models.commands import generate

    return generate(arguments)


@collecting_seldom()
def _chat(arguments: Namespace) -> int:
    from loomgrad_models.commands import chat

    return chat(arguments)


@hookimpl
def loomgrad_commands() -> list[Command]:
    return [
        Command("generate", "continue a text with a model", _generate_arguments, _generate),
        Command("chat", "talk to a model", _chat_arguments, _chat),
    ]

"""Adds `serve` to the `loomgrad` command. What it needs is imported as it runs."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace

from loomgrad.extend import Command, hookimpl

API_VERSION = 2


def add_arguments(parser: ArgumentParser) -> None:
    add, usual = parser.add_argument, " (default: %(default)s)"
    add("--model", help="a Hugging Face name, a folder or a GGUF file")
    add("--name", help="what clients call that model (default: as in --model)")
    add("--embedding-model", metavar="MODEL", help="a sentence-transformers name or folder")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--host", default="127.0.0.1", help="any but a loopback address needs a key" + usual)
    add("--port", type=int, default=8000, help="0 takes a free one" + usual)
    add("--api-key", help="what clients must send (default: the variable LOOM_API_KEY)")
    add("--allow-host", nargs="+", default=[], metavar="NAME", help="further names of this server")
    add("--context", type=int, default=4096, help="the most tokens in a text" + usual)
    add("--cache-tokens", type=int, help="the most in all texts (default: four contexts)")
    add("--max-batch", type=int, default=32, help="texts that are continued at once" + usual)
    add("--max-queue", type=int, default=256, help="further texts that may wait" + usual)
    add("--max-bytes", type=int, default=2 << 20, help="the most bytes in a request" + usual)


def _serve(arguments: Namespace) -> int:
    from loomgrad_serve.server import serve

    return serve(arguments)


@hookimpl
def loomgrad_commands() -> list[Command]:
    return [Command("serve", "serve a model by OpenAI's protocol", add_arguments, _serve)]

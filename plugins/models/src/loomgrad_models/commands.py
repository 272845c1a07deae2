"""`loomgrad generate` and `loomgrad chat`. The model's text goes to stdout, all else to stderr."""

from __future__ import annotations

import io
import secrets
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator

from loomgrad import Device, Tensor
from loomgrad_models.errors import ModelError
from loomgrad_models.language import Decoder, Generator, Sampler, Vocabulary, load

# The first token runs the prompt, the second records a step, and the third prepares its replay.
_WARM_UP_TOKENS = 3
_BOM = "\ufeff"  # it starts a prompt that was taken from a file saved on Windows


def generate(arguments: Namespace) -> int:
    model, vocabulary, sampler = _set_up(arguments)
    prompt = vocabulary.encode(arguments.prompt.removeprefix(_BOM))
    # Kernels depend on the cache's size, and a round one finds them on disk from an earlier run.
    capacity = 1 << max(len(prompt) + arguments.max_tokens - 1, 255).bit_length()
    generator = Generator(model, sampler, capacity)
    tokens = _Timed(generator.generate(prompt, arguments.max_tokens, vocabulary.stop))
    where = " and ".join(arguments.devices or [Device.DEFAULT])
    _note(f"{len(prompt)} prompt tokens, {arguments.dtype} on {where}")
    _show(vocabulary.stream(tokens, after=prompt))
    _note(f"\n{tokens.summary(room=generator.capacity - len(prompt))}")
    return 0


def chat(arguments: Namespace) -> int:
    model, vocabulary, sampler = _set_up(arguments)
    messages = [] if arguments.system is None else [_message("system", arguments.system)]
    vocabulary.encode_chat([*messages, _message("user", "")])  # fails before the user has typed
    generator = Generator(model, sampler, arguments.context)
    stop = vocabulary.stop if vocabulary.eos is None else vocabulary.stop | {vocabulary.eos}
    for line in _lines_typed():
        messages.append(_message("user", line))
        prompt = vocabulary.encode_chat(messages)
        tokens = _Timed(generator.generate(prompt, arguments.max_tokens, stop))
        messages.append(_message("assistant", _show(vocabulary.stream(tokens))))
        print(flush=True)
        _note(tokens.summary(room=generator.capacity - len(prompt)))
    return 0


def _set_up(arguments: Namespace) -> tuple[Decoder, Vocabulary, Sampler]:
    if arguments.max_tokens < 0:
        raise ModelError(f"--max-tokens must be 0 or more, not {arguments.max_tokens}")
    given = arguments.temperature, arguments.top_k, arguments.top_p
    Sampler(given[0] or 0, *given[1:])  # fails before the model is loaded
    devices = [Device.canonicalize(name) for name in arguments.devices]
    if len(set(devices)) < len(devices):
        raise ModelError(f"--devices must be distinct, not {' '.join(devices)}")
    model, vocabulary = load(arguments.model, arguments.dtype, devices, frozen=True)
    sampler = model.generation_settings.sampler(*given)
    if unapplied := model.generation_settings.unapplied:
        _note(f"the model's generation settings ask for {', '.join(unapplied)}: not applied")
    Tensor.manual_seed(secrets.randbits(32) if arguments.seed is None else arguments.seed)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # a model can write any character
    return model, vocabulary, sampler


def _message(role: str, content: str) -> dict[str, str]:
    return {"role": role, "content": content}


def _lines_typed() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.rstrip("\r\n")


def _show(pieces: Iterable[str]) -> str:
    text = ""
    for piece in pieces:
        print(piece, end="", flush=True)
        text += piece
    return text


def _note(text: str) -> None:
    print(text, file=sys.stderr)


class _Timed:
    """Passes tokens on, and notes when each came."""

    def __init__(self, tokens: Iterable[int]) -> None:
        self._tokens, self._times = tokens, [time.perf_counter()]

    def __iter__(self) -> Iterator[int]:
        for token in self._tokens:
            self._times.append(time.perf_counter())
            yield token

    def summary(self, room: int) -> str:
        count, seconds = len(self._times) - 1, self._times[-1] - self._times[0]
        text = f"{count} tokens in {seconds:.2f} s"
        if count > _WARM_UP_TOKENS:
            steady = self._times[_WARM_UP_TOKENS:]
            text += f", {(len(steady) - 1) / (steady[-1] - steady[0]):.1f} tokens/s after warm-up"
        elif count:
            text += f", {count / seconds:.1f} tokens/s with warm-up"
        return text + "; the context is full" * (count > room)

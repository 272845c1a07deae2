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
    _show(vocabulary.stream(tokens, after=prompt), [])
    _note(f"\n{tokens.summary(room=generator.capacity - len(prompt))}")
    return 0


def chat(arguments: Namespace) -> int:
    model, vocabulary, sampler = _set_up(arguments)
    messages = [] if arguments.system is None else [_message("system", arguments.system)]
    vocabulary.encode_chat([*messages, _message("user", "")])  # fails before the user has typed
    generator = Generator(model, sampler, arguments.context)
    stop = vocabulary.stop if vocabulary.eos is None else vocabulary.stop | {vocabulary.eos}
    answer_room = min(arguments.max_tokens, generator.capacity // 4)
    is_interactive = sys.stdin.isatty()
    for turn in _turns_typed() if is_interactive else _lines_read():
        try:
            asked = [*messages, _message("user", turn)]
            asked, prompt = _fitted(asked, vocabulary, generator.capacity - answer_room)
            tokens = _Timed(generator.generate(prompt, arguments.max_tokens, stop))
        except ModelError as error:
            if not is_interactive:
                raise
            _note(f"this turn is left out: {error}")
            continue
        if dropped := (len(messages) + 1 - len(asked)) // 2:
            _note(
                f"the context is full: dropped the oldest {dropped} of {len(messages) // 2} turns"
            )
        pieces: list[str] = []
        try:
            _show(vocabulary.stream(tokens), pieces)
            ending = ""
        except KeyboardInterrupt:
            if not is_interactive:
                raise
            ending = "; stopped"
        messages = [*asked, _message("assistant", "".join(pieces))]
        print(flush=True)
        _note(tokens.summary(room=generator.capacity - len(prompt)) + ending)
    return 0


def _fitted(
    messages: list[dict[str, str]], vocabulary: Vocabulary, most: int
) -> tuple[list[dict[str, str]], list[int]]:
    """The messages, less their oldest turns while they have over `most` tokens, and the tokens."""
    first = int(messages[0]["role"] == "system")
    while len(prompt := vocabulary.encode_chat(messages)) > most and len(messages) > first + 1:
        messages = messages[:first] + messages[first + 2 :]
    return messages, prompt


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


def _turns_typed() -> Iterator[str]:
    """Enter sends a turn, but not inside pasted text. Alt-Enter starts a new line."""
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session = PromptSession[str]("> ", key_bindings=keys, output=create_output(sys.stderr))
    while True:
        try:
            if (turn := session.prompt()).strip():
                yield turn
        except KeyboardInterrupt:
            _note("Ctrl-D ends the chat")
        except EOFError:
            return


def _lines_read() -> Iterator[str]:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    return (line.rstrip("\r\n") for line in sys.stdin if line.strip())


def _show(pieces: Iterable[str], shown: list[str]) -> None:
    """Adds to `shown` as it goes, which an interrupt then leaves true."""
    for piece in pieces:
        shown.append(piece)
        print(piece, end="", flush=True)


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

"""Reads a file of training examples, and pads them into batches."""

from __future__ import annotations

import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np

from loomgrad import Tensor, Variable
from loomgrad_models.errors import ModelError
from loomgrad_models.language.vocabulary import Vocabulary

IGNORED = -100
_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_FORMS = 'an object with "text", with "prompt" and "completion", or with "messages"'


class Example(NamedTuple):
    """`targets` has the successor of each of the `tokens`, or -100 where that is not learned."""

    tokens: list[int]
    targets: list[int]

    @property
    def learned(self) -> int:
        return len(self.targets) - self.targets.count(IGNORED)


def read_examples(
    path: str | os.PathLike[str], vocabulary: Vocabulary, max_length: int
) -> list[Example]:
    """An example for each line that is not blank, ended by the end token and cut to `max_length`.

    A line of JSON has "text"; or "prompt" and "completion"; or "messages". Of the last two, only
    the completion or the last message is learned.
    """
    data, examples = Path(path).read_bytes(), []
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        number = data.count(b"\n", 0, error.start) + 1
        raise ModelError(
            f"{path}, line {number}: this is not UTF-8; save the file as that"
        ) from None
    is_json = Path(path).suffix.lower() in _JSON_SUFFIXES
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        # Files that were joined have a byte order mark at each seam.
        if line := line.removeprefix("\ufeff").strip():
            try:
                record = json.loads(line) if is_json else {"text": line}
                examples.append(_example(*_tokens_of(record, vocabulary), max_length))
            except json.JSONDecodeError as error:
                problem = f"{error.msg} at column {error.colno}; each line must be {_FORMS}"
                raise ModelError(f"{path}, line {number}: {problem}") from None
            except (ModelError, RecursionError) as error:
                raise ModelError(f"{path}, line {number}: {error}") from None
    if not examples:
        raise ModelError(f"{path} has no examples")
    return examples


def _tokens_of(record: Any, vocabulary: Vocabulary) -> tuple[list[int], list[int]]:
    """Those that are given, and those to learn."""
    match record:
        case {"text": str(text)}:
            given, learned = [], vocabulary.encode(text)
        case {"prompt": str(prompt), "completion": str(text)}:
            given, learned = vocabulary.encode(prompt), vocabulary._tokens(text, False)
        case {"messages": [*earlier, {"role": "assistant", "content": str(text)}]} if all(
            isinstance(each, dict) and {"role", "content"} <= each.keys() for each in earlier
        ):
            given, learned = vocabulary.encode_chat(earlier), vocabulary._tokens(text, False)
        case {"messages": _}:
            raise ModelError(
                'messages need a "role" and a "content", and the assistant must be last'
            )
        case _:
            raise ModelError(f"each line must be {_FORMS}, not {json.dumps(record):.60}")
    is_ended = vocabulary.eos is None or learned[-1:] == [vocabulary.eos]
    return given, learned if is_ended else [*learned, cast(int, vocabulary.eos)]


def _example(given: list[int], learned: list[int], max_length: int) -> Example:
    tokens, targets = given + learned, [IGNORED] * len(given) + learned
    example = Example(tokens[:-1][:max_length], targets[1:][:max_length])
    if not example.learned:
        cause = f"its prompt has {len(given)} tokens" if given else "it is too short"
        raise ModelError(f"nothing is left to learn within {max_length} tokens: {cause}")
    return example


def padded(examples: Sequence[Example], rows: int, max_length: int) -> tuple[Tensor, Tensor]:
    """Tokens and targets, as (`rows`, the longest example). That length is a bound `Variable`.

    So one recording serves all batches. Padding comes last, where no causal model needs a mask.
    """
    tokens = np.zeros((rows, max_length), np.int32)
    targets = np.full((rows, max_length), IGNORED, np.int32)
    for row, example in enumerate(examples):
        tokens[row, : len(example.tokens)], targets[row, : len(example.tokens)] = example
    length = Variable("length", 1, max_length).bind(max(len(each.tokens) for each in examples))
    return Tensor(tokens)[:, :length], Tensor(targets)[:, :length]

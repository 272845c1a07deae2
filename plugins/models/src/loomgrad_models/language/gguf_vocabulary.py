"""Rebuilds a tokenizer from the metadata of a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal

import msgspec
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors
from tokenizers import pre_tokenizers as splitters

from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language.vocabulary import Vocabulary

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_TURN_ENDS = {"<|eot_id|>", "<|im_end|>", "<|end_of_text|>", "<|endoftext|>"}
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,DIGITS}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class _Stored(msgspec.Struct):
    """The keys under `tokenizer.ggml`. The model "llama" is SentencePiece, "gpt2" is byte pairs."""

    model: Literal["gpt2", "llama"]
    tokens: list[str]
    pre: Literal["default", "gpt-2", "llama-bpe", "llama3", "qwen2", "smollm"] = "default"
    token_type: list[int] = []
    merges: list[str] = []
    scores: list[float] = []
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    add_bos_token: bool | None = None
    add_space_prefix: bool = True


def vocabulary_of(path: str, metadata: Mapping[str, Any]) -> Vocabulary:
    try:
        keys = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
        stored = msgspec.convert(keys, _Stored)
        tokenizer = _tokenizer(stored)
    except Exception as error:  # the only type that tokenizers raises
        raise ModelError(f"cannot use the tokenizer in {path}: {summary(error)}") from error
    ends = {stored.eos_token_id, stored.eot_token_id, *map(tokenizer.token_to_id, _TURN_ENDS)}
    stop = frozenset(token for token in ends if token is not None)
    template = metadata.get("tokenizer.chat_template")
    return Vocabulary(tokenizer, stored.bos_token_id, stored.eos_token_id, stop, template)


def _tokenizer(stored: _Stored) -> Tokenizer:
    ids = {token: at for at, token in enumerate(stored.tokens)}
    tokenizer = _byte_pairs(stored, ids) if stored.model == "gpt2" else _sentence_piece(stored, ids)
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind != _USER_DEFINED, normalized=False)
            for token, kind in zip(stored.tokens, stored.token_type, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    usual = stored.model == "llama" or stored.pre.startswith("llama")
    adds_bos = usual if stored.add_bos_token is None else stored.add_bos_token
    if adds_bos and stored.bos_token_id is not None:
        tokenizer.post_processor = processors.TemplateProcessing(
            "begin $A", special_tokens=[("begin", stored.bos_token_id)]
        )
    return tokenizer


def _byte_pairs(stored: _Stored, ids: dict[str, int]) -> Tokenizer:
    merges = [(left, right) for left, right in (pair.split(" ") for pair in stored.merges)]
    llama3 = "llama" in stored.pre
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=llama3))
    own_words = llama3 or stored.pre == "qwen2"
    steps: list[splitters.PreTokenizer] = [
        splitters.ByteLevel(add_prefix_space=False, use_regex=not own_words)
    ]
    if own_words:
        words = Regex(_WORDS.replace("DIGITS", "3" if llama3 else "1"))
        steps.insert(0, splitters.Split(words, "isolated"))
    if stored.pre == "smollm":
        steps.insert(0, splitters.Digits(individual_digits=True))
    if stored.pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentence_piece(stored: _Stored, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    count = len(stored.tokens)  # the format makes scores and types optional
    scores, kinds = stored.scores or [0.0] * count, stored.token_type or [_NORMAL] * count
    described = zip(scores, stored.tokens, kinds, strict=True)
    merges = [
        (token[:cut], token[cut:])
        for _, token, kind in sorted(described, key=lambda each: -each[0])
        for cut in range(1, len(token))
        if kind == _NORMAL and token[:cut] in ids and token[cut:] in ids
    ]
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    prefix = _SPACE if stored.add_space_prefix else ""
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(prefix), normalizers.Replace(" ", _SPACE)]
    )
    spaces, unprefix = decoders.Replace(_SPACE, " "), decoders.Strip(" ", left=len(prefix))
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), unprefix]
    )
    return tokenizer

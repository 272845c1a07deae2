"""Rebuilds a tokenizer from the metadata of a GGUF file."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers
from tokenizers import pre_tokenizers as splitters

from loomgrad_models.config import Config
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.language.vocabulary import Vocabulary
from loomgrad_models.tokenizer_settings import set_frame

_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4
_TURN_ENDS = (
    "<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|end_of_text|>",
    "<|endoftext|>", "<EOT>", "<|return|>", "<|call|>",
)  # fmt: skip
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_ENDINGS = "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS = rf"{_ENDINGS}|{_LEAD}\p{{L}}+"
_CASED_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"


class _PreTokenizer(NamedTuple):
    """How a family cuts a text into the pieces within which byte pairs are merged."""

    pieces: str | None = None
    """A regular expression, in place of GPT-2's."""
    single_digits: bool = False
    composes: bool = False
    """Whether the text is first brought into Unicode's form NFC."""
    ignore_merges: bool = False
    """Whether a piece that is a token is taken whole."""
    adds_bos: bool = False
    first_cuts: tuple[str, ...] = ()
    """Regular expressions whose matches are set apart before that."""


_LLAMA3 = _PreTokenizer(
    rf"{_WORDS}|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}", ignore_merges=True, adds_bos=True
)
_QWEN2 = _PreTokenizer(rf"{_WORDS}|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}", composes=True)
_PRE_TOKENIZERS = {
    **dict.fromkeys(["default", "gpt-2"], _PreTokenizer()),
    **dict.fromkeys(["llama3", "llama-v3", "llama-bpe", "falcon3"], _LLAMA3),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["smollm", "refact"], _PreTokenizer(single_digits=True)),
    "dbrx": _PreTokenizer(_LLAMA3.pieces),
    "qwen35": _QWEN2._replace(
        pieces=rf"{_ENDINGS}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*"
        rf"|{_SPACES}"
    ),
    "gpt-4o": _PreTokenizer(
        rf"(?:{_CASED_WORDS}){_ENDINGS}?|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}",
        ignore_merges=True,
    ),
    "deepseek-v3": _PreTokenizer(
        r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*"
        rf"|{_SPACES}",
        first_cuts=(r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+"),
    ),
    "tekken": _LLAMA3._replace(pieces=rf"{_CASED_WORDS}|\p{{N}}|{_SIGNS}[\r\n/]*|{_SPACES}"),
}


class _Stored(Config, frozen=True):
    """The keys under `tokenizer.ggml`. The model "llama" is SentencePiece, "gpt2" is byte pairs."""

    _harmless = r"\w+_token_id|token_type_count|add_sep_token"

    model: Literal["gpt2", "llama"]
    tokens: list[str]
    pre: str = "default"
    token_type: tuple[int, ...] = ()
    merges: tuple[str, ...] = ()
    scores: tuple[float, ...] = ()
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    seperator_token_id: int | None = None  # so it is spelt in the files
    mask_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool = True

    def __post_init__(self) -> None:
        if self.pre not in _PRE_TOKENIZERS:
            raise ValueError(f"the pre-tokenizer {self.pre!r} is not supported")

    def known(self, *tokens: int | None) -> list[int]:
        """Leaves out absent tokens, which some files give a number past the last."""
        return [each for each in tokens if each is not None and 0 <= each < len(self.tokens)]


def vocabulary_of(path: str, metadata: Mapping[str, Any]) -> Vocabulary:
    keys = keys_under("tokenizer.ggml.", metadata)
    architecture = metadata.get("general.architecture")
    if architecture == "qwen2":  # older files do not name theirs
        keys.setdefault("pre", "qwen2")
    try:
        stored = _Stored._parse(keys)
        tokenizer = _tokenizer(stored, architecture == "phi3" and stored.model == "llama")
    except Exception as error:  # the only type that tokenizers raises
        raise ModelError(f"cannot use the tokenizer in {path}: {summary(error)}") from error
    ends = stored.eos_token_id, stored.eot_token_id, stored.eom_token_id
    # In gpt-oss, <|end|> only ends the reasoning that comes before the answer.
    reasons = tokenizer.token_to_id("<|return|>") is not None
    turn_ends = [each for each in _TURN_ENDS if not (reasons and each == "<|end|>")]
    stop = frozenset(stored.known(*ends, *map(tokenizer.token_to_id, turn_ends)))
    ids = {
        "unk_token": stored.unknown_token_id,
        "pad_token": stored.padding_token_id,
        "sep_token": stored.seperator_token_id,
        "mask_token": stored.mask_token_id,
    }
    named = {name: stored.tokens[at] for name, given in ids.items() for at in stored.known(given)}
    bos, eos = (at if stored.known(at) else None for at in (stored.bos_token_id, ends[0]))
    return Vocabulary(tokenizer, bos, eos, stop, metadata.get("tokenizer.chat_template"), named)


def keys_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    return {key[len(prefix) :]: value for key, value in metadata.items() if key.startswith(prefix)}


def _tokenizer(stored: _Stored, is_phi3: bool) -> Tokenizer:
    """Phi-3's markers swallow the white space after them, which no key says."""
    ids = {token: at for at, token in enumerate(stored.tokens)}
    tokenizer = _byte_pairs(stored, ids) if stored.model == "gpt2" else _sentence_piece(stored, ids)
    tokenizer.add_tokens(
        [
            AddedToken(
                token,
                special=kind != _USER_DEFINED,
                normalized=False,
                rstrip=is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(stored.tokens, stored.token_type, strict=False)
            if kind in (_UNKNOWN, _CONTROL, _USER_DEFINED)
        ]
    )
    usual = stored.model == "llama" or _PRE_TOKENIZERS[stored.pre].adds_bos
    adds_bos = usual if stored.add_bos_token is None else stored.add_bos_token
    before = stored.known(stored.bos_token_id) if adds_bos else []
    set_frame(tokenizer, before, stored.known(stored.eos_token_id) if stored.add_eos_token else [])
    return tokenizer


def _byte_pairs(stored: _Stored, ids: dict[str, int]) -> Tokenizer:
    merges = [(left, right) for left, right in (pair.split(" ") for pair in stored.merges)]
    pre = _PRE_TOKENIZERS[stored.pre]
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=pre.ignore_merges))
    steps: list[splitters.PreTokenizer] = [
        splitters.ByteLevel(add_prefix_space=False, use_regex=pre.pieces is None)
    ]
    if pre.pieces:
        steps[:0] = [splitters.Split(Regex(x), "isolated") for x in (*pre.first_cuts, pre.pieces)]
    if pre.single_digits:
        steps.insert(0, splitters.Digits(individual_digits=True))
    if pre.composes:
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = splitters.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentence_piece(stored: _Stored, ids: dict[str, int]) -> Tokenizer:
    """SentencePiece joins whichever two neighbours make the token with the best score."""
    count = len(stored.tokens)  # the format makes scores and types optional
    scores, kinds = stored.scores or (0.0,) * count, stored.token_type or (_NORMAL,) * count
    described = zip(scores, stored.tokens, kinds, strict=True)
    merges = [
        (token[:cut], token[cut:])
        for _, token, kind in sorted(described, key=lambda each: -each[0])
        for cut in range(1, len(token))
        if kind == _NORMAL and token[:cut] in ids and token[cut:] in ids
    ]
    # A character with no token and no tokens for its bytes would otherwise vanish.
    unknown = [stored.tokens[at] for at in stored.known(stored.unknown_token_id)]
    unknown += [token for token, kind in zip(stored.tokens, kinds, strict=True) if kind == _UNKNOWN]
    pairs = models.BPE(ids, merges, unk_token=next(iter(unknown), None), byte_fallback=True)
    tokenizer = Tokenizer(pairs)
    prefix = _SPACE if stored.add_space_prefix else ""
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.Prepend(prefix), normalizers.Replace(" ", _SPACE)]
    )
    spaces, unprefix = decoders.Replace(_SPACE, " "), decoders.Strip(" ", left=len(prefix))
    tokenizer.decoder = decoders.Sequence(
        [spaces, decoders.ByteFallback(), decoders.Fuse(), unprefix]
    )
    return tokenizer

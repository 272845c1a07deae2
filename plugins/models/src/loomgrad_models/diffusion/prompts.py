"""CLIP's tokenizer, from the files that diffusion models are published with."""

from __future__ import annotations

from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers

from loomgrad_models.errors import ModelError, summary
from loomgrad_models.folder import Folder
from loomgrad_models.tokenizer_settings import TokenizerSettings

_START, _END = "<|startoftext|>", "<|endoftext|>"
_WORDS = r"'(?:[stmd]|re|ve|ll)|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+"


class PromptTokenizer:
    """Gives every prompt the same length: a start, the text, an end, and padding."""

    def __init__(self, folder: Folder, length: int) -> None:
        settings = TokenizerSettings.from_folder(folder)
        self.length = int(min(length, settings.model_max_length or length))
        self._tokenizer = folder.tokenizer() if folder.find("tokenizer.json") else _build(folder)
        settings.add_tokens_to(self._tokenizer, folder)
        usual = {"bos_token": _START, "eos_token": _END, "pad_token": _END}
        marks = [settings.named.get(name, default) for name, default in usual.items()]
        self._tokenizer.add_special_tokens([AddedToken(mark, normalized=False) for mark in marks])
        self._start, self._end, self._pad = map(self._tokenizer.get_vocab().__getitem__, marks)

    def __call__(self, prompt: str) -> list[int]:
        words = self._tokenizer.encode(prompt, add_special_tokens=False).ids
        if (spare := self.length - 2 - len(words)) < 0:
            raise ModelError(f"the prompt has {len(words)} tokens; {self.length - 2} is the most")
        return [self._start, *words, self._end] + [self._pad] * spare


def _build(folder: Folder) -> Tokenizer:
    files = [str(folder.file(name)) for name in ("vocab.json", "merges.txt")]
    try:
        pairs = models.BPE.from_file(*files, end_of_word_suffix="</w>", unk_token=_END)
    except Exception as error:  # the only type that the library raises
        raise ModelError(f"cannot use the tokenizer in {folder}: {summary(error)}") from error
    tokenizer = Tokenizer(pairs)
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()])
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_WORDS), "removed", invert=True),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return tokenizer

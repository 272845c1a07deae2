"""What a Whisper folder says about its decoder's special tokens, and about its audio."""

from __future__ import annotations

from typing import Annotated, Literal, Self, TypeAlias

import msgspec

from loomgrad_models.config import Config
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder

# A generation_config.json may name its language in English.
_LANGUAGES = """
    afrikaans=af albanian=sq amharic=am arabic=ar armenian=hy assamese=as azerbaijani=az
    bashkir=ba basque=eu belarusian=be bengali=bn bosnian=bs breton=br bulgarian=bg burmese=my
    cantonese=yue castilian=es catalan=ca chinese=zh croatian=hr czech=cs danish=da dutch=nl
    english=en estonian=et faroese=fo finnish=fi flemish=nl french=fr galician=gl georgian=ka
    german=de greek=el gujarati=gu haitian=ht haitian_creole=ht hausa=ha hawaiian=haw hebrew=he
    hindi=hi hungarian=hu icelandic=is indonesian=id italian=it japanese=ja javanese=jw
    kannada=kn kazakh=kk khmer=km korean=ko lao=lo latin=la latvian=lv letzeburgesch=lb
    lingala=ln lithuanian=lt luxembourgish=lb macedonian=mk malagasy=mg malay=ms malayalam=ml
    maltese=mt mandarin=zh maori=mi marathi=mr moldavian=ro moldovan=ro mongolian=mn myanmar=my
    nepali=ne norwegian=no nynorsk=nn occitan=oc panjabi=pa pashto=ps persian=fa polish=pl
    portuguese=pt punjabi=pa pushto=ps romanian=ro russian=ru sanskrit=sa serbian=sr shona=sn
    sindhi=sd sinhala=si sinhalese=si slovak=sk slovenian=sl somali=so spanish=es sundanese=su
    swahili=sw swedish=sv tagalog=tl tajik=tg tamil=ta tatar=tt telugu=te thai=th tibetan=bo
    turkish=tr turkmen=tk ukrainian=uk urdu=ur uzbek=uz valencian=ca vietnamese=vi welsh=cy
    yiddish=yi yoruba=yo
"""
_CODES = dict(pair.split("=") for pair in _LANGUAGES.split())
_Temperature: TypeAlias = Annotated[float, msgspec.Meta(ge=0)]


class _Features(Config, frozen=True):
    """preprocessor_config.json, which must describe `log_mel_spectrogram`."""

    _harmless = (
        r"feature_extractor_type|processor_class|return_attention_mask"
        r"|feature_size|mel_filters|chunk_length|n_samples|nb_max_frames"
    )

    sampling_rate: Literal[16000] = 16000
    hop_length: Literal[160] = 160
    n_fft: Literal[400] = 400
    padding_side: Literal["right"] = "right"


class _Forced(msgspec.Struct):
    forced_decoder_ids: list[tuple[int, int | None]] | None = None
    """The older way to state the language and the task: tokens, by their positions."""


class Protocol(_Forced, kw_only=True):
    """The special tokens that steer the decoder. An English-only model has no languages."""

    decoder_start_token_id: int
    eos_token_id: int
    no_timestamps_token_id: int
    suppress_tokens: list[int] | None = None
    begin_suppress_tokens: list[int] | None = None
    lang_to_id: dict[str, int] = {}
    task_to_id: dict[str, int] = {}
    language: str | None = None
    task: str | None = None
    # For long audio. The defaults are those of OpenAI's `transcribe`.
    prev_sot_token_id: int | None = None
    max_initial_timestamp_index: Annotated[int, msgspec.Meta(ge=0)] | None = 50
    condition_on_prev_tokens: bool = True
    temperature: _Temperature | Annotated[list[_Temperature], msgspec.Meta(min_length=1)] | None = (
        None
    )
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = -1.0
    no_speech_threshold: float | None = 0.6

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps_token_id + 1

    @property
    def temperatures(self) -> list[float]:
        """To try in turn. A single number is ignored: transformers saves its default of 1."""
        return (
            self.temperature if isinstance(self.temperature, list) else [0, 0.2, 0.4, 0.6, 0.8, 1]
        )

    @classmethod
    def from_folder(cls, folder: Folder) -> Self:
        if folder.find("preprocessor_config.json"):
            folder.json("preprocessor_config.json", _Features)
        protocol = folder.json("generation_config.json", cls)
        if protocol.forced_decoder_ids is None:
            protocol.forced_decoder_ids = folder.json("config.json", _Forced).forced_decoder_ids
        protocol.opening(None)  # a setting that cannot be followed is refused now
        return protocol

    def opening(self, language: str | None) -> list[int | None]:
        """The tokens before the text. None stands for the language, if it must be detected."""
        language, task = language or self.language, self.task
        if not (language or task):
            language, task = self._forced()
        code = (language or "").lower().removeprefix("<|").removesuffix("|>")
        tag = f"<|{_CODES.get(code.replace(' ', '_'), code)}|>"
        if language and tag not in (self.lang_to_id or ["<|en|>"]):
            raise ModelError(f"the model does not know the language {language!r}")
        task = task or "transcribe"
        if task not in (self.task_to_id if self.lang_to_id else ["transcribe"]):
            raise ModelError(f"the model does not know the task {task!r}")
        steering = [self.lang_to_id.get(tag), self.task_to_id[task]] if self.lang_to_id else []
        return [self.decoder_start_token_id, *steering, self.no_timestamps_token_id]

    def _forced(self) -> tuple[str | None, str | None]:
        """The language and the task of `forced_decoder_ids`."""
        tokens = {token for _, token in self.forced_decoder_ids or []}
        language, task = (
            next((name for name, token in names.items() if token in tokens), None)
            for names in (self.lang_to_id, self.task_to_id)
        )
        known = {self.lang_to_id.get(language or ""), self.task_to_id.get(task or "")}
        if others := tokens - known - {None, self.no_timestamps_token_id}:
            raise ModelError(
                f"forced_decoder_ids has the token {others.pop()}, which is not supported"
            )
        return language, task

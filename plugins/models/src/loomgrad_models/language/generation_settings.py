"""How a model's makers say that its tokens should be drawn."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from loomgrad_models.config import Positive
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.sampling import Sampler

_USUAL_TEMPERATURE = 0.7
# The other settings that would change the tokens, with the value that turns each off.
_UNAPPLIED = {"typical_p": 1, "num_beams": 1, "guidance_scale": 1}
_UNAPPLIED |= dict.fromkeys(
    "min_p top_h presence_penalty frequency_penalty no_repeat_ngram_size epsilon_cutoff eta_cutoff"
    " penalty_alpha min_length min_new_tokens bad_words_ids suppress_tokens begin_suppress_tokens"
    " sequence_bias forced_bos_token_id forced_eos_token_id stop_strings"
    " mirostat xtc_probability".split(),
    0,
)


class _Stated(msgspec.Struct):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: Positive | None = None


class GenerationSettings(NamedTuple):
    """What a generation_config.json states. Each number is None where it says nothing."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float | None = None
    unapplied: tuple[str, ...] = ()
    """Its other settings that would change the tokens, which `Sampler` lacks."""

    @staticmethod
    def parse(stored: Mapping[str, Any], source: object) -> GenerationSettings:
        try:
            stated = msgspec.convert(stored, _Stated, strict=False)
        except ValueError as error:
            problem = summary(error)
            raise ModelError(f"cannot use the generation settings of {source}: {problem}") from None
        temperature = stated.temperature
        if stated.do_sample is False:
            temperature = 0.0
        elif stated.do_sample and temperature is None:
            temperature = 1.0
        top_k = stated.top_k if (stated.top_k or 0) > 0 else None
        top_p = None if stated.top_p == 1 else stated.top_p
        unapplied = (key for key, off in _UNAPPLIED.items() if (stored.get(key) or off) != off)
        penalty = stated.repetition_penalty
        return GenerationSettings(temperature, top_k, top_p, penalty, tuple(unapplied))

    def sampler(
        self, temperature: float | None = None, top_k: int | None = None, top_p: float | None = None
    ) -> Sampler:
        """Each argument overrules the model's setting. With neither, the temperature is 0.7."""
        if temperature is None:
            temperature = _USUAL_TEMPERATURE if self.temperature is None else self.temperature
        top_k = self.top_k if top_k is None else top_k
        top_p = self.top_p if top_p is None else top_p
        return Sampler(temperature, top_k, top_p, self.repetition_penalty or 1.0)

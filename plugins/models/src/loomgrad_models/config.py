"""Typed configurations, which account for every setting of the file that they are read from."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

import msgspec

T = TypeVar("T")
Count: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
# A configuration's layers are all built before any weight is looked for, so they are bounded.
Depth: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=256)]
Repeats: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=16)]
Stages: TypeAlias = Annotated[tuple[T, ...], msgspec.Meta(min_length=1, max_length=8)]
# Within float32, in which these are applied.
Finite: TypeAlias = Annotated[float, msgspec.Meta(ge=-1e38, le=1e38)]
Positive: TypeAlias = Annotated[float, msgspec.Meta(gt=0, le=1e38)]
Epsilon: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1e38)]
Probability: TypeAlias = Annotated[float, msgspec.Meta(ge=0, le=1)]
One: TypeAlias = Annotated[float, msgspec.Meta(ge=1, le=1)]  # Literal takes no floats

_ALWAYS_HARMLESS = (
    r"_.*|initializer_\w+|output_attentions|attn_implementation|\w*flash_att\w+"
    r"|quantization_config"  # which the checkpoint reads
)
_MATHS = re.compile(
    r"(^|_)(act|activation|adapters?|alibi|attention|attn|auto_map|bias|causal|clamp|clip"
    r"|compress\w*|dropout|embed\w*|eps|epsilon|experts?|factor|heads?|kv|layers?|logits?|lora|moe"
    r"|multiplier|\w*norm|positions?|qkv?|quant\w*|residual|m?rope|rotary|router|scale|scaling"
    r"|softcap\w*|window)(_|$)"
)


class Config(msgspec.Struct, frozen=True):
    """The settings that a model applies, under the names that its files give them.

    A field with a `Literal` type refuses the variants of an architecture that are not implemented.
    A setting that is not a field is refused too, unless it is turned off or `_harmless`.
    """

    _harmless: ClassVar[str] = ""
    """Matches the settings that change no result, or only repeat the shapes of tensors."""
    _takes_notes: ClassVar[bool] = False
    """Whether any tool may add its own keys, as in transformers' config.json. An unknown key is
    then refused only if it is named after a part of a network."""

    @classmethod
    def _parse(cls, stored: object) -> Self:
        """Raises a ValueError that names the setting which cannot be applied."""
        settings = cls._completed(msgspec.convert(stored, dict[str, Any]))
        config = msgspec.convert(settings, cls, strict=False)
        if unknown := next(config._unknown(settings), None):
            raise ValueError(f"the setting {unknown} is not supported")
        return config

    @classmethod
    def _completed(cls, settings: dict[str, Any]) -> dict[str, Any]:
        """Resolves older names, and adds the defaults in which files differ from the fields."""
        return settings

    def _unknown(self, settings: Mapping[str, Any]) -> Iterator[str]:
        fields = dict(zip(self.__struct_encode_fields__, self.__struct_fields__, strict=True))
        for key, value in settings.items():
            if key in fields:
                if isinstance(inner := getattr(self, fields[key]), Config):
                    yield from (f"{key}.{each}" for each in inner._unknown(value))
                elif isinstance(inner, float) and math.isnan(inner):
                    yield f"{key} = NaN"
            elif self._may_matter(key) and (any(value) if isinstance(value, list) else value):
                yield f"{key} = {value!r:.60}"

    def _may_matter(self, key: str) -> bool:
        if re.fullmatch(f"{_ALWAYS_HARMLESS}|{self._harmless}", key):
            return False
        return not self._takes_notes or _MATHS.search(key) is not None


class TransformersConfig(Config, frozen=True):
    """A config.json of the transformers library."""

    _takes_notes = True

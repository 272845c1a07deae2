"""What all models share: a typed configuration, and loading weights by name."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Self, TypeAlias, TypeVar

import msgspec

from loomgrad import Tensor, nn
from loomgrad.dtype import DTypeLike
from loomgrad_models.errors import ModelError, summary
from loomgrad_models.folder import Folder

T = TypeVar("T")
Count: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=1 << 24)]
# A configuration's layers are all built before any weight is looked for, so they are bounded.
Depth: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=256)]
Repeats: TypeAlias = Annotated[int, msgspec.Meta(gt=0, le=16)]
Stages: TypeAlias = Annotated[tuple[T, ...], msgspec.Meta(min_length=1, max_length=8)]
Renames: TypeAlias = Mapping[str, str | Callable[[re.Match[str]], str]]


class Config(msgspec.Struct, frozen=True):
    """The fields of a config.json that a model uses, with Hugging Face's names and defaults.

    A field with a `Literal` type refuses the variants of an architecture that are not implemented.
    """


class Pretrained:
    """A model that `from_pretrained` can load. Its constructor gives random weights."""

    config_type: ClassVar[type[Config]]
    weights_stem: ClassVar[str] = "model"
    renames: ClassVar[Renames] = {}
    """Regular expressions that, applied in order, turn a tensor's path into its name in files."""

    def __init__(self, config: Any) -> None:
        raise NotImplementedError

    @classmethod
    def from_pretrained(
        cls,
        source: str | os.PathLike[str] | Folder,
        dtype: DTypeLike = "float32",
        devices: Sequence[str] = (),
    ) -> Self:
        """Loads a folder or a model of the Hugging Face hub: over `devices`, or the default one."""
        folder = source if isinstance(source, Folder) else Folder(source)
        config = folder.json("config.json", cls.config_type)
        try:
            model = cls(config)
        except (ArithmeticError, LookupError, ValueError) as error:
            raise ModelError(f"{folder} describes no possible model: {summary(error)}") from error
        if devices:
            model.shard_(devices)
        stored = model._standardize(folder.tensors(cls.weights_stem))
        targets = {
            renamed(path, cls.renames): target
            for path, target in nn.state.get_state_dict(model).items()
            if target.is_floating_point()  # a BatchNorm's counter matters to no result
        }
        check_shapes(folder, {name: each.shape for name, each in stored.items()}, targets)
        for name, target in targets.items():
            value = stored.pop(name)
            if not value.is_floating_point():
                raise ModelError(
                    f"the tensor {name} of {folder} is quantised to {value.dtype.name}:"
                    " quantised weights are read only from GGUF files"
                )
            target.replace(value.shard_like(target).cast(dtype)).realize()
        return model

    def shard_(self, devices: Sequence[str]) -> Self:
        """Divides the weights, and so the work of each layer, among `devices`."""
        raise ModelError(f"{type(self).__name__} cannot be divided among devices, as Llama can")

    def _standardize(self, stored: dict[str, Tensor]) -> dict[str, Tensor]:
        """Evens out the differences between the checkpoints of this architecture."""
        return stored


def renamed(name: str, renames: Renames) -> str:
    for pattern, replacement in renames.items():
        name = re.sub(pattern, replacement, name)
    return name


def check_shapes(
    source: object, stored: Mapping[str, tuple[int, ...]], targets: Mapping[str, Tensor]
) -> None:
    """Files may hold heads that a model does not use, but must agree with it on all else."""
    for name, target in targets.items():
        if name not in stored:
            raise ModelError(f"{source} lacks the tensor {name}")
        if stored[name] != target.shape:
            raise ModelError(
                f"the tensor {name} of {source} has shape {stored[name]}, but its configuration"
                f" calls for {target.shape}"
            )
    unnumbered = {re.sub(r"\.\d+\.", ".", name) for name in targets}
    for name in stored:
        if name not in targets and re.sub(r"\.\d+\.", ".", name) in unnumbered:
            raise ModelError(f"{source} has more layers than its configuration says: {name}")

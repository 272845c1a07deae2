"""Accounts for the tensors of a model's files: each is used, known to be harmless, or refused."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Generic, TypeVar

from loomgrad_models.errors import ModelError

T = TypeVar("T")

# Counters and tables that older libraries saved, and that follow from the configuration.
_BUFFERS = r".*\.(num_batches_tracked|position_ids|rotary_emb\.inv_freq)"


class Checkpoint(Generic[T]):
    """The tensors that no part of the model has taken yet."""

    def __init__(self, source: object, tensors: Iterable[tuple[str, T]]) -> None:
        self.source = source
        self.left: dict[str, T] = {}
        self._taken: set[str] = set()
        for name, tensor in tensors:
            if name in self.left:
                raise ModelError(f"{source} holds the tensor {name} under two names")
            self.left[name] = tensor

    def take(self, name: str) -> T:
        if name not in self.left:
            raise ModelError(f"{self.source} lacks the tensor {name}")
        self._taken.add(_unnumbered(name))
        return self.left.pop(name)

    def finish(self, harmless: str = "") -> None:
        """Refuses the tensors that are left, except for those that `harmless` matches."""
        for name in self.left:
            if re.fullmatch(f"{_BUFFERS}|{harmless}", name):
                continue
            if _unnumbered(name) in self._taken:
                raise ModelError(
                    f"{self.source} has more layers than its configuration says: {name}"
                )
            raise ModelError(f"{self.source} has the tensor {name}, which this model cannot apply")

    def check_shape(self, name: str, found: tuple[int, ...], wanted: tuple[int, ...]) -> None:
        if found != wanted:
            raise ModelError(
                f"the tensor {name} of {self.source} has shape {found}, but its configuration"
                f" calls for {wanted}"
            )


def _unnumbered(name: str) -> str:
    return re.sub(r"\.\d+\.", ".", name)

"""Notices when a model gets new weights, which outdate all that was cached from the old ones."""

from __future__ import annotations

import operator
import weakref

from loomgrad import Tensor, nn

# Every write, load or `replace` gives a tensor another storage version. `Tensor.uop` would say so
# too, but takes twenty times as long, and holding it would keep the old weights in memory.
_version_of = operator.attrgetter("_impl.storage.version")
_is_exported = operator.attrgetter("_impl.storage.exported")


class WeightWatch:
    """Compares the weights of `model` with those that it had when last asked."""

    def __init__(self, model: object) -> None:
        self._model = model
        self._weights: list[Tensor] = []
        self._versions: list[weakref.ref[object]] = []

    def have_changed(self, rescan: bool) -> bool:
        """`rescan` is slower, and also finds swapped layers and memory shared through DLPack."""
        if rescan:
            self._weights = nn.state.get_parameters(self._model)
        versions = list(map(weakref.ref, map(_version_of, self._weights)))
        changed, self._versions = versions != self._versions, versions
        return changed or (rescan and any(map(_is_exported, self._weights)))

    def formats(self) -> list[object]:
        """What a cache and a recording are made for: these tensors, with any values."""
        return [(id(each), each.shape, each.dtype, each.device) for each in self._weights]

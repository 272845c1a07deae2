"""Keeps a layer out of training mode."""

from __future__ import annotations

from typing import Any

from loomgrad.tensor import Tensor


class Eval:
    """Calls `layer` in evaluation mode, even in training. Its tensors keep their names.

    They still get gradients, unless they are frozen.

    >>> with Tensor.train():
    ...     Eval(Tensor.dropout)(Tensor.ones(3)).tolist()
    [1.0, 1.0, 1.0]
    """

    def __init__(self, layer: Any) -> None:
        vars(self)["layer"] = layer

    def __call__(self, *args: Any, **options: Any) -> Any:
        with Tensor.train(False):
            return self.layer(*args, **options)

    def __getattr__(self, name: str) -> Any:
        if name == "layer" or name.startswith("__"):  # as when it is unpickled
            raise AttributeError(name)
        return getattr(self.layer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.layer, name, value)

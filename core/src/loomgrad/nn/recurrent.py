"""Recurrent layers over whole sequences, with PyTorch's arguments and names of weights."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from loomgrad.dtype import DTypeLike
from loomgrad.tensor import Tensor
from loomgrad.tensor.arguments import DeviceLike
from loomgrad.tensor.loops import scan

_State: TypeAlias = tuple[Tensor, ...]  # the output of a step comes first


class _Recurrent:
    _gates: ClassVar[int]

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        if hidden_size < 1 or num_layers < 1:
            raise ValueError(
                f"hidden_size and num_layers must be positive, not {hidden_size} and {num_layers}"
            )
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be from 0 to 1, not {dropout}")
        if not 0 <= proj_size < hidden_size:
            raise ValueError(f"proj_size must be from 0 to {hidden_size - 1}, not {proj_size}")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.bias, self.batch_first, self.dropout = bias, batch_first, dropout
        self.bidirectional, self.proj_size = bidirectional, proj_size
        rows, width, bound = self._gates * hidden_size, self._widths[0], 1 / math.sqrt(hidden_size)
        for layer in range(num_layers):
            shapes: dict[str, tuple[int, ...]] = {
                "weight_ih": (rows, width * len(self._suffixes) if layer else input_size),
                "weight_hh": (rows, width),
                **dict.fromkeys(("bias_ih", "bias_hh") if bias else (), (rows,)),
                **dict.fromkeys(("weight_hr",) if proj_size else (), (proj_size, hidden_size)),
            }
            for suffix in self._suffixes:
                for name, shape in shapes.items():
                    made = Tensor.uniform(shape, low=-bound, high=bound, device=device, dtype=dtype)
                    setattr(self, f"{name}_l{layer}{suffix}", made)

    @property
    def _suffixes(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    @property
    def _widths(self) -> tuple[int, ...]:
        """The last size of each part of the state."""
        raise NotImplementedError

    def _step(self, weights: dict[str, Tensor], state: _State, x: Tensor) -> tuple[_State, Tensor]:
        """The next state and the output. `x` has been through `weight_ih` and `_input_bias`."""
        raise NotImplementedError

    def _input_bias(self, weights: dict[str, Tensor]) -> Tensor:
        return weights["bias_ih"]

    def flatten_parameters(self) -> None:
        """Does nothing. Programs for PyTorch call it to suit cuDNN."""

    def _run(self, x: Tensor, state: Sequence[Tensor] | None) -> tuple[Tensor, _State]:
        if x.ndim not in (2, 3) or x.shape[-1] != self.input_size:
            raise ValueError(
                f"{type(self).__name__} takes 2 or 3 axes, the last of size {self.input_size},"
                f" not shape {x.shape}"
            )
        is_transposed = self.batch_first and x.ndim == 3
        x = x.transpose(0, 1) if is_transposed else x
        count = self.num_layers * len(self._suffixes)
        shapes = [(count, *x.shape[1:-1], width) for width in self._widths]
        if state is not None and (given := [each.shape for each in state]) != shapes:
            raise ValueError(f"for this input the state must have shapes {shapes}, not {given}")
        lasts: list[_State] = []
        for layer in range(self.num_layers):
            x, outputs = x.dropout(self.dropout) if layer and self.dropout else x, []
            for suffix in self._suffixes:
                weights = self._weights(f"_l{layer}{suffix}")
                bias = self._input_bias(weights) if self.bias else None
                inputs = x.linear(weights["weight_ih"].T, bias)  # one GEMM for all steps
                first = tuple(
                    Tensor.zeros(shape[1:], dtype=inputs.dtype, device=x.device)
                    if state is None
                    else state[part][len(lasts)].cast(inputs.dtype)
                    for part, shape in enumerate(shapes)
                )
                step = functools.partial(self._step, weights)
                last, output = scan(step, first, inputs, reverse=bool(suffix))
                lasts.append(last)
                outputs.append(output)
            x = Tensor.cat(*outputs, dim=-1) if self.bidirectional else outputs[0]
        stacked = tuple(Tensor.stack(*part) for part in zip(*lasts, strict=True))
        return x.transpose(0, 1) if is_transposed else x, stacked

    def _weights(self, ending: str) -> dict[str, Tensor]:
        names = ["weight_ih", "weight_hh"]
        names += ["bias_ih", "bias_hh"] * bool(self.bias) + ["weight_hr"] * bool(self.proj_size)
        return {name: getattr(self, name + ending) for name in names}


class LSTM(_Recurrent):
    """A long short-term memory. `lstm(x, hx=None)` gives `(output, (h, c))`.

    `x` is (steps, batch, input_size), with `batch_first` (batch, steps, input_size), or has no
    batch. `h` and `c` have a row for each layer and direction.

    >>> output, (h, c) = LSTM(3, 4, num_layers=2)(Tensor.ones(7, 5, 3))
    >>> output.shape, h.shape, c.shape
    ((7, 5, 4), (2, 5, 4), (2, 5, 4))
    """

    _gates = 4

    @property
    def _widths(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def _input_bias(self, weights: dict[str, Tensor]) -> Tensor:
        return weights["bias_ih"] + weights["bias_hh"]

    def _step(self, weights: dict[str, Tensor], state: _State, x: Tensor) -> tuple[_State, Tensor]:
        h, c = state
        gates = x + h.linear(weights["weight_hh"].T)
        admit, forget, candidate, output = gates.chunk(4, dim=-1)
        c = forget.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        h = output.sigmoid() * c.tanh()
        h = h.linear(weights["weight_hr"].T) if self.proj_size else h
        return (h, c), h

    def __call__(
        self, x: Tensor, hx: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        if isinstance(hx, Tensor):
            raise TypeError("the state of an LSTM is a pair (h, c), not one tensor")
        output, (h, c) = self._run(x, hx)
        return output, (h, c)


class GRU(_Recurrent):
    """A gated recurrent unit. `gru(x, hx=None)` gives `(output, h)`, shaped as an `LSTM`'s.

    >>> output, h = GRU(3, 4, bidirectional=True)(Tensor.ones(7, 5, 3))
    >>> output.shape, h.shape
    ((7, 5, 8), (2, 5, 4))
    """

    _gates = 3

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        device: DeviceLike = None,
        dtype: DTypeLike | None = None,
    ) -> None:
        options = num_layers, bias, batch_first, dropout, bidirectional
        super().__init__(input_size, hidden_size, *options, 0, device, dtype)

    @property
    def _widths(self) -> tuple[int, ...]:
        return (self.hidden_size,)

    def _step(self, weights: dict[str, Tensor], state: _State, x: Tensor) -> tuple[_State, Tensor]:
        (h,) = state
        of_input = x.chunk(3, dim=-1)
        of_state = h.linear(weights["weight_hh"].T, weights.get("bias_hh")).chunk(3, dim=-1)
        reset, update = ((of_input[gate] + of_state[gate]).sigmoid() for gate in range(2))
        candidate = (of_input[2] + reset * of_state[2]).tanh()
        h = candidate + update * (h - candidate)
        return (h,), h

    def __call__(self, x: Tensor, hx: Tensor | None = None) -> tuple[Tensor, Tensor]:
        output, (h,) = self._run(x, None if hx is None else (hx,))
        return output, h

"""The layers that are products or lookups."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import ClassVar, TypeAlias

from loomgrad.tensor import Tensor

Sizes: TypeAlias = int | Sequence[int]


def _initial(*shape: int, fan_in: int) -> Tensor:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    return Tensor.uniform(*shape, low=-bound, high=bound)


def _for_each_axis(value: Sizes, rank: int) -> tuple[int, ...]:
    return tuple(value) if isinstance(value, Sequence) else (value,) * rank


class Linear:
    """`x @ weight.T + bias`.

    >>> Linear(3, 5)(Tensor.ones(2, 3)).shape
    (2, 5)
    """

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        self.weight = _initial(out_features, in_features, fan_in=in_features)
        self.bias = _initial(out_features, fan_in=in_features) if bias else None

    def __call__(self, x: Tensor) -> Tensor:
        return x.linear(self.weight.transpose(), self.bias)


class Conv2d:
    """A convolution over as many axes as `kernel_size` has; two if it is an int.

    >>> Conv2d(3, 8, 3, padding="same")(Tensor.ones(1, 3, 5, 5)).shape
    (1, 8, 5, 5)
    """

    _rank: ClassVar[int] = 2

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{in_channels} input and {out_channels} output channels"
                f" cannot be split into {groups} groups"
            )
        self.kernel_size = _for_each_axis(kernel_size, self._rank)
        self.stride, self.dilation, self.groups = stride, dilation, groups
        self.padding = self._named_padding(padding) if isinstance(padding, str) else padding
        fan_in = in_channels * math.prod(self.kernel_size)
        self.weight = _initial(
            out_channels, in_channels // groups, *self.kernel_size, fan_in=fan_in
        )
        self.bias = _initial(out_channels, fan_in=fan_in) if bias else None

    def _named_padding(self, name: str) -> tuple[int, ...]:
        rank = len(self.kernel_size)
        if name.lower() != "same":
            raise ValueError(f"padding is a number, a sequence or 'same', not {name!r}")
        if set(_for_each_axis(self.stride, rank)) != {1}:
            raise ValueError(f"padding='same' needs a stride of 1, not {self.stride}")
        pairs = zip(self.kernel_size, _for_each_axis(self.dilation, rank), strict=True)
        totals = [dilation * (size - 1) for size, dilation in pairs]
        return tuple(side for total in reversed(totals) for side in (total // 2, (total + 1) // 2))

    def __call__(self, x: Tensor) -> Tensor:
        return x.conv2d(
            self.weight, self.bias, self.groups, self.stride, self.dilation, self.padding
        )


class Conv1d(Conv2d):
    """A convolution over one axis.

    >>> Conv1d(2, 4, 3)(Tensor.ones(1, 2, 10)).shape
    (1, 4, 8)
    """

    _rank = 1


class ConvTranspose2d(Conv2d):
    """The adjoint of `Conv2d`. Its weight is (in, out / groups, *kernel_size).

    >>> ConvTranspose2d(2, 4, 2, stride=2)(Tensor.ones(1, 2, 3, 3)).shape
    (1, 4, 6, 6)
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
    ) -> None:
        # The first weight is drawn and dropped, so that a seed gives tinygrad's values.
        super().__init__(
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias
        )
        fan_in = in_channels * math.prod(self.kernel_size)
        self.weight = _initial(
            in_channels, out_channels // groups, *self.kernel_size, fan_in=fan_in
        )
        self.output_padding = output_padding

    def __call__(self, x: Tensor) -> Tensor:
        options = self.groups, self.stride, self.dilation, self.padding, self.output_padding
        return x.conv_transpose2d(self.weight, self.bias, *options)


class ConvTranspose1d(ConvTranspose2d):
    """The adjoint of `Conv1d`.

    >>> ConvTranspose1d(2, 4, 3)(Tensor.ones(1, 2, 8)).shape
    (1, 4, 10)
    """

    _rank = 1


class Embedding:
    """Looks up rows of `weight`. Negative indices count from the end.

    One that is out of range is an `IndexError`, or gives zeros if not `strict`.

    >>> Embedding(10, 4)(Tensor([[1, 2, 3]])).shape
    (1, 3, 4)
    """

    strict = True  # for those that 0.1.0 pickled

    def __init__(self, vocab_size: int, embed_size: int, strict: bool = True) -> None:
        self.weight, self.strict = Tensor.glorot_uniform(vocab_size, embed_size), strict

    def __call__(self, idx: Tensor) -> Tensor:
        if not idx.dtype.is_int:
            raise TypeError(f"an Embedding takes integer indices, not {idx.dtype.name}")
        return self.weight._rows(self.weight._index_along(0, idx, self.strict))


class LSTMCell:
    """One step of an LSTM, with the gates in PyTorch's order. Gives the next (h, c).

    >>> h, c = LSTMCell(3, 4)(Tensor.ones(2, 3))
    >>> h.shape, c.shape
    ((2, 4), (2, 4))
    """

    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.weight_ih = _initial(4 * hidden_size, input_size, fan_in=hidden_size)
        self.weight_hh = _initial(4 * hidden_size, hidden_size, fan_in=hidden_size)
        self.bias_ih = Tensor.zeros(4 * hidden_size) if bias else None
        self.bias_hh = Tensor.zeros(4 * hidden_size) if bias else None

    def __call__(self, x: Tensor, hc: tuple[Tensor, Tensor] | None = None) -> tuple[Tensor, Tensor]:
        if hc is None:
            rest = Tensor.zeros(
                *x.shape[:-1], self.weight_hh.shape[1], dtype=x.dtype, device=x.device
            )
            hc = rest, rest
        h, c = hc
        gates = x.linear(self.weight_ih.T, self.bias_ih) + h.linear(self.weight_hh.T, self.bias_hh)
        admit, forget, candidate, output = gates.chunk(4, dim=-1)
        c = forget.sigmoid() * c + admit.sigmoid() * candidate.tanh()
        return output.sigmoid() * c.tanh(), c

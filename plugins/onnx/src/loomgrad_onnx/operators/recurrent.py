"""RNN, GRU and LSTM."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, TypeAlias

from loomgrad import Tensor, scan
from loomgrad_onnx.operators.indexing import reverse_sequence
from loomgrad_onnx.registry import implements

Direction: TypeAlias = Literal["forward", "reverse", "bidirectional"]
Activation: TypeAlias = Callable[[Tensor], Tensor]
State: TypeAlias = Sequence[Tensor]
# From the direction's number, the projected input and the state, to the next state.
Cell: TypeAlias = Callable[[int, Tensor, State], State]

_ACTIVATIONS: dict[str, Activation] = {
    "relu": Tensor.relu,
    "sigmoid": Tensor.sigmoid,
    "softplus": Tensor.softplus,
    "softsign": Tensor.softsign,
    "tanh": Tensor.tanh,
}


def _activation(name: str, clip: float | None) -> Activation:
    if name.lower() not in _ACTIVATIONS:
        raise NotImplementedError(f"the activation {name} is not supported")
    function = _ACTIVATIONS[name.lower()]
    return function if clip is None else lambda x: function(x.clamp(-clip, clip))


def _biases(bias: Tensor | None, weight: Tensor) -> Sequence[Tensor]:
    """Those of the input's projection, and those of the state's."""
    return (
        [Tensor.zeros(weight.shape[:2], dtype=weight.dtype)] * 2
        if bias is None
        else bias.chunk(2, 1)
    )


def _recur(
    cell: Cell,
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    lengths: Tensor | None,
    initial: Sequence[Tensor | None],
    hidden: int,
    direction: Direction,
    layout: int,
) -> tuple[Tensor, ...]:
    """The hidden state at each time, and each part of the last state."""
    x = x.transpose() if layout else x
    zeros = Tensor.zeros(weight.shape[0], x.shape[1], hidden, dtype=x.dtype)
    starts = [zeros if each is None else each.transpose() if layout else each for each in initial]

    def reversed_in_time(y: Tensor) -> Tensor:
        return y.flip(0) if lengths is None else reverse_sequence(y, lengths)

    def step(way: int, state: State, row: tuple[Tensor, Tensor | None]) -> tuple[State, Tensor]:
        projected, going = row
        new = cell(way, projected, state)
        if going is None:
            return new, new[0]
        return [going.where(a, b) for a, b in zip(new, state, strict=True)], going.where(new[0], 0)

    times = Tensor.arange(x.shape[0]).reshape(x.shape[0], 1, 1)
    valid = None if lengths is None else times < lengths.unsqueeze(1)
    histories, ends = [], []
    for way in range(weight.shape[0]):
        backward = direction == "reverse" or way == 1
        projected = (reversed_in_time(x) if backward else x).linear(weight[way].T, bias[way])
        first = [each[way] for each in starts]
        state, history = scan(functools.partial(step, way), first, (projected, valid))
        histories.append(reversed_in_time(history) if backward else history)
        ends.append(state)
    y = Tensor.stack(*histories, dim=1)
    lasts = (Tensor.stack(*parts, dim=layout) for parts in zip(*ends, strict=True))
    return y.permute(2, 0, 1, 3) if layout else y, *lasts


@implements("RNN", since=7)
def rnn(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Tanh",) * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    functions = [_activation(name, clip) for name in activations]
    input_bias, state_bias = _biases(bias, weight)

    def cell(way: int, projected: Tensor, state: State) -> State:
        return [functions[way](projected + state[0].linear(recurrence[way].T, state_bias[way]))]

    return _recur(
        cell, x, weight, input_bias, lengths, [initial_h], recurrence.shape[2], direction, layout
    )


@implements("GRU", since=7)
def gru(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh") * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    layout: Literal[0, 1] = 0,
    linear_before_reset: int = 0,
) -> tuple[Tensor, ...]:
    functions = [_activation(name, clip) for name in activations]
    input_bias, state_bias = _biases(bias, weight)
    hidden = recurrence.shape[2]

    def cell(way: int, projected: Tensor, state: State) -> State:
        gate, squash = functions[2 * way : 2 * way + 2]
        h, weights, offsets = state[0], recurrence[way].T, state_bias[way]
        gates, new = slice(2 * hidden), slice(2 * hidden, None)
        update, reset = gate(
            projected[:, gates] + h.linear(weights[:, gates], offsets[gates])
        ).chunk(2, 1)
        if linear_before_reset:
            recalled = reset * h.linear(weights[:, new], offsets[new])
        else:
            recalled = (reset * h).linear(weights[:, new], offsets[new])
        return [(1 - update) * squash(projected[:, new] + recalled) + update * h]

    return _recur(cell, x, weight, input_bias, lengths, [initial_h], hidden, direction, layout)


@implements("LSTM", since=7)
def lstm(
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial_h: Tensor | None = None,
    initial_c: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    activations: Sequence[str] = ("Sigmoid", "Tanh", "Tanh") * 2,
    clip: float | None = None,
    direction: Direction = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: Literal[0, 1] = 0,
) -> tuple[Tensor, ...]:
    # What leaves the cell state is not clipped.
    functions = [
        _activation(name, None if at % 3 == 2 else clip) for at, name in enumerate(activations)
    ]
    input_bias, state_bias = _biases(bias, weight)

    def cell(way: int, projected: Tensor, state: State) -> State:
        gate, squash, emit = functions[3 * way : 3 * way + 3]
        h, c = state
        *gates, candidate = (projected + h.linear(recurrence[way].T, state_bias[way])).chunk(4, 1)

        def opened(at: int, memory: Tensor) -> Tensor:
            peep = 0 if peepholes is None else peepholes[way].chunk(3)[at] * memory
            return gate(gates[at] + peep)

        admit = opened(0, c)
        c = (1 - admit if input_forget else opened(2, c)) * c + admit * squash(candidate)
        return [opened(1, c) * emit(c), c]

    initial = [initial_h, initial_c]
    return _recur(
        cell, x, weight, input_bias, lengths, initial, recurrence.shape[2], direction, layout
    )

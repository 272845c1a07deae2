"""Small models, trained for a few recorded steps beside the reference."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from loomgrad import Tensor, TinyJit, scan
from loomgrad.backend import dtypes
from loomgrad_conformance.cases import FLOATS, Case, Expression, agree, expression
from loomgrad_conformance.inputs import Input, Random, draw, feed, indices, weights
from loomgrad_conformance.reference import Array

_STEPS = 4
_CLASSES = 10


def perceptron(x: Any, w1: Any, b1: Any, w2: Any) -> Any:
    return (x @ w1 + b1).tanh() @ w2


def convolutional(x: Any, k1: Any, k2: Any, w: Any) -> Any:
    x = x.conv2d(k1, padding=1).layernorm((0, 2, 3)).relu().max_pool2d()
    return x.conv2d(k2, stride=2).silu().flatten(1) @ w


def transformer(tokens: Any, table: Any, qkv: Any, out: Any, up: Any, down: Any) -> Any:
    x = table[tokens] * 4
    heads = (x.layernorm() @ qkv).reshape(2, 7, 3, 2, 8).permute(2, 0, 3, 1, 4)
    mixed = heads[0].scaled_dot_product_attention(heads[1], heads[2], is_causal=True)
    x = x + mixed.transpose(1, 2).reshape(2, 7, 16) @ out
    x = x + (x.layernorm() @ up).gelu() @ down
    return (x.layernorm() @ table.T).reshape(14, _CLASSES)


def recurrent(x: Any, w: Any, u: Any, out: Any) -> Any:
    hidden = (x[:, 0] @ w[:, :12]).tanh()
    for time in range(1, 3):
        gates = x[:, time] @ w + hidden @ u
        keep = gates[:, 12:].sigmoid()
        hidden = keep * hidden + (1 - keep) * gates[:, :12].tanh()
    return hidden @ out


def scanned(tokens: Any, table: Any, u: Any, out: Any) -> Any:
    def step(hidden: Any, token: Any) -> tuple[Any, Any]:
        return (table[token] + hidden @ u).tanh(), hidden

    hidden = table[:5]
    if isinstance(tokens, Tensor):
        hidden, earlier = scan(step, hidden, tokens)
        return (hidden + earlier.sum(0)) @ out
    total = 0
    for time in range(tokens.shape[0]):
        hidden, y = step(hidden, tokens[time])
        total = y + total
    return (hidden + total) @ out


def _matrix(rows: int, columns: int) -> Input:
    return weights(rows, columns, terms=rows)


# The number of rows of logits, the input, and then the parameters.
_MODELS: dict[Expression, tuple[int, list[Input]]] = {
    perceptron: (13, [(13, 29), _matrix(29, 35), (35,), _matrix(35, _CLASSES)]),
    convolutional: (
        3,
        [
            (3, 1, 10, 10),
            weights(4, 1, 3, 3, terms=9),
            weights(6, 4, 3, 3, terms=36),
            _matrix(24, _CLASSES),
        ],
    ),
    transformer: (
        14,
        [
            indices(2, 7, below=_CLASSES),
            weights(_CLASSES, 16, terms=16),
            _matrix(16, 48),
            _matrix(16, 16),
            _matrix(16, 32),
            _matrix(32, 16),
        ],
    ),
    recurrent: (5, [(5, 3, 9), _matrix(9, 24), _matrix(12, 24), _matrix(12, _CLASSES)]),
    scanned: (5, [indices(4, 5, below=7), (7, 12), _matrix(12, 12), _matrix(12, _CLASSES)]),
}


def cases() -> Iterator[Case]:
    for model, (rows, inputs) in _MODELS.items():
        name = f"models/{model.__name__}"
        yield from expression(f"{name}/forward", model, *inputs, over=FLOATS[:3])
        yield Case(f"{name}/training", _training(model, rows, inputs), quick=model is not recurrent)


def _training(model: Expression, rows: int, inputs: list[Input]) -> Callable[[Random], None]:
    def step(x: Any, labels: Any, *parameters: Any) -> Any:
        loss = model(x, *parameters).sparse_categorical_crossentropy(labels)
        for parameter, gradient in zip(parameters, loss.gradient(*parameters), strict=True):
            parameter.assign((parameter - gradient * 0.125).detach())
        return loss

    def run(random: Random) -> None:
        initial = [draw(each, random, dtypes.float32) for each in inputs[1:]]
        tensors, arrays = list(map(feed, initial)), list(map(Array.of, initial))
        recorded = TinyJit(lambda x, labels: step(x, labels, *tensors))
        for number in range(_STEPS):
            batch = (
                draw(inputs[0], random, dtypes.float32),
                random.integers(_CLASSES, size=rows, dtype=np.int32),
            )
            expected = step(*map(Array.of, batch), *arrays)
            agree(recorded(*map(feed, batch)), expected, when=f" (the loss of step {number})")
        agree(tensors, arrays, when=" (a trained parameter)")

    return run

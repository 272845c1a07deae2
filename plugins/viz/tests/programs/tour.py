"""A little of all that the viewer shows. The tests find its lines by their text."""

import numpy as np

from loomgrad import Context, Tensor, TinyJit, Variable, scan, tile

a, b, x, w = (Tensor(np.ones((64, 64), "float32")) for _ in range(4))
(a @ b).realize()
for _ in range(50):
    (x @ w).realize()

left, right = (Tensor(np.ones((48, 48), "float32")) for _ in range(2))
unused = left * right
scores = (left * right).realize()
grown = scores * left
grown.gradient(scores, gradient=right)[0].realize()

ones = Tensor([1.0] * 24)
marked = Tensor([1.0] * 7).sin().contiguous()
result = Tensor([2.0] * 7).sin()
Tensor.realize(marked.sum(), marked[:3].max(), result)

for size in 8, 64:
    (x[: Variable("n", 1, 64).bind(size)] * 3).sum(1).realize()

scale = 2.0


@TinyJit
def token(state):
    return (state * scale).contiguous().sum()


for turn in range(11):
    scale = 2.0 + (turn > 4)
    token(Tensor([1.0] * 12, dtype="float32" if turn < 8 else "float64"))


@tile.kernel
def double(values):
    out = tile.output(values.shape, values.dtype)
    for block in tile.grid(values.shape[0]):
        out[block] = values[block] * 2
    return out


def cell(state, row):
    after = (state + row).tanh()
    return after, after


double(ones).realize()
ones.softmax().realize()
Tensor([1.0] * 19).clone().realize()
first = Tensor([1.0] * 33).layernorm()
second = Tensor([2.0] * 33).layernorm().exp()
Tensor.realize(first, second)
weight = Tensor([1.0] * 35, requires_grad=True)
(weight.sin() * 3).sum().backward()
loss = weight.exp().sum()
weight.grad = None
loss.backward()
weight.grad.realize()
for _ in range(2):
    scan(cell, Tensor([0.0] * 64), w)[1].realize()
weights = (left @ right.T).softmax()
Tensor.schedule(weights @ right, weights)
with Context(BEAM=2):
    (Tensor(np.ones((40, 32), "float32")) @ Tensor(np.ones((32, 56), "float32"))).realize()
with Context(DEVICE="NPU"):
    (Tensor(np.ones((5, 5), "float32")) @ Tensor(np.ones((5, 5), "float32"))).cos().realize()

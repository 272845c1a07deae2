"""`vmap` against a Python loop, `jvp` against finite differences, and `checkpoint`."""

import numpy as np
import pytest

from loomgrad import Context, Tensor, TinyJit, checkpoint, jvp, nn, scan, tile, vmap
from loomgrad.extend import Scheduled, collect_events

random = np.random.default_rng(0)


def normal(*shape, dtype="f"):
    return Tensor(random.standard_normal(shape).astype(dtype))


def assert_close(found, expected, tolerance=2e-5):
    Tensor.realize(*found, *expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.shape == theirs.shape
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), tolerance, tolerance)


@tile.kernel
def doubled(x):
    out = tile.output(x.shape, x.dtype)
    for rows in tile.grid(x.shape[0]):
        out[rows, :] = x[rows, :] * 2
    return out


doubled.register_vjp(lambda g, y, x: (g * 2,))


def written(x, y):
    x = x.clone()
    x[1:3, ::2] = y[:2, :2]
    return x


def recurrence(x, y):
    last, rows = scan(lambda h, row: ((h @ y + row).tanh(), h), x[0], x)
    return rows * last


FUNCTIONS = {
    "moves": lambda x, y: x.T.pad((1, 2), mode="reflect").flip(0).unfold(1, 3, 2).sum(-1) * y[0, 0],
    "norms": lambda x, y: (x @ y).softmax(0).layernorm().cumsum(1).max(0),
    "custom gradients": lambda x, y: (x * y).tan().asinh() + x.logsumexp(),
    "picks": lambda x, y: y[x.argmax(1)].sort(0)[0] + x.scatter_reduce(0, y.argsort(0), y, "sum"),
    "writes": written,
    "convolution": lambda x, y: x[None, None].conv2d(y[None, None, :2, :2]).interpolate((5, 2)),
    "attention": lambda x, y: x.scaled_dot_product_attention(y, y, y, dropout_p=0.25),
    "draws": lambda x, y: (x + Tensor.randn(4, 4)).dropout() @ y,
    "scan": recurrence,
    "checkpoint": checkpoint(lambda x, y: (x @ y).sin() * x),
    "tile kernel": lambda x, y: doubled(x * y),
}


@pytest.mark.parametrize(
    ("name", "axes"),
    [(name, (0, None) if at % 2 else (0, 0)) for at, name in enumerate(FUNCTIONS)]
    + [
        pytest.param(name, axes, marks=pytest.mark.extended)
        for at, name in enumerate(FUNCTIONS)
        for axes in ((0, 0) if at % 2 else (0, None), (None, 0))
    ],
)
def test_vmap_gives_what_a_loop_does(name, axes):
    f, given = FUNCTIONS[name], [normal(*(3,) * (each == 0), 4, 4) * 0.5 for each in axes]

    def looped(*stacks):
        rows = [[x if at is None else x[n] for x, at in zip(stacks, axes)] for n in range(3)]  # noqa: B905
        return Tensor.stack(*[f(*each) for each in rows])

    results = []
    for function in vmap(f, axes), looped:
        Tensor.manual_seed(1)
        with Tensor.train():
            y = function(*given)
        results.append([y, *y.sin().sum().gradient(*given)])
    assert_close(*results)


def test_gradients_for_each_example_under_the_jit():
    table, layer = nn.Embedding(5, 4), nn.Linear(4, 3)

    def gradients(tokens, label):
        loss = layer(table(tokens).mean(0))[None].cross_entropy(label[None])
        return loss.gradient(table.weight, layer.weight)

    step = TinyJit(vmap(gradients))
    for _ in range(3):
        tokens, labels = Tensor(random.integers(5, size=(2, 6))), Tensor(random.integers(3, size=2))
        each = [gradients(tokens[n], labels[n]) for n in range(2)]
        assert_close(step(tokens, labels), [Tensor.stack(*x) for x in zip(*each, strict=True)])
    with pytest.raises(IndexError):
        step(tokens, Tensor(np.array([0, 3])))[1].numpy()


def test_axes_follow_containers_and_nest():
    x, y = normal(2, 3), normal(4)
    f = vmap(
        lambda d, k: {"a": d["x"] * k, "b": d["y"]},
        ({"x": -1, "y": None}, None),
        {"a": 1, "b": None},
    )
    found = f({"x": x, "y": y}, 2)
    assert found["b"] is y
    outer = vmap(lambda a: vmap(lambda b: a * b)(y))(x[0])
    assert_close([found["a"], outer], [x * 2, x[0][:, None] * y])


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda x: vmap(Tensor.add)(x, x[:1]), ValueError, "needs one length"),
        (lambda x: vmap(Tensor.add, (0,))(x, x), ValueError, "structure"),
        (lambda x: vmap(Tensor.neg, None)(x), ValueError, "needs a tensor"),
        (lambda x: vmap(Tensor.neg, 0, None)(x), ValueError, "differs between"),
        (lambda x: vmap(Tensor.item)(x), RuntimeError, "function of a vmap"),
        (lambda x: vmap(lambda each: x.assign(x + each))(x), RuntimeError, "outer tensor"),
        (lambda x: jvp(Tensor.neg, [x], [x[:1]]), ValueError, "same shape"),
    ],
)
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call(normal(3))


@pytest.mark.parametrize("name", ["norms", "custom gradients", "convolution", "scan", "checkpoint"])
def test_jvp_is_the_directional_derivative(name):
    f, (x, y, dx, dy) = FUNCTIONS[name], (normal(4, 4, dtype="d") * 0.3 for _ in range(4))
    slope = (f(x + dx * 1e-6, y + dy * 1e-6) - f(x - dx * 1e-6, y - dy * 1e-6)) / 2e-6
    assert_close(jvp(f, (x, y), (dx, dy)), [f(x, y), slope], 1e-6)


def test_jacobians_by_both_modes_and_a_hessian_product():
    x = normal(3)
    columns = vmap(lambda v: jvp(lambda a: a.softmax() * x, [x], [v])[1], out_axes=1)(Tensor.eye(3))
    y = (a := x.clone()).softmax() * x.detach()
    rows = vmap(lambda u: y.gradient(a, gradient=u)[0])(Tensor.eye(3))
    _, product = jvp(lambda a: (a**3).sum().gradient(a)[0], [x], [x])
    assert_close([columns, product], [rows, 6 * x * x])


class Block:
    def __init__(self):
        self.norm, self.inner, self.outer = nn.BatchNorm(8), nn.Linear(8, 32), nn.Linear(32, 8)

    def __call__(self, x):
        hidden = self.inner(self.norm(x)).gelu().dropout(0.25)
        return x + self.outer(hidden), hidden.square().mean()


def trained(wrap, steps, device=None, rows=16, layers=2):
    Tensor.manual_seed(0)
    with Context(TRAINING=1, **{"DEVICE": device} if device else {}):
        blocks = [Block() for _ in range(layers)]
        optimizer = nn.optim.SGD(nn.state.get_parameters(blocks), 0.1)

        @TinyJit
        def step(x):
            loss = 0
            for block in blocks:
                x, penalty = wrap(block)(x)
                loss = loss + penalty
            optimizer.zero_grad()
            (loss := loss + x.square().mean()).backward()
            optimizer.step()
            return loss

        losses = [
            step(Tensor.randn(rows + n).realize()[:, None].expand(-1, 8).cumsum(1).sin())
            for n in steps
        ]
    return [*losses[-1:], *nn.state.get_parameters(blocks)]


def test_checkpoints_change_no_draw_write_or_gradient():
    assert_close(trained(checkpoint, [0, 0, 0, 1, 2]), trained(lambda f: f, [0, 0, 0, 1, 2]), 2e-4)


def test_checkpoints_keep_only_their_inputs():
    peaks = []
    for wrap in checkpoint, lambda f: f:
        with collect_events() as events:
            trained(wrap, [0], "NULL", 1 << 14, 8)
        schedules = [each.schedule for each in events if isinstance(each, Scheduled)]
        peaks.append(max(map(most_alive, schedules)))
    assert peaks[0] < 0.5 * peaks[1]


def most_alive(schedule):
    uses = {}
    for at, step in enumerate(schedule.steps):
        for slot in step.buffers:
            uses.setdefault(slot, []).append(at)
    return max(
        sum(schedule.buffers[slot].nbytes for slot, x in uses.items() if x[0] <= at <= x[-1])
        for at in range(len(schedule.steps))
    )


def test_a_tensor_that_escapes_a_checkpoint_has_its_gradient_and_indices_are_checked():
    x, kept = normal(3), []

    @checkpoint
    def f(x, picks):
        kept.append(x.exp())
        return (kept[0] * x)[picks], x, picks + 1

    y, same, following = f(x, Tensor([0, 1, 2]))
    assert same is x
    assert following.tolist() == [1, 2, 3]
    assert_close(y.sum().gradient(kept[0], x), [x, x.exp() * (x + 1)])
    with pytest.raises(IndexError):
        f(x, Tensor([3]))[0].numpy()

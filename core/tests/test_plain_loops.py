"""A loop with no TinyJit builds its backward pass and its update once, and gets the same values."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from loomgrad import Context, Tensor, nn
from loomgrad.extend import Scheduled, clear_caches, collect_events
from loomgrad.ops import autodiff
from loomgrad.tensor.composites import undeferred


def given(*shape, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape, np.float32)
    return Tensor(values, requires_grad=True)


def kept(x, w):
    return ((x @ w).tanh().realize() @ w).relu().realize().sum()


def written(x, w):
    y = x.linear(w).gelu()
    y[1:] *= y[:-1].detach()
    return y.square().mean()


def equal_parts(x, w):
    first, second = x * 2, x * 2
    return (first @ w * second.detach() + second.silu()).sum()


def pooled(x, w):
    return (x @ w)[None, None].max_pool2d()[0, 0].cross_entropy(Tensor([1, 0, 2]))


@pytest.mark.parametrize("loss_of", [kept, written, equal_parts, pooled])
def test_gradients_are_those_of_the_eager_pass(loss_of):
    for seed, rows in enumerate((6, 6, 7, 6)):
        x, w = given(rows, 8, seed=seed), given(8, 8, seed=9)
        with undeferred():
            expected = [each.numpy() for each in loss_of(x, w).gradient(x, w)]
        for count in (1, 2):
            loss = loss_of(x, w).backward()
            if seed % 2:
                loss.item()
            assert_allclose(w.grad.numpy(), expected[1] * count, rtol=1e-4, atol=1e-5)
            assert_allclose(x.grad.numpy(), expected[0] * count, rtol=1e-4, atol=1e-5)


def test_only_tensors_that_a_gradient_reaches_get_one():
    for _ in range(2):
        x, unused, blocked = given(3), given(3), given(3)
        middle = x * 3
        (middle.square() + blocked.detach()).sum().backward()
        assert (unused.grad, blocked.grad) == (None, None)
        assert_allclose(middle.grad.numpy(), 6 * x.numpy(), rtol=1e-6)


def test_attention_by_hand_stores_no_scores():
    x = given(2, 128, 16)
    scores = x @ x.transpose(1, 2) / 4
    powers = (scores - scores.max(-1, keepdim=True).detach()).exp()
    loss = (powers / powers.sum(-1, keepdim=True) @ x).square().sum()
    del scores, powers
    clear_caches()
    with collect_events() as events:
        loss.backward(), x.grad.realize()
    (schedule,) = (each.schedule for each in events if isinstance(each, Scheduled))
    assert max(each.nbytes for each in schedule.buffers) == x.nbytes()


@pytest.mark.parametrize("kind", ["AdamW", "SGD", "LAMB"])
def test_later_steps_differentiate_and_schedule_nothing(kind, monkeypatch):
    layer = nn.Linear(8, 8)
    options = {"momentum": 0.9} if kind == "SGD" else {}
    optimizer = getattr(nn.optim, kind)(nn.state.get_parameters(layer), 0.01, **options)

    def step(number):
        optimizer.wd = 0.01 * number
        with Context(TRAINING=1):
            optimizer.zero_grad()
            layer(given(5 + number, 8).detach()).gelu().dropout(0.1).mean().backward()
            optimizer.step()

    for number in range(101, 104):
        step(number)
    monkeypatch.setattr(autodiff, "_of_primitive", None)
    before = layer.weight.numpy()
    with collect_events() as events:
        for number in range(104, 110):
            step(number)
    assert not any(isinstance(each, Scheduled) for each in events)
    assert not np.array_equal(layer.weight.numpy(), before)

"""Gradients are right, or an error, whenever values are realized and with or without the JIT."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from loomgrad import GlobalCounters, Tensor, TinyJit, nn


def parameter(*values):
    return Tensor([float(value) for value in values], requires_grad=True)


def test_history_survives_realize():
    x = parameter(1, 2)
    square = (x * x).realize()
    loss = (square * 3).sum()
    assert loss.item() == 15
    loss.backward()
    assert (x.grad.tolist(), square.grad.tolist()) == ([6, 12], [3, 3])


def test_history_that_is_gone_is_an_error():
    x = Tensor([1.0, 2.0])
    square = ((x * x).realize() + 1).realize()
    with pytest.raises(RuntimeError, match="history"):
        square.sum().gradient(x)
    assert square.sum().gradient(Tensor([1.0]))[0].tolist() == [0]


def test_backward_ends_the_history_of_realized_values():
    w = parameter(1, 2)
    loss = (w * w).sum().realize().backward()
    w.assign(w - w.grad).realize()
    with pytest.raises(RuntimeError, match="history"):
        loss.backward()


def test_values_that_were_never_asked_for_keep_their_history():
    x = Tensor([1.0, 2.0])
    square = x * x
    assert (square.sum().item(), square.max().item(), square.mean().item()) == (5, 4, 2.5)
    assert square.sum().gradient(x)[0].tolist() == [2, 4]


def test_gradients_accumulate_around_reads():
    x = parameter(1, 2)
    loss = (x * x).sum()
    for times in (1, 2, 3):
        loss.backward()
        assert x.grad.tolist() == [2 * times, 4 * times]


def test_equal_tensors_have_their_own_gradients():
    a, b = Tensor.zeros(2, requires_grad=True), Tensor.zeros(2, requires_grad=True)
    (a * 2 + b * 3).sum().backward()
    assert (a.grad.tolist(), b.grad.tolist()) == ([2, 2], [3, 3])


def test_gradients_flow_through_writes_to_intermediates():
    x = parameter(1, 2, 3)
    out = Tensor.zeros(3)
    out[1:] = x[:2] * x[1:]
    out.realize()
    out *= x
    out.sum().backward()
    assert x.grad.tolist() == [4, 13, 12]


def test_writes_to_parameters_and_buffers_carry_no_history():
    w, x, buffer = parameter(1), parameter(5), Tensor([0.0], requires_grad=False)
    w.assign(w * x)
    buffer.assign(x * 2)
    (w * buffer).sum().backward()
    assert (w.grad.tolist(), x.grad, buffer.requires_grad) == ([10], None, False)


def test_a_gradient_is_taken_at_the_values_that_were_read():
    w = parameter(3)
    loss = (w * w).sum()
    w[0] = 100
    w.realize()
    loss.backward()
    assert loss.gradient(w)[0].tolist() == w.grad.tolist() == [6]


def test_flags():
    undecided, frozen, trained = (Tensor([1.0], requires_grad=each) for each in (None, False, True))
    assert (frozen + frozen).requires_grad is False
    assert (frozen + undecided).requires_grad is None
    assert (frozen + trained).requires_grad is True
    assert [each.is_param for each in (undecided, frozen, trained)] == [True, False, True]
    assert frozen.is_param_().requires_grad is None


def test_history_is_freed_with_its_result():
    w = Tensor(np.ones(1000, np.float32), requires_grad=True)
    gc.collect()
    before = GlobalCounters.mem_used
    result = ((w * 2).realize() * w).realize()
    assert GlobalCounters.mem_used == before + 8000
    del result
    assert GlobalCounters.mem_used == before


def test_a_replayed_result_or_write_has_no_history():
    w, total = parameter(2), Tensor([0.0])
    scale = TinyJit(lambda x: total.assign(x * w) * 2)
    for _ in range(3):
        result = scale(Tensor([1.0]))
    for value in (result, total):
        with pytest.raises(RuntimeError, match="TinyJit"):
            value.sum().backward()


def test_history_does_not_enter_a_recording():
    w = parameter(2)
    differentiate = TinyJit(lambda hidden: hidden.sum().backward())
    differentiate(w * 3)
    with pytest.raises(RuntimeError, match="TinyJit"):
        differentiate(w * 3)


def test_gradients_accumulate_over_replays():
    w = parameter(1, 1)
    accumulate = TinyJit(lambda x: (w * x).sum().backward())
    for n in range(1, 7):
        accumulate(Tensor([1.0, 2.0]))
        assert w.grad.tolist() == [n, 2 * n]


def test_each_argument_gets_its_gradient():
    differentiate = TinyJit(lambda x: (x * x).sum().backward())
    given = [parameter(n) for n in range(5)]
    for x in given:
        differentiate(x)
    assert [x.grad.item() for x in given] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("loaded", [False, True])
def test_gradients_reach_the_base_of_an_argument_but_not_past_detach(loaded):
    w = parameter(1, 2, 3, 4)
    if loaded:
        nn.state.load_state_dict([w], {"0": w * 1})
    differentiate = TinyJit(lambda x, y: (x * y).sum().backward())
    for at in range(4):
        differentiate(w[at : at + 1], w.detach()[at : at + 1].requires_grad_())
    assert w.grad.tolist() == [1, 2, 3, 4]


def test_a_parameter_may_be_both_passed_and_optimized():
    w = parameter(16)
    optimizer = nn.optim.SGD([w], lr=0.25)

    @TinyJit
    @Tensor.train()
    def step(given):
        optimizer.zero_grad()
        (given * given).sum().backward()
        optimizer.step()

    for want in (8, 4, 2, 1):
        step(w)
        assert w.item() == want


class Net:
    def __init__(self):
        self.first, self.norm, self.last = nn.Linear(3, 4), nn.BatchNorm(4), nn.Linear(4, 1)

    def __call__(self, x):
        return self.last(self.norm(self.first(x)).relu().dropout(0.25))


def trainer(select=lambda tensors: tensors):
    Tensor.manual_seed(3)
    net = Net()
    optimizer = nn.optim.SGD(select(nn.state.get_parameters(net)), lr=0.05, momentum=0.9)

    @Tensor.train()
    def step(x):
        optimizer.zero_grad()
        loss = net(x).square().mean().backward()
        optimizer.step()
        return loss

    return net, optimizer, step


BATCHES = np.random.default_rng(0).normal(size=(9, 8, 3)).astype(np.float32)


def test_the_loss_is_from_before_the_step_and_costs_nothing_more():
    with Tensor.train():
        want = trainer()[0](Tensor(BATCHES[0])).square().mean().item()
    loss = trainer()[2](Tensor(BATCHES[0]))
    GlobalCounters.reset()
    assert loss.item() == pytest.approx(want, rel=1e-5)
    assert GlobalCounters.kernel_count == 0


def test_jitted_and_plain_steps_alternate():
    def train(pattern):
        net, optimizer, step = trainer()
        steps, losses = {"p": step, "j": TinyJit(step)}, []
        for kind, batch in zip(pattern, BATCHES, strict=True):
            losses.append(steps[kind](Tensor(batch)))
            optimizer.lr *= 0.9
        return [each.numpy() for each in losses + nn.state.get_parameters(net)]

    for got, want in zip(train("jpjjppjpj"), train("p" * 9), strict=True):
        assert_allclose(got, want, rtol=1e-4, atol=1e-6)


def test_running_statistics_need_no_optimizer_to_keep_up():
    net, _, step = trainer(lambda tensors: [each for each in tensors if each.is_param])
    for batch in BATCHES[:3]:
        step(Tensor(batch))
    GlobalCounters.reset()
    net.norm.running_mean.realize(net.norm.running_var)
    assert (net.norm.num_batches_tracked.item(), GlobalCounters.kernel_count) == (3, 0)

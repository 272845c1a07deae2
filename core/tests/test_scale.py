"""Long programs stay linear: counted in schedules, compiles, kernels and bytes."""

import gc
import sys

import numpy as np
import pytest

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, nn
from loomgrad.extend import Built, Scheduled, collect_events


def count(events, kind):
    return sum(isinstance(event, kind) for event in events)


@pytest.mark.extended
def test_a_chain_of_100_000_operations():
    want, step = np.arange(4, dtype=np.int32), np.array([7, 1, 4, 9], np.int32)
    x, s = Tensor(want), Tensor(step)
    for _ in range(50_000):
        x, want = (x + s) ^ s, (want + step) ^ step
    with Context(SPEC=0), collect_events() as events:
        assert x.tolist() == want.tolist()
    assert count(events, Built) <= 8


def test_the_gradient_of_a_deep_chain():
    x = y = Tensor([1.0], requires_grad=True)
    for _ in range(3 * sys.getrecursionlimit()):
        y = -y
    y.sum().backward()
    assert x.grad.tolist() == [1]


@pytest.mark.extended
def test_a_stack_of_5_000_tensors():
    rows = np.arange(15_000, dtype=np.int32).reshape(5_000, 3)
    stacked = Tensor.stack(*map(Tensor, rows))
    GlobalCounters.reset()
    with Context(SPEC=0), collect_events() as events:
        assert np.array_equal(stacked.numpy(), rows)
    assert count(events, Built) <= 16
    assert GlobalCounters.global_mem <= 20 * rows.nbytes


@pytest.mark.parametrize(
    "advance",
    [
        lambda x, w: x * 0.5 + 1,
        lambda x, w: x @ w,
        lambda x, w: x.assign(x + 1),
        lambda x, w: x.requires_grad_(False).assign(x + 1),
    ],
)
def test_a_chain_that_is_only_looked_at_does_not_grow(advance):
    x, w, work = Tensor.zeros(4, 4), Tensor(np.eye(4, dtype=np.float32)), []
    for step in range(60):
        if step % 20 == 0:
            GlobalCounters.reset()
        x = advance(x, w)
        x.sum().item()
        if step % 20 == 19:
            work.append(GlobalCounters.global_ops)
    assert work[2] <= 1.1 * work[1]


@pytest.mark.extended
def test_10_000_plain_training_steps_leave_memory_flat():
    w, x = Tensor([0.0, 0.0]), Tensor([1.0, 2.0])
    optimizer, sizes = nn.optim.SGD([w], lr=0.01), []
    with Tensor.train():
        for step in range(10_000):
            optimizer.zero_grad()
            loss = (w - x).square().sum().backward()
            optimizer.step()
            if step in (100, 9_999):
                gc.collect()
                sizes.append((GlobalCounters.mem_used, sys.getallocatedblocks()))
    assert loss.item() < 1e-6
    assert sizes[1][0] == sizes[0][0]
    assert sizes[1][1] - sizes[0][1] < 1_000


def test_a_realized_chain_leaves_memory_flat():
    x, w, sizes = Tensor([1.0]), Tensor([1.0]), []
    for step in range(2_000):
        x = (x * w).realize()
        if step in (100, 1_999):
            gc.collect()
            sizes.append(sys.getallocatedblocks())
    assert sizes[1] - sizes[0] < 500


@pytest.mark.parametrize(
    ("compute", "want"),
    [
        (lambda x, n: x[:2] * (n + 0.5) - n, lambda n: [-n, 0.5]),
        (lambda x, n: x[n : n + 2] + 1, lambda n: [n + 1, n + 2]),
        (lambda x, n: x[n].expand(2), lambda n: [n, n]),
        (lambda x, n: Tensor.full((2,), n), lambda n: [n, n]),
        (lambda x, n: Tensor.arange(n + 1, n + 3), lambda n: [n + 1, n + 2]),
        (lambda x, n: x[:2].assign(n), lambda n: [n, n]),
        (lambda x, n: x[n : n + 2].assign(-1.0), lambda n: [-1, -1]),
    ],
)
def test_a_changing_scalar_or_offset_stops_compiling(compute, want):
    x = Tensor(np.arange(40, dtype=np.float32))
    for n in range(6):
        assert compute(x, n).tolist() == want(n)
    with collect_events() as events:
        for n in range(6, 30):
            assert compute(x, n).tolist() == want(n)
    assert count(events, Scheduled) == count(events, Built) == 0


@pytest.mark.parametrize("jit", [0, 1])
def test_a_recurrence_over_many_weights_stays_flat_and_knows_its_past(jit):
    weights, state, cache = [Tensor([0.0]) for _ in range(12)], Tensor([1.0]), Tensor([0.0])
    first, sizes = Tensor([1.0]), []

    @TinyJit
    def advance(x):
        cache.assign(cache * 0 + sum(weights) + x)
        return state.replace(state + cache) * 1

    with Context(JIT=jit):
        for step in range(600):
            advance(Tensor([1.0]) if step else first).realize(state, cache)
            if step in (100, 599):
                gc.collect()
                sizes.append(sys.getallocatedblocks())
    assert state.item() == 601
    assert sizes[1] - sizes[0] < 400
    for target in (first, weights[3]):
        with pytest.raises(RuntimeError, match="history"):
            state.sum().gradient(target)

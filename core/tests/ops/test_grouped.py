import numpy as np
import pytest
import torch

from loomgrad import GlobalCounters, Tensor, TinyJit, Variable, ops
from loomgrad.extend import call_operation


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def by_slices(x, matrices, sizes):
    ends = np.cumsum(np.maximum(sizes, 0, dtype=np.int64)).tolist()
    parts = [x[a:b] @ each for a, b, each in zip([0, *ends], ends, matrices, strict=False)]
    return torch.cat([*parts, torch.zeros(len(x[sum(ends[-1:]) :]), matrices.shape[2])])


@pytest.mark.parametrize(
    ("rows", "sizes"),
    [
        (21, [5, 6, 5, 5]),
        (21, [0, 21, 0, 0]),
        (21, [7, 7, 0, 7]),
        (21, [1, 0, 8, 2]),
        (21, [-3, 19, 2**31 - 1, 4]),
        (2, [0, 1, 0, 0, 1]),
        (3, [3]),
        (0, [0, 0]),
    ],
    ids=str,
)
def test_values_and_gradients(rows, sizes):
    arrays = normal(rows, 7), normal(len(sizes), 7, 9)
    inputs = [torch.tensor(each, requires_grad=True) for each in arrays]
    wanted = by_slices(*inputs, sizes)
    expected = wanted, *torch.autograd.grad(wanted.sin().sum(), inputs)
    inputs = [Tensor(each) for each in arrays]
    y = call_operation(ops.grouped_dot, *inputs, Tensor(sizes))
    for value, wanted in zip([y, *y.sin().sum().gradient(*inputs)], expected, strict=True):
        np.testing.assert_allclose(value.numpy(), wanted.detach(), rtol=1e-4, atol=1e-5)


def test_a_replay_with_other_sizes_and_rows():
    x, matrices = normal(12, 5), normal(3, 5, 6)
    rows, weights = Tensor(x), Tensor(matrices)
    run = TinyJit(lambda n, sizes: call_operation(ops.grouped_dot, rows[:n], weights, sizes).sum(0))
    for sizes in [4, 4, 4], [1, 0, 2], [0, 9, 1], [0, 0, 1]:
        expected = by_slices(torch.tensor(x), torch.tensor(matrices), sizes).sum(0)
        actual = run(Variable("n", 1, 12).bind(sum(sizes)), Tensor(sizes))
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("wrap", [TinyJit, lambda f: f], ids=["recorded", "plain"])
def test_shapes_that_change(wrap):
    @wrap
    def run(x, matrices, sizes):
        y = call_operation(ops.grouped_dot, x.pad((0, 1)), matrices, sizes)
        return y.sin().sum().gradient(matrices)[0]

    for depth, sizes in enumerate([[4, 5], [1, 0, 6], [9, 9, 0, 3], [2, 0], [30, 1, 1]], 4):
        x, matrices = normal(sum(sizes), depth), normal(len(sizes), depth + 1, 6)
        theirs = torch.tensor(matrices, requires_grad=True)
        by_slices(torch.tensor(np.pad(x, [(0, 0), (0, 1)])), theirs, sizes).sin().sum().backward()
        actual = run(Tensor(x), Tensor(matrices), Tensor(sizes))
        np.testing.assert_allclose(actual.numpy(), theirs.grad, rtol=1e-4, atol=1e-5)


def test_the_work_does_not_grow_with_the_groups():
    x, matrices = Tensor(normal(256, 64)), Tensor(normal(16, 64, 64))
    GlobalCounters.reset()
    call_operation(ops.grouped_dot, x, matrices, Tensor([16] * 16)).realize()
    assert 1 < GlobalCounters.global_ops / (2 * 256 * 64 * 64) < 2.5


def test_bad_operands():
    x, matrices = Tensor.ones(4, 3), Tensor.ones(2, 3, 5)
    with pytest.raises(ValueError, match=r"not \(4, 3\), \(2, 3, 5\) and \(3,\)"):
        call_operation(ops.grouped_dot, x, matrices, Tensor([1, 1, 2]))
    with pytest.raises(TypeError, match="must be integers"):
        call_operation(ops.grouped_dot, x, matrices, Tensor([2.0, 2.0]))

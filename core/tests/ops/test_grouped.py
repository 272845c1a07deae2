import numpy as np
import pytest
import torch

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, ops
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


def test_symbolic_rows_end_the_groups_and_their_gradient():
    x, matrices = normal(12, 5), normal(3, 5, 6)
    for count, sizes in (7, [4, 1, 9]), (9, [2, 0, 3]):
        theirs, ours = torch.tensor(matrices, requires_grad=True), Tensor(matrices)
        (expected := by_slices(torch.tensor(x[:count]), theirs, sizes).cos().sum()).backward()
        rows = Tensor(x)[: Variable("n", 1, 12).bind(count)]
        total = call_operation(ops.grouped_dot, rows, ours, Tensor(sizes)).cos().sum()
        np.testing.assert_allclose(total.gradient(ours)[0].numpy(), theirs.grad, 1e-4, 1e-5)
        np.testing.assert_allclose(total.item(), expected.item(), 1e-4)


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


@pytest.mark.parametrize(("noopt", "most"), [(0, 1), (1, 2.5)])
def test_the_work_does_not_grow_with_the_groups(noopt, most):
    x, matrices = Tensor(normal(256, 64)), Tensor(normal(16, 64, 64))
    GlobalCounters.reset()
    with Context(NOOPT=noopt):
        call_operation(ops.grouped_dot, x, matrices, Tensor([16] * 16)).realize()
    assert 1 <= GlobalCounters.global_ops / (2 * 256 * 64 * 64) <= most


@pytest.mark.parametrize(
    ("expression", "shape", "picks"),
    [
        ("x[:, None] @ w[e]", (40, 32), (40,)),
        ("w[e] @ x[..., None]", (2, 20, 36), (2, 20)),
        ("x[:, None, None] @ w[e]", (20, 32), (20, 2)),
        ("x @ w[e][:, None].transpose(-1, -2)", (40, 1, 1, 36), (40,)),
        ("einsum('tkd,tkdn->nkt', x, w[e])", (20, 2, 32), (20, 2)),
    ],
)
def test_a_matrix_that_is_picked_for_each_row(expression, shape, picks):
    def run(einsum, x, w, e):
        return eval(expression)

    chosen = np.random.default_rng(0).choice([0, 2, -1], picks)
    theirs = [torch.tensor(normal(*each), requires_grad=True) for each in (shape, (4, 32, 36))]
    wanted = run(torch.einsum, *theirs, torch.tensor(chosen))
    expected = wanted, *torch.autograd.grad(wanted.sin().sum(), theirs)
    ours = [Tensor(each.detach().numpy()) for each in theirs]
    y = run(Tensor.einsum, *ours, Tensor(chosen))
    GlobalCounters.reset()
    Tensor.realize(*(found := [y, *y.sin().sum().gradient(*ours)]))
    assert GlobalCounters.global_mem < 40 * 32 * 36 * 4  # which a matrix for each row would be
    for value, each in zip(found, expected, strict=True):
        np.testing.assert_allclose(value.numpy(), each.detach(), rtol=1e-4, atol=2e-4)
    with pytest.raises(IndexError):
        run(Tensor.einsum, *ours, Tensor(chosen) * 3).numpy()


def test_second_gradients():
    def curvature(product, gradient, x, matrices):
        (slope,) = gradient(product(x, matrices).sin().sum(), matrices)
        return gradient(slope.square().sum(), x)[0]

    arrays, sizes = (normal(9, 3), normal(2, 3, 4)), [2, 6]
    expected = curvature(
        lambda *given: by_slices(*given, sizes),
        lambda y, x: torch.autograd.grad(y, x, create_graph=True),
        *[torch.tensor(each, requires_grad=True) for each in arrays],
    )
    found = curvature(
        lambda *given: call_operation(ops.grouped_dot, *given, Tensor(sizes)),
        Tensor.gradient,
        *map(Tensor, arrays),
    )
    np.testing.assert_allclose(found.numpy(), expected.detach(), rtol=1e-4, atol=1e-4)


def test_bad_operands():
    x, matrices = Tensor.ones(4, 3), Tensor.ones(2, 3, 5)
    with pytest.raises(ValueError, match=r"not \(4, 3\), \(2, 3, 5\) and \(3,\)"):
        call_operation(ops.grouped_dot, x, matrices, Tensor([1, 1, 2]))
    with pytest.raises(TypeError, match="must be integers"):
        call_operation(ops.grouped_dot, x, matrices, Tensor([2.0, 2.0]))


@pytest.mark.parametrize("wrap", [TinyJit, lambda f: f], ids=["recorded", "plain"])
def test_picked_matrices_for_a_changing_number_of_rows(wrap):
    w, run = normal(2, 32, 32), wrap(lambda x, w, chosen: x[:, None] @ w[chosen])
    for rows in 20, 33, 3:
        x, chosen = normal(rows, 32), np.arange(rows) % 3 % 2
        found = run(Tensor(x), Tensor(w), Tensor(chosen)).numpy()
        np.testing.assert_allclose(found, x[:, None] @ w[chosen], rtol=1e-4, atol=1e-5)

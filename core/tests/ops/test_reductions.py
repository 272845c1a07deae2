import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch.nn import functional

from loomgrad import Tensor, Variable, jvp

INF, NAN = np.inf, np.nan
REDUCTIONS = {
    "sum": torch.sum,
    "mean": torch.mean,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
    "var": lambda x, axis, keepdim: x.var(axis, keepdim=keepdim),
    "std_mean": lambda x, axis, keepdim: torch.std_mean(x, axis, keepdim=keepdim),
}
ALONG = {
    "prod": torch.prod,
    "cumsum": torch.cumsum,
    "cumprod": torch.cumprod,
    "cummax": lambda x, axis: x.cummax(axis).values,
    "cummin": lambda x, axis: x.cummin(axis).values,
    "logcumsumexp": torch.logcumsumexp,
    "softmax": torch.softmax,
    "log_softmax": torch.log_softmax,
    "softmin": functional.softmin,
}


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(
    ("shape", "axis", "keepdim"),
    [((3, 37), 1, False), ((5, 1, 7), (0, -1), True), ((0, 3), 1, False)],
)
@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
def test_reductions(compare, name, shape, axis, keepdim):
    compare(
        lambda x: getattr(x, name)(axis, keepdim),
        lambda x: REDUCTIONS[name](x, axis, keepdim),
        shape,
    )


@pytest.mark.parametrize("name", ALONG)
@pytest.mark.parametrize(
    ("shape", "axis", "order"),
    [((11, 3), 0, 2), ((2, 37), -1, 1), ((), 0, 1), ((2, 0), 1, 0), ((3, 1), 1, 1)],
)
def test_along_an_axis(compare, name, shape, axis, order):
    compare(lambda x: getattr(x, name)(axis), lambda x: ALONG[name](x, axis), shape, order=order)


@pytest.mark.parametrize("name", ["prod", "cumprod"])
def test_products_with_zeros_have_exact_second_gradients(compare, name):
    def by_multiplying(x):
        running = [x[:, 0]]
        for column in x.T[1:]:
            running.append(running[-1] * column)
        return running[-1] if name == "prod" else torch.stack(running, 1)

    x = [[2.0, 3, 4, 5], [2, 0, 4, 5], [0, 3, 0, 5], [2, 0, 0, 0]]
    compare(lambda x: getattr(x, name)(1), by_multiplying, x, order=2)


def test_ties_share_the_gradient(compare):
    compare(lambda x: x.max(1), lambda x: x.amax(1), [[1.0, 3, 3], [2, 2, 2]])


def test_constant_input_has_a_zero_gradient_of_std(compare):
    compare(lambda x: x.std(), None, [2.0, 2.0, 2.0])


@pytest.mark.parametrize("name", ["logsumexp", "logcumsumexp", "cummax", "cummin"])
def test_far_apart_and_special_values(compare, name):
    x = [[-1e3, 0, 1e3, 5], [-INF, -INF, 1, -INF], [-INF] * 4, [0, INF, INF, 1], [1, NAN, 2, 0]]
    theirs = ALONG.get(name, torch.logsumexp)
    compare(lambda x: getattr(x, name)(1), lambda x: theirs(x, 1), x, order=0)


def test_logcumsumexp_keeps_the_late_terms_of_a_long_row():
    found = Tensor.zeros(3_000_001).contiguous().logcumsumexp().numpy()
    np.testing.assert_allclose(found, np.log(np.arange(1, 3_000_002)), rtol=3e-6)


def test_logcumsumexp_has_gradients_past_masked_and_far_apart_values():
    x = Tensor([-INF, -INF, -500.0, 0.0, 0.0, -INF], requires_grad=True)
    weights = Tensor([1.0, 1, 2, -3, 4, 6])
    (found,) = x.logcumsumexp().gradient(x, gradient=weights)
    np.testing.assert_allclose(found.numpy(), [0, 0, 2, 2, 5, 0], rtol=1e-4)


def test_logcumsumexp_has_a_forward_derivative_where_the_cotangent_is_zero():
    _, found = jvp(Tensor.logcumsumexp, [Tensor.zeros(3)], [Tensor([3.0, -1, 4])])
    np.testing.assert_allclose(found.numpy(), [3, 1, 2], rtol=1e-5)


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "any", "all", "sum", "prod"])
@pytest.mark.parametrize("axis", [None, 1])
def test_special_values_follow_numpy(name, axis):
    x = np.array([[1, NAN, 3, NAN], [-INF, 0, -0.0, -INF], [INF, 2, INF, 2]], np.float32)
    with np.errstate(invalid="ignore"):
        assert_array_equal(getattr(Tensor(x), name)(axis).numpy(), getattr(x, name)(axis))


def test_nothing_reduces_to_the_identity():
    x = Tensor.zeros(0)
    found = [each.item() for each in (x.sum(), x.prod(), x.any(), x.all(), x.logsumexp(), x.mean())]
    assert_array_equal(found, [0, 1, False, True, -INF, NAN])


@pytest.mark.parametrize("p", [2, 1, 3, 0, INF])
def test_normalize(compare, p):
    compare(lambda x: x.normalize(p), lambda x: functional.normalize(x, p), (3, 5))


def test_layernorm(compare):
    compare(Tensor.layernorm, lambda x: functional.layer_norm(x, (13,)), (3, 13), order=2)


def test_narrow_floats_accumulate_in_float32():
    x = Tensor(np.full(5000, 60, np.float16))
    assert (x.mean().item(), x.var().item(), (x / 60).cumsum()[-1].item()) == (60, 0, 5000)


@pytest.mark.parametrize("name", ["mean", "var", "cumsum", "logcumsumexp", "softmax", "argsort"])
def test_symbolic_lengths(name):
    x = Tensor(np.random.default_rng(0).standard_normal(9).astype(np.float32))
    for length in (5, 8):
        got = getattr(x[: Variable("length", 1, 9).bind(length)], name)()
        want = getattr(x[:length], name)().numpy()
        assert_allclose((got[:length] if got.ndim else got).numpy(), want, 1e-5)

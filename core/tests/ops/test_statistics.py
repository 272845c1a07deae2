"""Norms, order statistics, special functions and sampling, against PyTorch."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Tensor, TinyJit


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def check(ours, *arrays, theirs=None, atol=1e-5):
    """The value, and each input's gradient."""
    tensors = [Tensor(each) for each in arrays]
    leaves = [torch.tensor(each, requires_grad=True) for each in arrays]
    got, expected = ours(*tensors), (theirs or ours)(*leaves)
    seed = normal(*expected.shape, seed=9)
    slopes = got.gradient(*tensors, gradient=Tensor(seed))
    wanted = torch.autograd.grad(expected, leaves, torch.tensor(seed))
    got.realize(*slopes)
    for a, b in zip([got, *slopes], [expected, *wanted], strict=True):
        assert a.shape == b.shape
        assert_allclose(a.numpy(), b.detach(), rtol=2e-5, atol=atol)


@pytest.mark.parametrize("p", ["fro", 1, 3, 0.5, math.inf])
def test_a_norm_has_a_gradient_at_zeros(p):
    check(lambda x: x.norm(p, dim=1, keepdim=True), np.float32([[0, 0, 0], [3, 0, -4], [1, 2, -2]]))


def test_medians_take_the_lower_element_and_see_nan():
    x = np.float32([[4, 1, 3, 2], [1, np.nan, 7, 5]])
    for name in ("median", "nanmedian"):
        ours, theirs = (getattr(kind(x), name)(1) for kind in (Tensor, torch.tensor))
        assert_array_equal([each.numpy() for each in ours], theirs)
    check(lambda x: x.median(), np.float32([[2, 9], [2, 1]]))  # ties share the gradient


@pytest.mark.parametrize("how", ["linear", "nearest", "midpoint"])
def test_quantiles(how):
    shares = np.float32([0, 0.3, 0.625, 1])
    check(lambda x, q: x.quantile(q, 0, True, interpolation=how) + q.sum(), normal(5, 2), shares)


def test_a_quantile_sees_nan_and_a_bad_share():
    assert_array_equal(Tensor([[1, 2], [1, np.nan]]).quantile(0.5, 1).numpy(), [1.5, np.nan])
    with pytest.raises(ValueError, match=r"in \[0, 1\]"):
        Tensor([1.0, 2.0]).quantile(1.5).item()


def test_searchsorted_in_rows_with_a_sorter():
    edges, x = Tensor([[5, 1, 3], [2, 2, 0]]), Tensor([[3.0, 0.5], [2.0, 1.5]])
    assert edges.searchsorted(x, sorter=edges.argsort()).tolist() == [[1, 0], [1, 1]]
    assert edges.searchsorted(x, side="right", sorter=edges.argsort()).tolist() == [[2, 0], [3, 1]]


def test_bincount_replays_with_a_length_that_depends_on_the_data():
    count, weights = TinyJit(lambda x, w: x.bincount(w, 3)), [0.5, 2.0, 4.0]
    for bins in ([0, 1, 1], [4, 0, 4], [7, 2, 2], [0, 0, 0]):
        assert count(Tensor(bins), Tensor(weights)).tolist() == [*np.bincount(bins, weights, 3)]
    assert Tensor([255], dtype="uint8").bincount().shape == (256,)
    assert Tensor([], dtype="int32").bincount(minlength=2).tolist() == [0, 0]
    with pytest.raises(ValueError, match="negative"):
        Tensor([1, -1]).bincount()


def test_functions_of_a_point_at_the_ends_of_the_range():
    ends = np.float32([0, -0.0, 1e-30, -2, 3e30, np.inf, -np.inf, np.nan])
    y, x = np.meshgrid(ends, ends)
    assert_allclose(Tensor(y).atan2(Tensor(x)).numpy(), np.arctan2(y, x), rtol=1e-6)
    assert_allclose(Tensor(y).hypot(Tensor(x)).numpy(), np.hypot(y, x), rtol=1e-6)
    check(lambda y, x: y.atan2(x) + y.hypot(x), normal(3, 1), normal(4, seed=1))


def test_lgamma_and_its_derivatives():
    x = np.float32([1e-3, 0.5, 1, 1.01, 2, 3.7, 9.99, 10, 1e6, -0.5, -3.3])
    check(lambda x: x.lgamma(), x)
    check(lambda x: x.digamma(), x)


@pytest.mark.parametrize(("size", "aligns"), [((9, 3), False), ((2, 11), True)])
def test_bicubic_interpolation(size, aligns):
    check(
        lambda x: x.interpolate(size, "bicubic", aligns),
        normal(1, 2, 4, 5),
        theirs=lambda x: F.interpolate(x, size, mode="bicubic", align_corners=aligns),
    )


@pytest.mark.parametrize("options", [("bilinear", "zeros", False), ("nearest", "reflection", True)])
def test_grid_sample(options):
    check(
        lambda x, grid: x.grid_sample(grid, *options),
        normal(2, 3, 4, 5),
        normal(2, 3, 2, 2, seed=1),
        theirs=lambda x, grid: F.grid_sample(x, grid, *options),
    )


def test_multinomial_without_replacement():
    Tensor.manual_seed(0)
    first, second = Tensor([0.5, 0.0, 0.3, 0.2]).expand(4000, 4).multinomial(2).numpy().T
    assert (first != second).all()
    assert_allclose(np.bincount(first) / 4000, [0.5, 0, 0.3, 0.2], atol=0.03)
    assert_allclose(
        np.bincount(second[first == 0]) / (first == 0).sum(), [0, 0, 0.6, 0.4], atol=0.04
    )
    with pytest.raises(ValueError, match="under 2 nonzero"):
        Tensor([1.0, 0.0, 0.0]).multinomial(2).tolist()

"""The functions of library.wgsl, and IEEE results from a compiler that does not promise them."""

import dataclasses

import numpy as np
import pytest

from loomgrad import Device, Tensor
from loomgrad.backend import Builder, Ops, dtypes, scratch
from loomgrad_conformance.direct import check_function
from loomgrad_webgpu.renderer import WGSLRenderer

pytestmark = [
    pytest.mark.usefixtures("webgpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SPECIAL = np.float32(
    [0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 17, -17, 1e30, -1e30, np.inf, -np.inf, np.nan]
)


def any_normal(count, seed):
    """Floats of every exponent."""
    random = np.random.default_rng(seed)
    bits = random.integers(1 << 23, 255 << 23, count) | random.integers(0, 2, count) << 31
    return bits.astype(np.uint32).view(np.float32)


def assert_same(got, expected):
    np.testing.assert_array_equal(got, expected)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sine_and_cosine_are_right_at_any_size(name):
    near_zeros = np.float32(np.arange(1, 20000) * np.pi / 2)
    ordinary = np.linspace(-10, 10, 20001, dtype=np.float32)
    x = np.concatenate([any_normal(60000, 0), near_zeros, ordinary, SPECIAL])
    expected = getattr(np, name)(x.astype(np.float64))
    np.testing.assert_allclose(getattr(Tensor(x), name)().numpy(), expected, rtol=3e-7)


def test_remainder_is_exact():
    tiny = np.float32([1e-45, 3e-42, -7e-39, 1.2e-38])
    pairs = np.meshgrid(*[np.concatenate([SPECIAL, tiny])] * 2)
    a, b = (np.concatenate([any_normal(40000, seed), pairs[seed].ravel()]) for seed in (0, 1))
    assert_same(Tensor(a).fmod(Tensor(b)).numpy(), np.fmod(a, b))


def test_power_is_accurate_over_the_range_of_results():
    random = np.random.default_rng(0)
    x = np.concatenate([np.abs(any_normal(20000, 0)), np.float32(random.uniform(0.5, 2, 40000))])
    y = np.float32(random.uniform(-125, 127, len(x)) / np.log2(x))
    expected = x.astype(np.float64) ** y
    np.testing.assert_allclose((Tensor(x) ** Tensor(y)).numpy(), expected, rtol=3e-6)
    modest = np.abs(np.log2(expected)) < 8
    np.testing.assert_allclose(
        (Tensor(x) ** Tensor(y)).numpy()[modest], expected[modest], rtol=6e-7
    )


def test_power_has_the_special_cases_of_c():
    x, y = (each.ravel() for each in np.meshgrid(SPECIAL, SPECIAL))
    got, expected = (Tensor(x) ** Tensor(y)).numpy(), np.float32(np.float64(x) ** y)
    np.testing.assert_allclose(got, expected, rtol=5e-7)
    exact = ~np.isfinite(expected) | np.isin(expected, (0, 1, -1)) | (np.isin(y, (1, 2, 3)))
    assert_same(got[exact], expected[exact])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x,
        lambda x: x / x,
        lambda x: x * 0.0,
        lambda x: x + 0.0,
        lambda x: (x + 2.0**24) - 2.0**24,
        lambda x: x * 1e30 * 1e-30,
        lambda x: ~(x < 1.0) * x,
    ],
)
def test_the_compiler_does_no_algebra(function):
    assert_same(function(Tensor(SPECIAL)).numpy(), function(SPECIAL))


def test_refined_quotients_and_roots_are_exact_where_they_can_be(webgpu, monkeypatch):
    """Only GPUs need the refinement, so it is forced here."""
    target = dataclasses.replace(webgpu.target, exact_division=False)
    monkeypatch.setattr(Device.default, "renderer", WGSLRenderer(target))
    whole = np.arange(1, 2000, dtype=np.float32)
    edges = np.float32([0, 1, -2, 4, 2.0**100, 2.0**-100, np.inf, -np.inf, np.nan])
    over, under = (each.ravel() for each in np.meshgrid(edges, edges))
    squares = np.float32([0, -0.0, 1, -1, 2.0**100, np.inf, -np.inf, np.nan])
    for op, function, *operands in (
        (Ops.FDIV, np.divide, np.r_[whole * whole[::-1], over], np.r_[whole, under]),
        (Ops.SQRT, np.sqrt, np.r_[whole * whole, squares]),
    ):
        size = len(operands[0])
        output, *inputs = (scratch(dtypes.float32, size, n) for n in range(1 + len(operands)))
        b = Builder("refined", size)
        first, *others = (b.read(each, b.group) for each in inputs)
        b.write(output, b.group, first.alu(op, *others))
        check_function(b, dict(zip(inputs, operands, strict=True)), output, function(*operands))

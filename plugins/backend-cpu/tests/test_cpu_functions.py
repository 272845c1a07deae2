"""The functions that the CPU computes in vectors, where libm would take a lane at a time."""

import math

import numpy as np
import pytest

from loomgrad import Tensor


@pytest.mark.parametrize(("name", "most"), [("exp", 1), ("tanh", 3)])
def test_doubles_are_within_a_few_last_places(name, most):
    random = np.random.default_rng(0)
    edges = [0.0, np.inf, np.nan, 709.78, 709.79, 745.1, 745.2, 5e-324, 1e300]
    x = np.concatenate([edges, random.uniform(0, 750, 9999), 2 ** random.uniform(-60, 5, 9999)])
    x = np.concatenate([x, -x])
    with np.errstate(over="ignore"):
        expected = getattr(np, name)(x.astype(np.longdouble)).astype(np.float64)
    found = getattr(Tensor(x, "CPU"), name)().numpy()
    np.testing.assert_array_max_ulp(*np.nan_to_num([found, expected], nan=7), most)
    assert (np.isinf(found) == np.isinf(expected)).all() and np.signbit(found[len(x) // 2]) == (
        name == "tanh"
    )


@pytest.mark.parametrize("name", ["sin", "cos", "erf"])
def test_doubles_agree_with_libm(name):
    random = np.random.default_rng(0)
    edges, turns = [0.0, 1, 6, 5e-324, 2**20, 2**20 + 1e-9, 1e300], random.integers(1e6, size=9999)
    x = [edges, turns * (np.pi / 2), random.uniform(0, 7, 9999), 2 ** random.uniform(-60, 40, 9999)]
    x = np.concatenate([*x, *map(np.negative, x)])
    found, expected = getattr(Tensor(x, "CPU"), name)().numpy(), [*map(getattr(math, name), x)]
    np.testing.assert_array_max_ulp(found, expected, 3)
    assert (np.signbit(found) == np.signbit(expected)).all()
    ends = getattr(Tensor(np.array([np.nan, np.inf]), "CPU"), name)().numpy()
    np.testing.assert_array_equal(ends, [np.nan, 1 if name == "erf" else np.nan])


@pytest.mark.parametrize("spread", [3, 14, 120])
def test_remainders_are_exact(spread):
    random = np.random.default_rng(spread)
    x, y = (
        2 ** random.uniform(-spread, spread, (2, 9999)) * random.choice([-1, 1], (2, 9999))
    ).astype("f")
    x[::5] = y[::5] * random.integers(-9, 9, 2000)
    x[:40:8], y[:40:8] = [1, np.inf, 1, -0.0, np.nan], [np.inf, 1, 0, 2, 1]
    with np.errstate(invalid="ignore"):
        found, expected = Tensor(x, "CPU").fmod(Tensor(y, "CPU")).numpy(), np.fmod(x, y)
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()

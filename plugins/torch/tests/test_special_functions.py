"""The special functions over their whole domains, against SciPy in float64."""

import math

import pytest
import scipy.special as exact
import torch
from torch import special
from torch.testing import assert_close

import loomgrad_torch  # noqa: F401

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
POSITIVE = torch.cat([torch.logspace(-30, 30, 601), torch.linspace(0.013, 40, 1500)]).double()
REAL = torch.cat([POSITIVE, -POSITIVE])
FRACTIONS = torch.cat([POSITIVE[POSITIVE < 1], 1 - POSITIVE[POSITIVE < 1]])
MODERATE = REAL[REAL.abs() < 80]


def waves(x):
    """The size of a function that oscillates, near whose roots no error is relative."""
    return (x.abs() + 1).rsqrt() * (x.abs() > 0.5)


CASES = {
    "erfc": (special.erfc, exact.erfc, REAL, None),
    "erfcx": (special.erfcx, exact.erfcx, REAL, None),
    "erfinv": (special.erfinv, exact.erfinv, torch.cat([FRACTIONS, -FRACTIONS]), None),
    "ndtri": (special.ndtri, exact.ndtri, FRACTIONS, None),
    "lgamma": (torch.lgamma, exact.gammaln, REAL, lambda x: (x.abs() < 9) * 1e-2),
    "digamma": (torch.digamma, exact.digamma, MODERATE, torch.ones_like),
    "polygamma": (lambda x: x.polygamma(3), lambda x: exact.polygamma(3, x), POSITIVE, None),
    "i0": (special.i0, exact.i0, MODERATE, None),
    "i1": (special.i1, exact.i1, MODERATE, None),
    "i0e": (special.i0e, exact.i0e, REAL, None),
    "i1e": (special.i1e, exact.i1e, REAL, None),
    "k0": (special.modified_bessel_k0, exact.k0, POSITIVE, None),
    "k1e": (special.scaled_modified_bessel_k1, exact.k1e, POSITIVE, None),
    "j0": (special.bessel_j0, exact.j0, MODERATE, waves),
    "j1": (special.bessel_j1, exact.j1, MODERATE, waves),
    "y0": (special.bessel_y0, exact.y0, MODERATE, waves),
    "y1": (special.bessel_y1, exact.y1, MODERATE, waves),
    "airy": (special.airy_ai, lambda x: exact.airy(x)[0], MODERATE, lambda x: (x < -1) * 1.0),
}


def compare(found, expected, floor=None):
    """To a few roundings in float32. In float64 the fits and SciPy leave twelve digits."""
    tolerance = 1.3e-6 if found.dtype == torch.float32 else 1e-12
    expected, tiny = expected.to(found.dtype).double(), torch.finfo(found.dtype).tiny
    scale = expected.abs().nan_to_num(1, 1) + tiny / tolerance + (0 if floor is None else floor)
    assert_close(found.cpu() / scale, expected / scale, rtol=0, atol=tolerance, equal_nan=True)


@DTYPES
@pytest.mark.parametrize("name", CASES)
def test_accuracy(name, dtype):
    function, reference, x, floor = CASES[name]
    x = x.to(dtype).double()
    expected = torch.from_numpy(reference(x.numpy()))
    compare(function(x.to("loom", dtype)), expected, floor and floor(x))


def test_incomplete_gamma_functions():
    a = torch.logspace(-3, 5, 33, dtype=torch.float64)[:, None]
    x = torch.cat(
        [a * 10 ** torch.linspace(-6, 3, 28), a + a.sqrt() * torch.linspace(-5, 9, 29)], 1
    )
    for ours, theirs in (torch.igamma, exact.gammainc), (torch.igammac, exact.gammaincc):
        expected = torch.from_numpy(theirs(a.numpy(), x.numpy()))
        found = ours(a.to("loom"), x.to("loom")).cpu()
        assert_close(found, expected, rtol=1e-9, atol=1e-300, equal_nan=True)


def test_zeta():
    s = torch.tensor([0.5, 1, 1.001, 1.5, 2, 3, 7, 12.5, 20, 45, 300], dtype=torch.float64)[:, None]
    q = torch.tensor([-40.3, -3, -0.7, 0, 1e-3, 0.5, 1, 4, 11, 30, 1e4], dtype=torch.float64)
    found = special.zeta(s.to("loom"), q.to("loom")).cpu()
    assert_close(found, special.zeta(s, q), rtol=1e-10, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", "erfc erfcx erfinv ndtri gammaln digamma i0e i1e".split())
def test_poles_and_ends(name):
    x = torch.tensor([0.0, -0.0, 1, -1, 2, -2, math.inf, -math.inf, math.nan])
    function = getattr(special, name)
    assert_close(function(x.to("loom")).cpu(), function(x), equal_nan=True)

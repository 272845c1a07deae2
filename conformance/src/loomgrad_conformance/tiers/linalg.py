"""Factorisations, which are checked by multiplying them out, since their signs are not unique."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from loomgrad import Tensor, dtypes, linalg
from loomgrad_conformance.cases import Case
from loomgrad_conformance.compare import allowance, compare
from loomgrad_conformance.inputs import Random, feed
from loomgrad_conformance.reference.tape import Values


def _computed(results: Sequence[Tensor]) -> list[Values]:
    Tensor.realize(*results)
    return [each.numpy().astype(np.float64) for each in results]


def _near(label: str, got: Values, expected: Values) -> None:
    allowed = allowance(expected, dtypes.float32, float(np.abs(expected).max()))
    compare(label, got, expected, dtypes.float32, allowed)


def _orthonormal(label: str, x: Values) -> None:
    gram = x.swapaxes(-1, -2) @ x
    _near(f"the Gram matrix of {label}", gram, np.broadcast_to(np.eye(x.shape[-1]), gram.shape))


def _with_spectra(random: Random, size: int, *spectra: Values) -> Values:
    q = np.linalg.qr(random.standard_normal((size, size)))[0]
    return np.stack([q * each @ q.T for each in spectra]).astype(np.float32)


def cholesky_and_solve(random: Random) -> None:
    """Two panels, of which the second is ragged."""
    a = _with_spectra(random, 37, random.uniform(1, 2, 37), random.uniform(1, 9, 37))
    mixed, b = a[:, random.permutation(37)], random.standard_normal((37, 3)).astype(np.float32)
    factor, x = _computed([linalg.cholesky(feed(a)), linalg.solve(feed(mixed), feed(b))])
    _near("the factor", factor, np.linalg.cholesky(a.astype(np.float64)))
    _near("the solution", x, np.linalg.solve(mixed.astype(np.float64), b[None]))


def eigh_of_repeated_values(random: Random) -> None:
    a = _with_spectra(random, 11, np.arange(11) % 3 - 1.0, np.logspace(0, -20, 11))
    values, vectors = _computed(linalg.eigh(feed(a * 1e30)))
    _orthonormal("the eigenvectors", vectors)
    _near("the product", vectors * values[:, None] @ vectors.swapaxes(-1, -2) / 1e30, a)


def svd_of_low_rank(random: Random) -> None:
    a = (random.standard_normal((13, 3)) @ random.standard_normal((3, 9))).astype(np.float32)
    u, values, vt = _computed(linalg.svd(feed(a)))
    _near("the singular values", values, np.linalg.svd(a.astype(np.float64))[1])
    _orthonormal("U", u)
    _orthonormal("V", vt.T)
    _near("the product", u[:, :9] * values @ vt, a)


def cases() -> list[Case]:
    checks = cholesky_and_solve, eigh_of_repeated_values, svd_of_low_rank
    return [Case(f"fused/linalg/{x.__name__}", x, quick=x is not svd_of_low_rank) for x in checks]

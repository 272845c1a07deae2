import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Tensor, TinyJit

RANDOM = np.random.default_rng(0).standard_normal
MATRICES = {
    "tall": RANDOM((7, 5)),
    "rank 2": RANDOM((7, 2)) @ RANDOM((2, 5)),
    "zero": np.zeros((7, 5)),
    "ones": np.ones((7, 5)),
    "identity": np.eye(7, 5),
    "zero column": RANDOM((7, 5)) * [0, 1, 1, 0, 1],
    "graded": RANDOM((7, 5)) * np.logspace(0, -12, 5),
    "huge": RANDOM((7, 5)) * 1e30,
    "tiny": RANDOM((7, 5)) * 1e-30,
    "wide": RANDOM((5, 7)),
    "batch": RANDOM((2, 1, 4, 4)),
    "single": -np.ones((1, 1)),
    "empty": np.zeros((3, 0)),
    "large": RANDOM((40, 33)),
}


def assert_near(got, want):
    assert_allclose(got, want, 0, 1e-5 * np.abs(want).max(initial=0))


def assert_orthonormal(columns):
    gram = columns.swapaxes(-1, -2) @ columns
    assert_near(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape))


@pytest.mark.parametrize("name", MATRICES)
def test_qr(name):
    a = MATRICES[name]
    q, r = (each.numpy() for each in Tensor(a, dtype="float32").qr())
    assert (q.shape, r.shape) == (a.shape[:-1] + a.shape[-2:-1], a.shape)
    assert_orthonormal(q)
    assert_array_equal(r, np.triu(r))
    assert_near(q @ r, a)


@pytest.mark.parametrize(
    ("name", "full"), [*((name, True) for name in MATRICES), ("rank 2", False), ("wide", False)]
)
def test_svd(name, full):
    a = MATRICES[name]
    u, s, vt = (each.numpy() for each in Tensor(a, dtype="float32").svd(full))
    want = np.linalg.svd(a, full)
    assert [each.shape for each in (u, s, vt)] == [each.shape for each in want]
    assert_near(s, want[1])
    assert_orthonormal(u)
    assert_orthonormal(vt.swapaxes(-1, -2))
    assert_near(u[..., : s.shape[-1]] * s[..., None, :] @ vt[..., : s.shape[-1], :], a)


def test_qr_gradients(compare):
    compare(Tensor.qr, torch.linalg.qr, (3, 4), order=2, dtype="float64")


@pytest.mark.parametrize(("shape", "order"), [((4, 3), 2), ((2, 2, 3), 1)])
def test_svd_gradients(compare, shape, order):
    def without_signs(u, s, vt):
        return s, u @ vt, u * u

    compare(
        lambda x: without_signs(*(x * 2).svd(False)),
        lambda x: without_signs(*torch.linalg.svd(x * 2, False)),
        shape,
        order=order,
        dtype="float64",
    )


def test_equal_singular_values_have_a_gradient():
    x = Tensor.eye(2)
    assert_near(x.svd()[1].sum().gradient(x)[0].numpy(), np.eye(2))


def test_svd_can_be_recorded():
    values = TinyJit(lambda x: x.svd()[1])
    for _ in range(3):
        a = RANDOM((3, 3)).astype(np.float32)
        assert_near(values(Tensor(a)).numpy(), np.linalg.svdvals(a))


@pytest.mark.parametrize("name", ["tall", "rank 2", "zero", "batch"])
def test_newton_schulz(name):
    a, params = MATRICES[name], (2, -1.5, 0.5)
    u, s, vt = np.linalg.svd(a, full_matrices=False)
    s = s / (np.linalg.norm(s, axis=-1, keepdims=True) + 1e-7)
    for _ in range(4):
        s = params[0] * s + params[1] * s**3 + params[2] * s**5
    assert_near(
        Tensor(a, dtype="float32").newton_schulz(4, params).numpy(), u * s[..., None, :] @ vt
    )

"""`loomgrad.linalg`. Few shapes serve many matrices, since each shape is compiled."""

import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Context, Tensor, TinyJit, jvp, linalg, vmap
from loomgrad.errors import MismatchError
from loomgrad.extend import collect_events
from loomgrad.plugin.events import Launched

RANDOM = np.random.default_rng(0).standard_normal


def hard_matrices(rows, columns):
    k, at = min(rows, columns), np.arange(rows)[:, None] - np.arange(columns)
    u, v = (np.linalg.qr(RANDOM((size, k)))[0] for size in (rows, columns))
    spectra = [np.arange(k) % 3, np.logspace(0, -20, k), 1 + 1e-7 * np.arange(k)]
    wilkinson = (at == 0) * abs(np.arange(columns) - columns // 2) + (abs(at) == 1)
    plain = RANDOM((rows, columns))
    return np.stack(
        [
            *[plain * scale for scale in (1, 0, 1e30, 1e-30, np.logspace(0, -30, columns))],
            *[
                u * each @ other.T
                for each in spectra
                for other in (v, u[:columns, :k])[: 1 + (rows == columns)]
            ],
            plain * (np.arange(columns) % 3 > 0),
            RANDOM((rows, 2)) @ RANDOM((2, columns)),
            *(np.ones((rows, columns)), at == 0, at == -1, wilkinson),
        ]
    ).astype(np.float32)


def computed(results):
    Tensor.realize(*results)
    return [each.numpy().astype(np.float64) for each in results]


def assert_near(got, want, axes=(-2, -1)):
    """Each matrix by its own 2-norm, or each vector along one axis by its largest element."""
    scale = np.linalg.norm(want, 2 if axes == (-2, -1) else math.inf, axes, keepdims=True) + 1e-300
    assert_allclose(got / scale, want / scale, 0, 1e-5)


def assert_orthonormal(columns):
    gram = columns.mT @ columns
    assert_near(gram, np.broadcast_to(np.eye(gram.shape[-1]), gram.shape))


def check_qr(a, mode="reduced"):
    q, r = computed(linalg.qr(Tensor(a), mode))
    assert [q.shape, r.shape] == [each.shape for each in np.linalg.qr(a, mode)]
    assert_orthonormal(q)
    assert_array_equal(r, np.triu(r))
    assert_near(q @ r, a.astype(np.float64), -2)


def check_svd(a, full=True):
    u, s, vt = computed(linalg.svd(Tensor(a), full))
    want, k = np.linalg.svd(a := a.astype(np.float64), full), s.shape[-1]
    assert [each.shape for each in (u, s, vt)] == [each.shape for each in want]
    assert (np.diff(s) <= 0).all()
    assert_near(s, want.S, -1)
    assert_orthonormal(u)
    assert_orthonormal(vt.mT)
    assert_near(u[..., :k] * s[..., None, :] @ vt[..., :k, :], a)


def check_eigh(a):
    values, vectors = computed(linalg.eigh(Tensor(np.where(np.tri(a.shape[-1]), a, np.nan))))
    a = np.tril(a.astype(np.float64)) + np.tril(a, -1).mT
    assert (np.diff(values) >= 0).all()
    assert_near(values, np.linalg.eigvalsh(a), -1)
    assert_orthonormal(vectors)
    assert_near(vectors * values[..., None, :] @ vectors.mT, a)


def check_elimination(a):
    size = a.shape[-1]
    b, positive = RANDOM((size, 70)).astype(np.float32), a @ a.mT + np.eye(size, dtype=a.dtype)
    x, factor, sign, log = computed(
        [
            linalg.solve(Tensor(a), Tensor(b)),
            linalg.cholesky(Tensor(np.where(np.tri(size), positive, np.nan))),
            *linalg.slogdet(Tensor(a)),
        ]
    )
    assert (np.abs(a @ x - b) <= 1e-5 * np.abs(a) @ np.abs(x)).all()
    assert_array_equal(factor, np.tril(factor))
    assert_near(factor @ factor.mT, positive)
    assert_allclose((sign, log), np.linalg.slogdet(a.astype(np.float64)), 1e-4)


@pytest.mark.parametrize(
    ("check", "shape"),
    [
        (check_qr, (37, 21)),
        (check_svd, (21, 37)),
        (check_eigh, (37, 37)),
        (lambda a: check_qr(a, "complete"), (9, 4)),
        (check_qr, (4, 9)),
        (lambda a: check_svd(a, False), (16, 16)),
        (check_svd, (203, 201)),  # reflectors in uneven blocks
    ],
)
def test_hard_matrices(check, shape):
    check(hard_matrices(*shape))


def test_elimination():
    check_elimination(RANDOM((2, 1, 70, 70)).astype(np.float32))


@pytest.mark.extended
def test_decompositions_agree():
    with Context(NOOPT=1):
        check_elimination(RANDOM((2, 5, 5)).astype(np.float32))
        check_svd(hard_matrices(6, 5))
        check_eigh(hard_matrices(5, 5))


@pytest.mark.parametrize("shape", [(0, 0), (0, 3, 3), (3, 0), (0, 3), (1, 1)])
def test_edge_shapes(shape):
    a, names = np.full(shape, 4, np.float32), ["svd", "qr", "pinv"]
    names += ["cholesky", "inv", "det", "slogdet", "eigh"] * (shape[-1] == shape[-2])
    for name in names:
        got, want = getattr(linalg, name)(x := Tensor(a)), getattr(np.linalg, name)(a)
        got, want = (each if isinstance(each, tuple) else (each,) for each in (got, want))
        (slope,) = sum(each.sum() for each in got).gradient(x)
        assert slope.numpy().shape == shape
        for ours, theirs in zip(computed(got), want, strict=True):
            assert ours.shape == theirs.shape
            assert_allclose(ours, theirs, 1e-6)


def positive(x):
    return x @ x.transpose(-1, -2)


def without_signs(u, s, vt):
    return s, u @ vt, u * u


def squared_vectors(values, vectors):
    return values, vectors * vectors


def with_library(function):
    return lambda *x: function(linalg, *x), lambda *x: function(torch.linalg, *x)


@pytest.mark.parametrize(
    ("function", "shapes", "order"),
    [
        (lambda la, x: la.cholesky(positive(x), upper=True), [(3, 5)], 1),
        (lambda la, a, b: la.solve(a, b), [(3, 3), (2, 3, 2)], 1),
        (lambda la, x: squared_vectors(*la.eigh(x, "U")), [(3, 3)], 1),
        (lambda la, x: without_signs(*la.svd(x, False)), [(4, 3)], 1),
        (lambda la, x: la.cholesky(positive(x)), [(3, 5)], 2),
        (lambda la, a, b: la.solve(a, b, left=False), [(3, 3), (2, 3)], 2),
        (lambda la, a, b: la.solve(a, b), [(2, 3, 3), (2, 3)], 1),
        (lambda la, a, b: la.solve_triangular(a, b, upper=True), [(2, 3, 3), (3, 2)], 2),
        (
            lambda la, *x: la.solve_triangular(*x, upper=True, left=False, unitriangular=True),
            [(3, 3), (2, 3)],
            1,
        ),
        (lambda la, x: (la.inv(x), la.det(x), la.slogdet(x)[1]), [(3, 3)], 2),
        (lambda la, x: la.qr(x), [(4, 3)], 1),
        (lambda la, x: la.qr(x), [(3, 4)], 2),
        (lambda la, x: without_signs(*la.svd(x, False)), [(2, 3, 4)], 2),
        (lambda la, x, y: la.pinv(x @ y), [(3, 2), (2, 4)], 1),
        (lambda la, x: la.pinv(positive(x), hermitian=True, rtol=1e-9), [(3, 2)], 1),
        (lambda la, a, b: la.lstsq(a, b, driver="gelsd")[:2], [(4, 3), (4, 2)], 1),
        (
            lambda la, x: [la.norm(x, p, (2, 0), True) for p in (1, -math.inf, 2, "fro")],
            [(3, 2, 4)],
            1,
        ),
    ],
)
def test_gradients(compare, function, shapes, order):
    compare(*with_library(function), *shapes, order=order, dtype="float64")


def test_the_further_columns_of_q_have_gradients():
    a, weights, change = RANDOM((4, 2)), RANDOM((4, 4)), RANDOM((4, 2)) * 1e-6
    (slope,) = ((x := Tensor(a)).qr()[0] * Tensor(weights)).sum().gradient(x)
    ends = [(np.linalg.qr(a + each, "complete").Q * weights).sum() for each in (change, -change)]
    assert_allclose((slope.numpy() * change).sum(), (ends[0] - ends[1]) / 2, 1e-6)


def test_gradients_where_formulas_break_down():
    x, singular = Tensor.eye(2), Tensor([[1.0, 2.0], [2.0, 4.0]])
    assert_near(x.svd()[1].sum().gradient(x)[0].numpy(), np.eye(2))
    assert_near(linalg.pinv(x).sum().gradient(x)[0].numpy(), -np.ones((2, 2)))
    assert_near(linalg.det(singular).gradient(singular)[0].numpy(), np.array([[4, -2], [-2, 1]]))
    assert [each.item() for each in linalg.slogdet(singular)] == [0, -math.inf]
    found = linalg.lstsq(singular, Tensor([5.0, 10.0]))
    assert_allclose(found.solution.numpy(), [1, 2], 1e-5)
    assert found.rank.item() == 1


@pytest.mark.parametrize(
    ("function", "bad", "message"),
    [
        (linalg.cholesky, [[1, 2], [2, 1]], "cholesky: a matrix is not positive definite"),
        (lambda x: linalg.cholesky(x).sum().gradient(x)[0], [[1, 2], [2, 4]], "positive definite"),
        (linalg.inv, [[3, 7], [3, 7]], "inv: a matrix is singular"),
        (lambda x: linalg.eigh(x).eigenvalues, [[1, 0], [math.nan, 1]], "infinity or a NaN"),
    ],
)
def test_a_bad_matrix_is_an_error_in_a_replay_too(function, bad, message):
    replayed, good = TinyJit(function), [[2, 1], [1, 2]]
    for _ in range(3):
        with pytest.raises(ValueError, match=message):
            replayed(Tensor([good, bad], dtype="float32")).numpy()
        assert np.isfinite(replayed(Tensor([good, good], dtype="float32")).numpy()).all()


@pytest.mark.parametrize("factorise", [linalg.qr, TinyJit(linalg.qr)])
def test_changing_sizes(factorise):
    """A batch becomes symbolic, and a matrix must not. A replay rebuilds the named tuple."""
    for shape in [(batch, 3, 3) for batch in (2, 2, 2, 3, 4, 5)] + [(n, 2) for n in (3, 4, 5, 6)]:
        found = factorise(Tensor(a := RANDOM(shape).astype(np.float32)))
        assert_near(found.R.numpy(), np.linalg.qr(a).R)


def test_a_check_factorises_nothing_again():
    x = Tensor([[[2.0, 1.0], [1.0, 2.0]]] * 2).realize()
    for name, function in ("cholesky", linalg.cholesky), ("lu", linalg.inv):
        with Context(DEBUG=2), collect_events() as events:
            function(x).realize()
        assert [each.name for each in events if isinstance(each, Launched)].count(name) == 1


def test_transforms():
    a, b, change = RANDOM((3, 3)), RANDOM((2, 3)), RANDOM((3, 3))
    x = vmap(linalg.solve, (None, 0))(Tensor(a), Tensor(b))
    assert_allclose(x.numpy(), np.linalg.solve(a, b.T).T)
    _, slopes = vmap(lambda x: jvp(linalg.det, (x,), (Tensor(change),)))(
        Tensor(a[None] * b[..., None])
    )
    wanted = [np.linalg.det(x) * np.trace(np.linalg.solve(x, change)) for x in a * b[..., None]]
    assert_allclose(slopes.numpy(), wanted)


def test_sharded_and_narrow_matrices():
    a = RANDOM((4, 2, 2)).astype(np.float16)
    for axis in (0, 2):
        found = linalg.det(Tensor(a).shard(("CPU", "CPU:1"), axis))
        assert found.dtype.name == "float16"
        assert_allclose(found.numpy(), np.linalg.det(a.astype(np.float64)), 1e-3)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda x: linalg.inv(x), MismatchError, "inv needs square matrices"),
        (lambda x: linalg.det(x[0]), MismatchError, "two axes"),
        (lambda x: linalg.solve(x[:, :2], x.T), MismatchError, "do not fit A X = B"),
        (lambda x: linalg.qr(x, "full"), ValueError, "mode"),
        (lambda x: linalg.norm(x, 3), ValueError, "order"),
    ],
)
def test_bad_arguments(call, kind, message):
    with pytest.raises(kind, match=message):
        call(Tensor.ones(2, 3))


@pytest.mark.parametrize(
    "a",
    [RANDOM((7, 5)), RANDOM((7, 2)) @ RANDOM((2, 5)), np.zeros((7, 5)), RANDOM((2, 1, 4, 4))],
)
def test_newton_schulz(a):
    params = (2, -1.5, 0.5)
    u, s, vt = np.linalg.svd(a, full_matrices=False)
    s = s / (np.linalg.norm(s, axis=-1, keepdims=True) + 1e-7)
    for _ in range(4):
        s = params[0] * s + params[1] * s**3 + params[2] * s**5
    assert_near(
        Tensor(a, dtype="float32").newton_schulz(4, params).numpy(), u * s[..., None, :] @ vt
    )

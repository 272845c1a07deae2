"""Named operations that a plugin adds, and backends that claim them."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from loomgrad import Context, Tensor, TinyJit, Variable, ops
from loomgrad.backend import Builder, Ops, Proposal, hookimpl, lanes, upper
from loomgrad.extend import Built, call_operation, clear_caches, collect_events
from loomgrad.plugin.host import backend

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "decayed_sum.py"
X = np.random.default_rng(0).standard_normal((4, 11), np.float32)


@pytest.fixture(scope="module")
def decayed():
    operation = runpy.run_path(str(EXAMPLE))["decayed_sum"]
    return lambda x, decay=0.5: call_operation(operation, x, decay=decay)


def expected(x, decay=0.5):
    lag = np.arange(x.shape[1]) - np.arange(x.shape[1])[:, None]
    return x @ np.where(lag >= 0, decay ** np.abs(lag), 0)


def templates(*tensors):
    clear_caches()
    with collect_events() as events:
        Tensor.realize(*tensors)
    return [each.template for each in events if isinstance(each, Built)]


def test_the_manual_shows_the_example():
    assert EXAMPLE.read_text("utf-8") in (ROOT / "docs" / "operations.md").read_text("utf-8")


def test_a_claimed_kernel_takes_a_prologue_and_an_epilogue(decayed):
    y = (decayed(Tensor(X.T.copy()).T * 2) + Tensor(X[0])).relu().T.contiguous()
    assert templates(y) == ["decayed sum"]
    assert_allclose(y.numpy(), np.maximum(expected(X * 2) + X[0], 0).T, atol=1e-5)


def test_a_consumer_that_reshapes_or_reduces_gets_its_own_kernel(decayed):
    flat, total = decayed(Tensor(X)).flatten() + Tensor(X).flatten(), decayed(Tensor(X), 0.25).sum()
    assert templates(flat, total).count("decayed sum") == 2
    assert_allclose(flat.numpy(), (expected(X) + X).ravel(), atol=1e-5)
    assert_allclose(total.item(), expected(X, 0.25).sum(), atol=1e-5)


@pytest.mark.parametrize("settings", [{"NOOPT": 1}, {"DEV": "PYTHON"}])
def test_elsewhere_the_decomposition_serves(decayed, settings):
    with Context(**settings):
        y = decayed(Tensor(X))
        assert "decayed sum" not in templates(y)
    assert_allclose(y.numpy(), expected(X), atol=1e-5)


def test_its_gradients_use_the_kernel_too(decayed):
    x = Tensor(X)
    (first,) = decayed(x).square().sum().gradient(x)
    (second,) = first.sum().gradient(x)
    assert templates(first, second).count("decayed sum") >= 2
    matrix = expected(np.eye(11))
    assert_allclose(first.numpy(), 2 * X @ matrix @ matrix.T, atol=1e-4)
    assert_allclose(second.numpy(), 2 * np.ones_like(X) @ matrix @ matrix.T, atol=1e-4)


def test_it_may_write_over_its_operand_in_a_pickled_replay(decayed):
    state, want = Tensor(X).realize(), X
    step = TinyJit(lambda: state.assign(decayed(state.flip(1))).sum())
    for _ in range(3):
        step()
        want = expected(want[:, ::-1])
    assert_allclose(state.numpy(), want, atol=1e-4)
    assert_allclose(pickle.loads(pickle.dumps(step))().item(), expected(want[:, ::-1]).sum(), 1e-4)


def test_it_takes_symbolic_and_sharded_operands(decayed):
    for n in (1, 7):
        y = decayed(Tensor(X)[:, : Variable("n", 1, 11).bind(n)]).sum(1)
        assert_allclose(y.numpy(), expected(X[:, :n]).sum(1), atol=1e-5)
    y = decayed(Tensor(X).shard(("CPU", "CPU:1"), 0))
    assert y.uop.axis == 0
    assert_allclose(y.numpy(), expected(X), atol=1e-5)


@ops.operation("test_scaled_and_summed")
def scaled_and_summed(a, b, *, factor):
    return [a * b * factor, ops.reduce(a, Ops.ADD, [1])]


@scaled_and_summed.register_kernel("cpu")
def _by_rows(kernel, target):
    (rows, length), b = kernel.operands[0].shape, Builder("both")
    with b.loop(rows) as row:
        total = b.register(kernel.operands[0].dtype, 0)
        with b.loop(length) as column:
            a, other = (kernel.load(at, row * length + column) for at in range(2))
            total.set(total.get() + a)
            value = a * other * kernel.attributes["factor"]
            b.store_all(kernel.store(0, row * length + column, value))
        b.store_all(kernel.store(1, row, total.get()))
    return Proposal("both", (b.finish(),))


@pytest.mark.parametrize("used", [[0], [1], [0, 1]])
def test_several_results_with_the_gradient_of_their_decomposition(used):
    x = Tensor(X)
    results = call_operation(scaled_and_summed, x, x, factor=3)
    (slope,) = sum(results[at].sum() for at in used).gradient(x)
    assert templates(*[results[at] for at in used]) == ["both"]
    for at in used:
        assert_allclose(results[at].numpy(), [X * X * 3, X.sum(1, keepdims=True)][at], atol=1e-5)
    assert_allclose(slope.numpy(), sum([6 * X, np.ones_like(X)][at] for at in used), atol=1e-5)


def test_attributes_that_compare_equal_are_kept_apart():
    results = [
        call_operation(scaled_and_summed, Tensor(X), Tensor(X), factor=f) for f in (0.0, -0.0)
    ]
    assert [np.signbit(each[0].numpy()).all() for each in results] == [False, True]


class ClaimsNarrowSoftmax:
    threads = 1

    @hookimpl
    def loomgrad_claim(self, kernel):
        if kernel.name != "softmax" or (width := upper(kernel.operands[0].shape[-1])) != 2:
            return None
        b = Builder("pairs", groups=upper(kernel.operands[0].size) // width, threads=self.threads)
        own, other = (b.group * 2 + each for each in (lanes(2), 1 - lanes(2)))
        share = (kernel.load(0, own) - kernel.load(0, other)).alu(Ops.SIGMOID)
        b.store_all(kernel.store(0, own, share))
        return Proposal("pairs", (b.finish(),))


@pytest.mark.parametrize(
    ("width", "threads", "is_claimed"), [(2, 1, True), (3, 1, False), (2, 9, False)]
)
def test_a_backend_claims_what_it_can_within_its_limits(width, threads, is_claimed):
    (claimer := ClaimsNarrowSoftmax()).threads = threads
    backend("CPU").register(claimer)
    y = Tensor(X[:, :width]).softmax() * 2
    try:
        assert ("pairs" in templates(y)) is is_claimed
    finally:
        backend("CPU").unregister(claimer)
        clear_caches()
    powers = np.exp(X[:, :width])
    assert_allclose(y.numpy(), 2 * powers / powers.sum(1, keepdims=True), atol=1e-6)


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="already registered an operation named 'dot'"):
        ops.operation("dot")(lambda x: x)
    with pytest.raises(TypeError, match="symbolic size as an operand"):
        call_operation(ops.softmax, Tensor(X), axes=Variable("n", 0, 1).bind(1))
    wrong = ops.operation("test_wrong")(lambda x: x + 1)
    wrong.register_types(lambda x: [((1,), x.dtype)])
    with pytest.raises(TypeError, match="test_wrong decomposes into"):
        call_operation(wrong, Tensor(X)).realize()

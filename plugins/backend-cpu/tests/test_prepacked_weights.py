"""A TinyJit prepacks the weights that it only reads, and does so again whenever they change."""

import gc
import pickle
import threading

import numpy as np
import pytest

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, Variable, nn
from loomgrad.tensor.storage.realize import realize

RANDOM = np.random.default_rng(0)


def draw(*shape, dtype="float32"):
    values = RANDOM.integers(-3, 4, shape)  # so that every result is exact
    return Tensor(values.astype(np.float32), "CPU").cast(dtype).realize()


def recorded(function, *arguments):
    """The TinyJit, and the bytes that it keeps."""
    gc.collect()
    jitted, before = TinyJit(function), GlobalCounters.mem_used
    for _ in range(3):
        jitted(*arguments)
    gc.collect()
    return jitted, GlobalCounters.mem_used - before


@pytest.mark.parametrize(
    ("function", "given", "weights", "dtype"),
    [
        (lambda x, w: (x @ w).relu(), (23, 1701), (1701, 77), "float32"),
        (lambda x, w: x @ (w * 2).T, (37, 203), (131, 203), "float32"),
        (lambda x, w: x @ w, (3, 20, 45), (3, 45, 50), "float64"),
        (lambda x, w: x.dot(w.T, "int32"), (20, 4500), (40, 4500), "int32"),
        (
            lambda x, w: x.conv2d(w, stride=2).permute(0, 2, 3, 1) + 1,
            (1, 32, 9, 9),
            (70, 32, 3, 3),
            "float32",
        ),
        (lambda x, w: x.conv2d(w, padding=1), (2, 32, 11, 11), (70, 32, 3, 3), "float32"),
    ],
)
def test_prepacked_weights_give_the_same_results(function, given, weights, dtype):
    w, x = draw(*weights, dtype=dtype), draw(*given, dtype=dtype)
    jitted, kept = recorded(lambda x: function(x, w), draw(*given, dtype=dtype))
    assert kept >= w.nbytes()
    np.testing.assert_array_equal(jitted(x).numpy(), function(x, w).numpy())


def test_every_kind_of_change_is_seen():
    layer, x = nn.Linear(64, 96, bias=False), draw(20, 64)
    layer.weight = w = draw(96, 64)
    jitted, kept = recorded(layer, x)
    assert kept >= w.nbytes()
    halve = TinyJit(lambda: w.assign(w / 2))
    shared = []
    changes = [
        lambda: w.assign(draw(96, 64)),
        lambda: w.__setitem__((3, 5), 100),
        lambda: w.replace(draw(96, 64)),
        lambda: nn.state.load_state_dict(layer, {"weight": draw(96, 64)}, verbose=False),
        *[halve] * 3,
        lambda: shared.append(np.from_dlpack(w)),
        *[lambda: shared[0].__iadd__(1)] * 2,
    ]
    for change in changes:
        change()
        np.testing.assert_array_equal(jitted(x).numpy(), x.numpy() @ w.numpy().T)


def test_recordings_share_a_copy_which_goes_with_them():
    w, inputs = draw(256, 512), [draw(24, 256), draw(30, 256)]
    gc.collect()
    before, jitted = GlobalCounters.mem_used, TinyJit(lambda x: x @ w)
    for x in inputs * 3:
        jitted(x)
    assert w.nbytes() <= GlobalCounters.mem_used - before < 2 * w.nbytes()
    jitted.reset()
    assert GlobalCounters.mem_used == before


def test_a_symbolic_number_of_rows_and_a_pickle():
    w, x = draw(70, 90), draw(40, 70)
    rows = Variable("rows", 1, 40)
    jitted, kept = recorded(lambda x, n: (x[:n] @ w).contiguous().sum(0), x, rows.bind(33))
    assert kept >= w.nbytes()
    for function in (jitted, pickle.loads(pickle.dumps(jitted))):
        wanted = (x.numpy()[:7] @ w.numpy()).sum(0)
        np.testing.assert_array_equal(function(x, rows.bind(7)).numpy(), wanted)


@pytest.mark.parametrize("settings", [{"PACK_LIMIT": 1000}, {"TRAINING": 1}], ids=str)
def test_no_copy_is_kept_in_training_or_past_the_limit(settings):
    w = draw(64, 96)
    with Context(**settings):
        assert recorded(lambda x: x @ w, draw(20, 64))[1] == 0


def test_no_copy_is_kept_of_arguments_or_of_narrower_weights():
    assert recorded(lambda x, w: x @ w, draw(20, 64), draw(64, 96))[1] == 0
    narrow = draw(64, 96, dtype="int8")
    assert recorded(lambda x: x @ narrow.float(), draw(20, 64))[1] == 0


def test_no_copy_is_kept_that_would_be_mostly_padding():
    w = draw(500, 12, 2)
    assert recorded(lambda x: x @ w, draw(500, 20, 12))[1] == 0


@pytest.mark.parametrize(
    ("function", "given", "weights"),
    [(Tensor.matmul, (20, 64), (64, 96)), (Tensor.conv2d, (1, 32, 14, 14), (64, 32, 3, 3))],
)
def test_a_copy_that_is_over_the_cap_on_buffers_is_done_without(function, given, weights):
    w, x = draw(*weights), draw(*given)
    wanted = function(x, w).numpy()
    with Context(MAX_BUFFER_SIZE=w.nbytes()):
        jitted, _ = recorded(lambda x: function(x, w), x)
        np.testing.assert_array_equal(jitted(x).numpy(), wanted)


def test_a_write_that_another_thread_queues_during_a_replay_comes_after_it(monkeypatch):
    w, x = draw(64, 96), draw(20, 64)
    jitted, _ = recorded(lambda x: x @ w, x)
    product = x.numpy() @ w.numpy()

    writer = threading.Thread(target=lambda: w.assign(w * 3))

    def realize_and_be_overtaken(versions):
        realize(versions)
        writer.start()
        writer.join(0.1)

    w.assign(w * 2)
    with monkeypatch.context() as patch:
        patch.setattr("loomgrad.tensor.jit.inputs.realize", realize_and_be_overtaken)
        np.testing.assert_array_equal(jitted(x).numpy(), product * 2)
    writer.join()
    np.testing.assert_array_equal(jitted(x).numpy(), product * 6)

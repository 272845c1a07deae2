import hashlib
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Context, Tensor, TinyJit
from loomgrad.extend import random_state, set_random_state


@pytest.fixture(autouse=True)
def _seeded():
    Tensor.manual_seed(42)


def test_the_stream_bit_for_bit():
    assert (Tensor.rand(4).numpy() * 2**23).tolist() == [3057668, 7134733, 7639241, 7391442]
    assert (Tensor.rand(3).numpy() * 2**23).tolist() == [731542, 6444107, 2674988]
    assert (Tensor.rand(2, device="CPU:1").numpy() * 2**23).tolist() == [6332262, 6754196]
    assert Tensor.rand(0, 3).shape == (0, 3)
    assert (Tensor.rand(5, dtype="half").numpy() * 2**10).tolist() == [158, 26, 27, 782, 142]


def test_normal_values():
    assert_allclose(Tensor.randn(3).numpy(), [1.677033, -1.835252, 0.343402], 1e-5)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("scaled_uniform", 60**-0.5),
        ("glorot_uniform", (6 / 23) ** 0.5),
        ("kaiming_uniform", (6 / 20.002) ** 0.5),
    ],
)
def test_initialisers_scale_one_draw(name, bound):
    draw = Tensor.rand(3, 4, 5).numpy()
    Tensor.manual_seed(42)
    weights = getattr(Tensor, name)(3, 4, 5, requires_grad=True)
    assert weights.requires_grad
    assert_allclose(weights.numpy(), (2 * draw - 1) * bound, atol=1e-7)


@pytest.mark.parametrize(
    ("dtype", "low", "high"), [("int8", -128, 128), ("int32", 2**31 - 2**16, 2**31)]
)
def test_randint_scales_a_draw_over_a_narrow_range(dtype, low, high):
    draw = Tensor.rand(64).numpy().astype(float)
    Tensor.manual_seed(42)
    got = Tensor.randint(64, low=low, high=high, dtype=dtype).numpy()
    assert_array_equal(got, np.floor(draw * (high - low) + low).astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [
        ("int32", 5, 2**16 + 6),
        ("int32", -(2**31), 2**31),
        ("uint32", 0, 3 * 2**30),
        ("int64", -(2**62), 2**63 - 12345),
        ("int64", 10**18, 10**18 + 2**20),
        ("uint64", 0, 2**64),
    ],
)
def test_randint_is_uniform_in_its_low_and_its_high_digits(dtype, low, high):
    offsets = [
        each - low for each in Tensor.randint(6000, low=low, high=high, dtype=dtype).tolist()
    ]
    assert 0 <= min(offsets) <= max(offsets) < high - low
    for digit in (lambda x: x % 6, lambda x: 6 * x // (high - low)):
        assert_allclose(np.bincount([*map(digit, offsets)]), [1000] * 6, atol=120)


@pytest.mark.parametrize("span", [2**32 + 1, 10**15, 2**64 - 1])
def test_randint_scales_a_fraction_of_two_words(span):
    major, minor = (Tensor.randint(99, high=2**64, dtype="uint64").tolist() for _ in range(2))
    Tensor.manual_seed(42)
    want = [(high << 64 | low) * span >> 128 for high, low in zip(major, minor, strict=True)]
    assert Tensor.randint(99, high=span, dtype="uint64").tolist() == want


def test_uniform_integers_are_exact_and_within_their_bounds():
    drawn = Tensor.uniform(200, low=1e9 + 0.5, high=1e9 + 4, dtype="int32").tolist()
    assert set(drawn) == {10**9 + 1, 10**9 + 2, 10**9 + 3}
    with pytest.raises(OverflowError, match="does not fit int8"):
        Tensor.uniform(3, high=1000, dtype="int8")


def test_randperm_breaks_the_ties_of_many_draws(monkeypatch):
    coarse = Tensor._draws  # as many ties among few elements as 23 bits give among millions
    monkeypatch.setattr("loomgrad.tensor.methods.random._MOST_FROM_A_FLOAT", 16)
    monkeypatch.setattr(Tensor, "_draws", lambda *a, **kw: (coarse(*a, **kw) * 512).floor())
    order = Tensor.randperm(2048).numpy()
    assert sorted(order) == list(range(2048))
    assert (np.diff(order) > 0).mean() == pytest.approx(0.5, abs=0.03)


def _skip(words):
    Tensor.rand(words, contiguous=False)  # which is never computed


def test_the_stream_does_not_wrap():
    first = Tensor.rand(8).tolist()
    _skip(2**32 - 8)
    assert set(first).isdisjoint(Tensor.rand(8).tolist())


def test_a_draw_that_straddles_the_end_of_the_counter():
    first = Tensor.rand(64).tolist()
    _skip(2**32 - 64 - 4)
    key, counter = random_state()["devices"][""]
    drawn = Tensor.rand(64).tolist()
    assert set(first).isdisjoint(drawn)
    blocks = [(counter + at + 32) % 2**32 << 32 | counter + at for at in range(4)]
    words = Tensor(blocks, dtype="uint64").threefry(Tensor([42 << 32 | key], dtype="uint64"))
    assert drawn[:4] == [(word % 2**32 >> 9) / 2**23 for word in words.tolist()]


def test_one_huge_draw_does_not_repeat_itself():
    draws = Tensor.rand(2**34, contiguous=False)
    assert draws[:4].tolist() != draws[2**32 : 2**32 + 4].tolist()


def test_replays_follow_the_stream_past_the_end_of_the_counter():
    def draws(function):
        Tensor.manual_seed(3)
        _skip(2**32 - 26)
        return [function().tolist() for _ in range(6)]

    assert draws(TinyJit(lambda: Tensor.rand(8))) == draws(lambda: Tensor.rand(8))


def test_a_random_state_of_the_first_release_loads():
    set_random_state({"seed": 42, "devices": {"": [0x14B81119, 4]}})
    assert (Tensor.rand(3).numpy() * 2**23).tolist() == [731542, 6444107, 2674988]


_FORKING = """
import os, signal, threading
from loomgrad import Tensor

def show():
    print(Tensor.rand(2).tolist(), flush=True)

def in_child(action):
    if not (child := os.fork()):
        signal.alarm(60)
        action()
        os._exit(0)
    os.waitpid(child, 0)

def draw_elsewhere():
    while True:
        Tensor.rand(1, device="CPU:1")

Tensor.rand(2).realize()
for _ in range(2):
    Tensor.manual_seed(5)
    in_child(show)
    in_child(lambda: (in_child(show), show()))
    show()
Tensor.manual_seed(5)
show()
threading.Thread(target=draw_elsewhere, daemon=True).start()
for _ in range(3):
    in_child(show)
os._exit(0)
"""


def test_each_forked_child_has_a_repeatable_stream_of_its_own():
    done = subprocess.run([sys.executable, "-c", _FORKING], capture_output=True, text=True)
    lines = done.stdout.splitlines()
    assert len(lines) == 12, done.stderr
    assert len(set(lines[:4])) == 4
    assert lines[:4] == lines[4:8]
    assert lines[3] == lines[8]  # the parent's stream is as if it had not forked


def test_randperm_sorts_a_draw():
    draw = Tensor.rand(37).numpy()
    Tensor.manual_seed(42)
    assert_array_equal(Tensor.randperm(37).numpy(), draw.argsort())


def test_dropout_keeps_large_draws():
    kept = Tensor.rand(64).numpy() >= 0.75
    Tensor.manual_seed(42)
    x = Tensor.full(64, np.inf)
    with Tensor.train():
        y = x.dropout(0.75)
        assert_array_equal(x.dropout(1).numpy(), 0)
    assert_array_equal(y.sum().gradient(x)[0].numpy(), kept * 4)
    assert_array_equal(y.numpy(), np.where(kept, np.inf, 0))


def test_multinomial_follows_the_weights():
    weights = np.array([[0, 1, 0, 3, 0], [2, 2, 2, 0, 2]], np.float32)
    for row, drawn in zip(weights, Tensor(weights).multinomial(4000, True).numpy(), strict=True):
        shares = np.bincount(drawn, minlength=5) / 4000
        assert_array_equal(shares > 0, row > 0)
        assert_allclose(shares, row / row.sum(), atol=0.03)


def test_a_narrow_default_float_does_not_coarsen_choices():
    def choices():
        Tensor.manual_seed(1)
        ones = Tensor.ones(300, dtype="float32")
        with Tensor.train():
            kept = ones.dropout(0.003)
        drawn = Tensor.randint(9, high=50000), Tensor.randperm(8), ones.multinomial(9, True), kept
        return [each.tolist() for each in drawn]

    with Context(DEFAULT_FLOAT="BFLOAT16"):
        narrow = choices()
    assert narrow == choices()


@pytest.mark.parametrize(
    ("cfg", "length"),
    [("sha3_256", 0), ("sha3_256", 135), ("sha3_256", 136), ("sha3_224", 300), ("sha3_512", 5)],
)
def test_keccak(cfg, length):
    messages = np.random.default_rng(0).integers(0, 256, (2, length), np.uint8)
    want = [hashlib.new(cfg, message.tobytes()).digest() for message in messages]
    assert [each.tobytes() for each in Tensor(messages).keccak(cfg).numpy()] == want


def test_hash():
    def shake(data):
        return hashlib.shake_128(data).digest(16)

    array = np.arange(5000, dtype=np.int32)
    chunk = array.tobytes().ljust(1 << 20, b"\0")
    want = shake(b"".join(shake(chunk[at : at + 4096]) for at in range(0, len(chunk), 4096)))
    assert Tensor(array).hash().numpy().tobytes() == want

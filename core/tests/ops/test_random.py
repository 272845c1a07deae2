import hashlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from loomgrad import Context, Tensor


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
    ("dtype", "low", "high"), [("int8", -128, 128), ("int32", -(2**31), 2**31)]
)
def test_randint_spans_a_whole_dtype(dtype, low, high):
    draw = Tensor.rand(64).numpy().astype(float)
    Tensor.manual_seed(42)
    got = Tensor.randint(64, low=low, high=high, dtype=dtype).numpy()
    assert_array_equal(got, np.floor(draw * (high - low) + low).astype(dtype), strict=True)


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

"""The radix sort and its filter, against NumPy's stable sort."""

import numpy as np
import pytest

from loomgrad import Tensor, TinyJit


def values(dtype, shape):
    random = np.random.default_rng(shape)
    if np.dtype(dtype).kind != "f":
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype)
    x = (random.standard_normal(shape) * 50).astype(dtype)
    x.flat[::17], x.flat[1:6] = np.nan, [0.0, -0.0, 0.0, -np.inf, np.inf]
    return x


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "int8", "uint32", "int64"])
@pytest.mark.parametrize("shape", [(3, 2, 1001), (70_001,)])
def test_every_digit_of_every_kind_of_key(dtype, shape):
    order = np.argsort(x := values(dtype, shape), kind="stable")
    np.testing.assert_array_equal(Tensor(x).argsort().numpy(), order)
    np.testing.assert_array_equal(Tensor(x).topk(10, largest=False)[1].numpy(), order[..., :10])


@pytest.mark.parametrize(
    ("dtype", "shape", "count"),
    [
        ("float64", (2, 3, 100), 100),
        ("int8", (2, 5001), 5001),
        ("float16", (4001,), 1500),
        ("float32", (2, 9001), 50),
    ],
)
def test_in_workgroups(dtype, shape, count):
    order = np.argsort(x := values(dtype, shape), kind="stable")[..., :count]
    found = Tensor(x, "PYTHON").topk(count, largest=False)[1]
    np.testing.assert_array_equal(found.numpy(), order)


@pytest.mark.parametrize("device", ["CPU", "PYTHON"])
def test_rows_that_defeat_the_filter_at_changing_lengths(device):
    leaders = TinyJit(lambda x: x.T.topk(7, 0)[1])
    for length in 3000, 2501, 9, 4097:
        steps = np.arange(length, dtype=np.float32)
        x = np.stack([steps, -steps, steps * 0, steps % 32, steps % 2])
        expected = np.argsort(-x, kind="stable")[:, :7].T
        np.testing.assert_array_equal(leaders(Tensor(x, device)).numpy(), expected)

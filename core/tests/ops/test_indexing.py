import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from loomgrad import Tensor, TinyJit

INF, NAN = np.inf, np.nan
ARRAY = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
ROWS = np.array([True, False, True])
INDICES = [
    np.s_[1],
    np.s_[np.int64(-1), ::-2],
    np.s_[None, ..., 4:1:-1, None],
    np.s_[2:1],
    np.s_[[2, 0, 2]],
    np.s_[[]],
    np.s_[:, [[0], [-1]], [1, 2]],
    np.s_[[0, 1], :, [4, 2]],
    np.s_[1:, :, np.array([3, 0], np.uint8)],
    np.s_[:, 1, [0, 4]],
    np.s_[ROWS],
    np.s_[ROWS, :, [1, 3]],
    np.s_[ROWS, 1],
    np.s_[ARRAY % 7 == 0],
    np.s_[ARRAY < 0],
    np.s_[1:, ARRAY[0] % 3 == 0],
    np.s_[..., [True, False, False, True, True]],
    np.s_[np.array(True)],
    np.s_[:, np.array(False)],
]


@pytest.mark.parametrize("index", INDICES)
def test_read_and_its_gradient(index):
    x, want = Tensor(ARRAY), ARRAY[index]
    gradient = np.zeros_like(ARRAY)
    np.add.at(gradient, index, want)
    assert_array_equal(x[index].gradient(x, gradient=Tensor(want))[0].numpy(), gradient)
    assert_array_equal(x[index].numpy(), want, strict=True)


@pytest.mark.parametrize("index", INDICES)
@pytest.mark.parametrize("scalar", [True, False])
def test_write(index, scalar):
    x, want = Tensor(ARRAY), ARRAY.copy()
    value = -np.arange(want[index].size, dtype=np.int32).reshape(want[index].shape)
    want[index] = -1 if scalar else value
    x[index] = -1 if scalar else Tensor(value)
    assert_array_equal(x.numpy(), want)


@pytest.mark.parametrize(
    ("index", "shape"), [(np.s_[1:, ::2], (2,)), (np.s_[[2, 0]], (2, 4)), (ROWS, ()), (ROWS, (4,))]
)
def test_gradient_through_a_write(compare, index, shape):
    def written(x, value):
        x = x * x
        x[index] = value * value
        return x

    compare(written, None, (3, 4), shape, order=2)


def test_write_in_place_through_an_index():
    x = Tensor([1, 2, 3, 4])
    x[x > 2] += 10
    x[1:] += x[:-1]
    x[[0, 0]] = [7, 8]
    assert x.tolist() == [8, 3, 15, 27]
    view = x[2:]
    view %= 4
    assert x.tolist() == [8, 3, 3, 3]


@pytest.mark.parametrize("index", [np.s_[:], np.s_[[0]], np.s_[np.array([True, False])]])
def test_write_to_overlapping_elements_is_refused(index):
    base = Tensor([1, 2])
    with pytest.raises(RuntimeError, match="overlap"):
        base.expand(2, 2)[index] = 0
    assert base.tolist() == [1, 2]


def test_out_of_range_can_read_zero_and_write_nothing():
    x, index = Tensor([INF, 2.0]), Tensor([1, 2, -3, 2**40], dtype="int64")
    assert x.gather(0, index, strict=False).tolist() == [2, 0, 0, 0]
    assert x.scatter(0, index, 5, strict=False).tolist() == [INF, 5]
    src = Tensor([9.0, 0, 0, 0])
    largest = x.scatter_reduce(0, index, src, "amax", strict=False)
    assert largest[1].gradient(src)[0].tolist() == [1, 0, 0, 0]


def test_fixed_size_selections_can_be_recorded():
    @TinyJit
    def step(x):
        y = x.clone()
        y[x < 0] = 0
        return y, x.nonzero(size=2, fill_value=-1), x.masked_select(x > 0, size=2, fill_value=9)

    for at in range(4):
        row = [0] * 4
        row[at] = value = (-1) ** at
        y, where, positive = (each.tolist() for each in step(Tensor(row)))
        assert y == [max(each, 0) for each in row]
        assert (where, positive) == ([[at], [-1]], [1 if value > 0 else 9, 9])


@pytest.mark.parametrize(
    "function", [Tensor.nonzero, Tensor.unique, Tensor.one_hot, lambda x: x[x > 0]]
)
def test_shapes_that_depend_on_data_can_be_recorded(function):
    recorded = TinyJit(lambda x: function(x))
    for values in ([0, 1, 2], [0, 1, 2], [3, 3, 3], [0, 0, 0], [5, 0, 1]):
        assert recorded(Tensor(values)).tolist() == function(Tensor(values)).tolist()


@pytest.mark.parametrize("array", [ARRAY % 4, np.zeros((2, 0)), np.array(3), np.array([NAN, -0.0])])
def test_nonzero(array):
    assert_array_equal(Tensor(array).nonzero().numpy(), np.argwhere(array))


def test_masked_select(compare):
    compare(lambda x: x.masked_select(x[0] > 0), None, (3, 7))


@pytest.mark.parametrize("array", [ARRAY % 7, np.zeros(0), np.array([NAN, 1, NAN, -INF, 1])])
def test_unique(array):
    got = Tensor(array).unique(return_inverse=True, return_counts=True)
    for a, b in zip(got, np.unique(array, return_inverse=True, return_counts=True), strict=True):
        assert_array_equal(a.numpy(), b)


PLACES = np.array([[0, 3, 0], [2, 2, 2]])


def test_gather(compare):
    compare(lambda x, index: x.gather(1, index) ** 2, None, (3, 4), PLACES, order=2)
    compare(lambda x, index: x.gather(0, index), None, (), 0)


def test_scatter(compare):
    compare(lambda x, index, src: x.scatter(0, index, src), None, (4, 3), [[0, 3], [2, 1]], (2, 2))
    compare(
        lambda x, index: x.scatter(1, index, 2, reduce="multiply"), None, (3, 4), PLACES, order=0
    )


def test_only_the_last_duplicate_gets_a_gradient():
    src = Tensor([1.0, 2.0, 3.0])
    assert Tensor.zeros(2).scatter(0, Tensor([1, 0, 1]), src).sum().gradient(src)[0].tolist() == [
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("reduce", ["sum", "prod", "mean", "amax", "amin"])
@pytest.mark.parametrize("include_self", [True, False])
def test_scatter_reduce(compare, reduce, include_self):
    def scattered(x, index, src):
        return x.scatter_reduce(1, index, src, reduce, include_self=include_self)

    compare(scattered, None, (3, 4), PLACES, [[0.0, 2, 3], [-1, 4, 4]])


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize(
    "dtype", ["float32", "float64", "float16", "int8", "uint32", "int64", "bool"]
)
def test_sort_is_stable_at_the_limits(dtype, descending):
    if "float" in dtype:
        pool = [NAN, -NAN, INF, -INF, 0.0, -0.0, 1, -1, 1e-7]
    else:
        pool = [0, 1] if dtype == "bool" else [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, 1, 2]
    array = np.random.default_rng(0).choice(np.array(pool, dtype), (3, 23))
    wide = torch.tensor(array.astype(float if "float" in dtype else "int64"))
    order = wide.argsort(stable=True, descending=descending).numpy()
    values, positions = Tensor(array).sort(descending=descending)
    assert_array_equal(positions.numpy(), order)
    assert values.numpy().tobytes() == np.take_along_axis(array, order, 1).tobytes()


@pytest.mark.parametrize("shape", [(), (0, 2), (1,), (2, 0), (16, 3), (1009,)])
def test_sort(compare, shape):
    compare(lambda x: x.sort(0), None, shape)


@pytest.mark.parametrize(("k", "largest"), [(0, True), (1, True), (5, False), (37, True)])
def test_topk(compare, k, largest):
    compare(lambda x: x.topk(k, 0, largest), None, (37, 2))

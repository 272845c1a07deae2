"""Scatters of many writes, on the interpreter's workgroups, which show any race."""

import numpy as np
import pytest

from loomgrad import Tensor
from loomgrad.extend import Built, collect_events
from loomgrad.uop import tensors
from loomgrad.uop.opcodes import Ops

COUNT = 17001


@pytest.mark.parametrize(
    ("size", "width", "picked", "how", "template"),
    [
        (7, 1, 1, "sum", "privatized scatter"),
        (5, 2, 2, "amin", "privatized scatter"),
        (7, 1, 1, None, "sorted scatter"),
        (3000, 1, 1, "sum", "sorted scatter"),
        (200, 8, 1, "sum", "sorted scatter"),
        (40, 12, 1, "sum", "sorted scatter"),
        (3000, 3, 3, "amax", "sorted scatter"),
    ],
)
def test_the_result_is_that_of_writes_in_order(size, width, picked, how, template):
    random = np.random.default_rng(size)
    picks = np.broadcast_to(random.integers(size - 1, size=(COUNT, picked)), (COUNT, width))
    values, base = (random.standard_normal((rows, width), "f") for rows in (COUNT, size))
    values, base = (values * 64).round(), (base * 64).round()  # since sums have another order
    expected, places = base.copy(), (picks, np.arange(width))
    if how is None:
        expected[places] = values
    else:
        {"sum": np.add, "amin": np.minimum, "amax": np.maximum}[how].at(expected, places, values)
    x, index, given = (Tensor(each, "PYTHON") for each in (base, picks[:, :picked], values))
    index = index.expand(COUNT, width)
    with collect_events() as events:
        found = (
            x.scatter_reduce(0, index, given, how) if how else x.scatter(0, index, given)
        ).numpy()
    assert template in [each.template for each in events if isinstance(each, Built)]
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("shape", "axis", "count", "how", "dtype"),
    [
        ((3, 16), 1, 70, "sum", np.float32),
        ((3, 17), 1, 700, None, np.float16),
        ((300, 3), 0, 333, "amax", np.int8),
        ((2, 5, 3), 1, 100, "sum", np.int64),
        ((50, 9), 1, 7, "sum", np.float16),
        ((11, 20), 1, 64, None, np.bool_),
        ((2, 2), 1, 40, "amin", np.float32),
        ((256,), 0, 2000, "sum", np.int32),
    ],
)
def test_the_collisions_in_each_line_are_combined(shape, axis, count, how, dtype):
    random, given = np.random.default_rng(count), (*shape[:axis], count, *shape[axis + 1 :])
    picks = random.integers(-shape[axis], shape[axis], size=given)
    values, base = (random.integers(-50, 50, size=each).astype(dtype) for each in (given, shape))
    expected, places = base.copy(), [*np.indices(given)]
    places[axis] = picks
    if how is None:
        expected[*places] = values
    else:
        {"sum": np.add, "amin": np.minimum, "amax": np.maximum}[how].at(
            expected, (*places,), values
        )
    x, index, given = (Tensor(each, "PYTHON") for each in (base, picks, values))
    with collect_events() as events:
        found = x.scatter_reduce(axis, index, given, how) if how else x.scatter(axis, index, given)
        np.testing.assert_array_equal(found.numpy(), expected)
    assert "line scatter" in [each.template for each in events if isinstance(each, Built)]


@pytest.mark.parametrize("repeats", [2, 20])
def test_writes_that_are_out_of_range_leave_the_others_of_their_line_alone(repeats):
    picks = Tensor(np.tile([15, 99, 15, 3, -99], (2, repeats)), "PYTHON")
    zeros, ones = Tensor.zeros(2, 16, device="PYTHON"), picks.ones_like().float()
    indices = [tensors.positions(picks.shape, 0), picks.uop]
    with collect_events() as events:
        found = Tensor(tensors.scatter(zeros.uop, ones.uop, indices, Ops.ADD)).numpy()
    assert "line scatter" in [each.template for each in events if isinstance(each, Built)]
    np.testing.assert_array_equal(found, [np.bincount([15, 15, 3] * repeats)] * 2)

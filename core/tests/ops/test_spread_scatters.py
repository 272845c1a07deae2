"""Scatters of many writes, on the interpreter's workgroups, which show any race."""

import numpy as np
import pytest

from loomgrad import Tensor
from loomgrad.extend import Built, collect_events

COUNT = 9001


@pytest.mark.parametrize(
    ("size", "width", "picked", "how", "template"),
    [
        (7, 1, 1, "sum", "privatized scatter"),
        (5, 2, 2, "amin", "privatized scatter"),
        (7, 1, 1, None, "sorted scatter"),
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

"""What `realize` remembers of a value's sources."""

import pytest

from loomgrad import Tensor
from loomgrad.extend import without_provenance


def test_a_front_end_may_do_without_provenance():
    x = Tensor([1.0, 2.0]).realize()
    with without_provenance():
        constant = (x * x + x).realize()
    assert (constant * x).sum().gradient(x)[0].tolist() == [2, 6]
    with pytest.raises(RuntimeError, match="history that is gone"):
        ((x * x + x).realize() * x).sum().gradient(x)

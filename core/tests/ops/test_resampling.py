import numpy as np
import pytest

from loomgrad import Tensor
from loomgrad.backend import Scatter
from loomgrad.extend import Built, collect_events


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "linear", "corners"])
@pytest.mark.parametrize(("old", "new"), [(5, 13), (13, 5), (7, 7), (4, 1), (2, 31)])
def test_the_gradient_is_the_transpose_and_needs_no_scatter(mode, old, new):
    def resized(x):
        return x.interpolate((new,), mode.replace("corners", "linear"), mode == "corners")

    x = Tensor.zeros(new, old).contiguous()
    with collect_events() as events:
        transposed = resized(x).gradient(x, gradient=Tensor.eye(new))[0].numpy()
    assert not any(isinstance(each.kernel, Scatter) for each in events if isinstance(each, Built))
    np.testing.assert_allclose(transposed, resized(Tensor.eye(old)).numpy().T, atol=1e-6)

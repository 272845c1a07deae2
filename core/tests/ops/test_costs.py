"""Operations that take many stages compile a few kernels, and launch them many times."""

import numpy as np
import pytest

from loomgrad import GlobalCounters, Tensor
from loomgrad.plugin.events import Built
from loomgrad.plugin.trace import collect_events


@pytest.mark.parametrize(
    ("function", "shape", "most_built", "most_launched"),
    [
        (Tensor.argsort, (4093,), 4, 12 * 13 // 2 + 3),
        (Tensor.cumsum, (4093,), 3, 3),
        (Tensor.logcumsumexp, (4093,), 3, 3),
        (lambda x: x.qr()[1], (19, 19), 4, 4),
    ],
)
def test_stages_share_their_kernels(function, shape, most_built, most_launched):
    x = Tensor(np.random.default_rng(0).standard_normal(shape).astype(np.float32)).realize()
    GlobalCounters.reset()
    with collect_events() as events:
        function(x).realize()
    assert sum(isinstance(event, Built) for event in events) <= most_built
    assert 0 < GlobalCounters.kernel_count <= most_launched

import tracemalloc

import pytest

from loomgrad import Context, GlobalCounters, Tensor, dtypes
from loomgrad.extend import Built, collect_events


def test_a_matmul_counts_its_flops_and_bytes():
    m, n, k = 300, 500, 700
    a, b = Tensor.empty(m, k, device="NULL").realize(), Tensor.empty(k, n, device="NULL").realize()
    GlobalCounters.reset()
    (a @ b).realize()
    assert GlobalCounters.kernel_count == 1
    assert GlobalCounters.global_ops == 2 * m * n * k
    assert GlobalCounters.global_mem == 4 * (m * k + k * n + m * n)


def test_any_size_is_accepted_and_nothing_is_allocated():
    tracemalloc.start()
    with Context(MAX_BUFFER_SIZE=1000):
        huge = (Tensor.ones(1 << 22, 1 << 22, device="NULL") * 3).realize()
        assert huge[5, :3].tolist() == [0, 0, 0]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert GlobalCounters.mem_used >= 4 << 44
    assert peak < 50 << 20


@pytest.mark.parametrize("dtype", dtypes.all, ids=str)
def test_every_dtype_is_rendered(dtype):
    x = Tensor.empty(977, dtype=dtype, device="NULL").realize()
    with collect_events() as events:
        (x + x).realize()
    (built,) = [event for event in events if isinstance(event, Built)]
    assert f"{dtype.name}*" in built.sources[0].text

"""A function whose registers do not allow its workgroup is built again for fewer threads."""

import numpy as np
import pytest

from loomgrad import Context, Device, Tensor
from loomgrad.extend import Searched, clear_caches, collect_events

A, B = np.random.default_rng(0).integers(4, size=(2, 40, 40)).astype(np.float32)


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The signatures that run, on an interpreter where only maps can have over 48 threads."""
    runtime, signatures = Device["PYTHON"].runtime, []
    launch = runtime.launch

    def most_threads(function):
        return None if function[0].name.startswith("map") else 48

    def checked(function, buffers, scalars):
        signatures.append(function[0])
        assert function[0].threads <= (most_threads(function) or 256)
        launch(function, buffers, scalars)

    monkeypatch.setattr(runtime, "most_threads", most_threads)
    monkeypatch.setattr(runtime, "launch", checked)
    clear_caches()
    with Context(DEVICE="PYTHON", CACHE_DIR=tmp_path, SPEC=0):
        yield signatures
    clear_caches()


def test_only_the_kernels_that_need_it_get_fewer_threads(launched):
    for _ in ("built", "from the disk"):
        a, b = Tensor(A), Tensor(B)
        product, ordered, twice = a @ b, a.sort()[0], b * 2
        Tensor.realize(product, ordered, twice)
        np.testing.assert_array_equal(product.numpy(), A @ B)
        np.testing.assert_array_equal(ordered.numpy(), np.sort(A))
        np.testing.assert_array_equal(twice.numpy(), B * 2)
        clear_caches()
    assert max(each.threads for each in launched) > 48


def test_the_autotuner_times_only_what_can_run(launched):
    with Context(BEAM=3), collect_events() as events:
        np.testing.assert_array_equal(Tensor(A).sum(1).numpy(), A.sum(1))
    assert any(isinstance(event, Searched) for event in events)

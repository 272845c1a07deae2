"""With no kernel of its own, one thread with wide vectors and a scratchpad gets SIMD kernels.

LLVM splits vectors to suit the host, so any host can stand in for a DSP.
"""

import dataclasses
import fnmatch

import numpy as np
import pytest

import loomgrad_cpu
from loomgrad import Context, Device, Tensor
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad_conformance.tiers import all_cases

LIKE_A_DSP = {"vector_bytes": 128, "vector_registers": 32, "cores": 1, "packs_weights": False}
SAMPLE = "fused/matmul/*", "fused/attention/*32", "fused/conv/*32", "sizes/linear/*", "sizes/att*16"


@pytest.fixture
def templates_for(monkeypatch):
    monkeypatch.setattr(loomgrad_cpu, "propose", lambda kernel, target: ())
    device = Device["CPU:60"]

    def run(work, **fields):
        target = dataclasses.replace(device.target, **LIKE_A_DSP | fields)
        monkeypatch.setattr(device, "target", target)
        clear_caches()
        with Context(DEVICE=device.name, DYNAMIC=0), collect_events() as events:
            work()
        return {event.template for event in events if isinstance(event, Built)}

    return run


@pytest.mark.parametrize("local_bytes", [0, 15 << 10, 256 << 10])
def test_every_class_of_kernel_is_vectorised(templates_for, local_bytes):
    a, b = np.random.default_rng(0).integers(-128, 128, (2, 150, 150), np.int8)
    x = a.astype(np.float32) / 64

    def work():
        wide, powers = a.astype(np.int32), np.exp(x)
        pairs = [
            (Tensor(a).dot(Tensor(b), dtype="int32"), wide @ b),
            (Tensor(x) + 1, x + 1),
            (Tensor(x).softmax(), powers / powers.sum(1, keepdims=True)),
            (Tensor(wide).sum(0), wide.sum(0)),
            (Tensor(wide).cumsum(1), wide.cumsum(1)),
        ]
        for found, expected in pairs:
            np.testing.assert_allclose(found.numpy(), expected, rtol=1e-5 * (found.dtype.is_float))

    kinds = "GEMM", "map", "row reduction", "column reduction", "scan"
    assert templates_for(work, local_bytes=local_bytes) == {f"simd {kind}" for kind in kinds}


def sample():
    cases = [each for each in all_cases(Device["CPU"].target) if each.quick]
    return [x for pattern in SAMPLE for x in cases if fnmatch.fnmatch(x.id, pattern)]


@pytest.mark.extended
@pytest.mark.parametrize("case", sample(), ids=lambda case: case.id)
def test_products_and_attention_conform(templates_for, case):
    used = templates_for(lambda: case.run(np.random.default_rng(case.seed)), local_bytes=128 << 10)
    assert any(each.startswith("simd") for each in used)

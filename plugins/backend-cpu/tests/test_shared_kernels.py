"""With no kernel of its own, one thread with wide vectors and a scratchpad gets SIMD kernels.

LLVM splits vectors to suit the host, so any host can stand in for a DSP.
"""

import dataclasses
import fnmatch

import numpy as np
import pytest

import loomgrad_cpu
from loomgrad import Context, Device, Tensor
from loomgrad.backend import REQUIRED_DTYPES, Ops
from loomgrad.extend import Built, Lowered, clear_caches, collect_events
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


@pytest.mark.parametrize("name", ["sin", "cos"])
def test_sines_need_no_doubles(templates_for, name):
    random = np.random.default_rng(0)
    turns, worst = random.integers(1 << 20, size=9999) * (np.pi / 2), [7.729179e28, 252.89821]
    x = np.r_[2 ** random.uniform(-20, 128, 99999), turns, worst, 0, np.inf, np.nan].astype("f")
    x = np.r_[x, -x]

    def work():
        with collect_events() as events, np.errstate(invalid="ignore"):
            found, expected = getattr(Tensor(x), name)().numpy(), getattr(np, name)(x.astype("d"))
        np.testing.assert_allclose(found, expected, rtol=4e-7)
        assert not any("double" in x.sources[0].text for x in events if isinstance(x, Built))

    templates_for(work, native_dtypes=REQUIRED_DTYPES)


@pytest.mark.parametrize("size", [64, 256, 1000])
def test_a_product_s_tiles_fit_the_scratchpad(templates_for, size):
    x = Tensor.empty(size, size, device="CPU:60").realize()
    with collect_events() as events:
        templates_for((x @ x).realize, local_bytes=256 << 10)
    (nodes,) = [each.program.instructions for each in events if isinstance(each, Lowered)]
    assert max(node.arg.size for node in nodes if node.op is Ops.PRIVATE) == 64


def sample():
    cases = [each for each in all_cases(Device["CPU"].target) if each.quick]
    return [x for pattern in SAMPLE for x in cases if fnmatch.fnmatch(x.id, pattern)]


@pytest.mark.extended
@pytest.mark.parametrize("case", sample(), ids=lambda case: case.id)
def test_products_and_attention_conform(templates_for, case):
    used = templates_for(lambda: case.run(np.random.default_rng(case.seed)), local_bytes=128 << 10)
    assert any(each.startswith("simd") for each in used)

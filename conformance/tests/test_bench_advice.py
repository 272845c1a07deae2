"""The benchmark's rules and its roofline, on measurements that are made up."""

from dataclasses import replace

import pytest

from loomgrad import Context
from loomgrad.backend import Target, dtypes
from loomgrad_conformance.bench import raised
from loomgrad_conformance.bench.advice import advise
from loomgrad_conformance.bench.kernels import least_seconds
from loomgrad_conformance.bench.results import Ceiling, Latency, Measurement
from loomgrad_conformance.python_device import TARGET

BARE = Target("bare")
GPU = replace(TARGET, groups_can_wait=True)
DSP = Target("dsp", vector_bytes=128, vector_registers=32, local_bytes=1 << 18, cores=4)
GRAPHS = Latency(9e-6, 4e-6, 1e-6)
TENSOR_CORES = "split-K tensor core GEMM (unit)"


def changes(target, *kernels, latency=GRAPHS):
    measured = [Measurement(kind, "", [name], 1, "copy", share) for kind, name, share in kernels]
    return [(each.change, each.kinds) for each in advise(target, measured, latency)]


@pytest.mark.parametrize(
    ("field", "kind", "template"),
    [
        ("max_threads", "softmax", "plain loops"),
        ("vector_bytes", "pointwise", "vectorized pointwise"),
        ("local_bytes", "transpose", "vectorized pointwise"),
        ("cores", "column reduction", "column reduction"),
        ("subgroup_size", "layer norm", "row reduction"),
        ("attention_width", "attention", "tiled GEMM"),
        ("vector_registers", "product", "split-K tiled GEMM"),
        ("async_copies", "attention", "split-KV flash attention (unit)"),
        ("loads_matrices", "float16 product", TENSOR_CORES),
        ("bank_bytes", "convolution", TENSOR_CORES),
        ("groups_can_wait", "scan", "reduce-then-scan"),
    ],
)
def test_needs_a_low_share_and_a_default(field, kind, template):
    lacking = replace(GPU, **{field: getattr(BARE, field)})
    assert changes(lacking, (kind, template, 0.1)) == [(field, [kind])]
    assert changes(lacking, (kind, template, 0.9)) == []
    assert changes(GPU, (kind, template, 0.1)) == []


def test_first_things_come_first():
    kernels = ("pointwise", "plain loops", 0.8), ("product", "plain loops", 0.02)
    fields = "max_threads", "vector_bytes", "local_bytes", "cores"
    assert changes(BARE, *kernels) == [(field, ["product"]) for field in fields]


def test_one_thread_with_vectors_is_not_told_of_a_gpus_features():
    kernels = ("softmax", "simd row reduction", 0.1), ("attention", "simd GEMM", 0.1)
    assert changes(DSP, *kernels) == [
        ("attention_width", ["attention"]),
        ("cache_bytes", ["attention"]),
    ]


def test_a_backends_own_template_is_not_explained_by_the_shared_ones():
    assert changes(replace(GPU, async_copies=False), ("product", "acme GEMM", 0.1)) == []


def test_matrix_units_would_raise_a_ceiling_that_is_reached():
    found = changes(replace(GPU, matrix_units=()), ("product", "tiled GEMM", 0.9))
    assert found == [("matrix_units", ["product"])]


def test_a_sort_is_not_expected_to_be_one_pass():
    assert changes(replace(GPU, cores=1), ("sort", "radix sort", 0.05)) == []


def test_a_failed_kernel_says_nothing():
    assert changes(BARE, ("product", "plain loops", None)) == []


@pytest.mark.parametrize(
    ("latency", "is_advised"),
    [(Latency(9e-6, 4e-6, None), True), (Latency(4e-7, 3e-7, None), False), (GRAPHS, False)],
)
def test_graphs_help_where_launches_are_slow(latency, is_advised):
    found = changes(GPU, ("replay", "row reduction", 0.95), latency=latency)
    assert found == [("Runtime.graph", ["replay"])] * is_advised


@pytest.mark.parametrize(
    ("work", "dtype", "bound"),
    [
        ({"FLOP": 800, "copy": 10}, dtypes.float32, (8, "float32")),
        ({"FLOP": 800, "copy": 10}, dtypes.float16, (2, "m16n8k16.float16")),
        ({"FLOP": 800, "copy": 50}, dtypes.float16, (5, "copy")),
    ],
)
def test_the_slowest_part_bounds_a_kernel(work, dtype, bound):
    rates = {"copy": 10, "float32": 100, "float16": 50, "m16n8k16.float16": 400}
    ceilings = {name: Ceiling(name, "FLOP", rate, "") for name, rate in rates.items()}
    with Context(DEVICE="PYTHON"):
        assert least_seconds(work, dtype, ceilings) == bound


def test_a_second_measurement_only_raises_a_ceiling():
    first = {name: Ceiling(name, "bytes", 10, "") for name in ("copy", "read")}
    kernels = [Measurement("a", "", [], 1, name, 1.5) for name in first]
    again = [Ceiling("copy", "bytes", 20, ""), Ceiling("read", "bytes", 5, "")]
    ceilings, kernels = raised(first, [*kernels, Measurement("b", "", error="wrong")], again)
    assert [each.rate for each in ceilings.values()] == [20, 10]
    assert [each.share for each in kernels] == [0.75, 1.5, None]

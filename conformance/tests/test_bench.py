"""`loomgrad bench` checks what it times. No test here depends on a time that it measures."""

import json

import pytest

from loomgrad_conformance.bench.results import SIMULATED
from loomgrad_conformance.bench.timing import Timer
from loomgrad_conformance.bench.workloads import workloads
from loomgrad_conformance.python_device import TARGET

KINDS = [each.kind for each in workloads(TARGET)]


@pytest.fixture
def bench(loomgrad, tmp_path):
    """At the smallest sizes."""

    def bench(device, *options):
        path = tmp_path / "bench.json"
        done = loomgrad("bench", "--device", device, "--seconds=1e-9", "--report", path, *options)
        return done, json.loads(path.read_text()) if path.exists() else None

    return bench


def test_every_kind_is_a_share_of_a_ceiling(bench):
    done, report = bench("PYTHON")
    assert done.returncode == 0, done.stdout + done.stderr
    assert (report["version"], report["passed"]) == (1, True)
    ceilings = [each["name"] for each in report["ceilings"]]
    units = [unit.name for unit in TARGET.matrix_units]
    assert ceilings == ["copy", "read", "float32", "float16", *units, "launch"]
    kernels = {each["kind"]: each for each in report["kernels"]}
    assert list(kernels) == KINDS
    for kind, each in kernels.items():
        assert each["share"] > 0
        assert each["ceiling"] in ceilings
        assert f"measuring {kind}\n" in done.stdout
    assert kernels["transpose"]["templates"] == ["tiled transpose"]
    bounds = [kernels[kind]["ceiling"] for kind in ("pointwise", "row reduction", "replay")]
    assert bounds == ["copy", "read", "launch"]
    assert SIMULATED not in done.stdout


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("subgroup_keeps_own_value", "row reduction"),
        pytest.param("tired_graph", "replay", marks=pytest.mark.extended),
    ],
)
def test_wrong_kernel_gets_no_share(fault, kind, bench, broken):
    done, report = bench(broken(fault), "-k", kind, "-k", "pointwise")
    right, wrong = report["kernels"]
    assert (done.returncode, report["passed"]) == (1, False)
    assert (right["error"], wrong["share"], wrong["seconds"]) == (None, None, None)
    assert " is wrong at " in wrong["error"]
    assert f"{kind:24}FAILED" in done.stdout


@pytest.mark.extended
def test_wrong_probe_is_no_ceiling(bench, broken):
    done, report = bench(broken("idle_multiply_add"))
    assert (done.returncode, report) == (1, None)
    assert "cannot measure a ceiling: multiplying (MULACC" in done.stderr


@pytest.mark.extended
def test_sizes_grow_only_to_the_largest_buffer(bench, broken):
    done, report = bench(broken("strictly_small_buffers"), "--seconds=0.1", "-k", "attention")
    assert done.returncode == 0, done.stdout + done.stderr
    assert report["buffer_bytes"] <= 1 << 15


@pytest.mark.extended
def test_cpu(bench):
    done, report = bench("CPU")
    assert done.returncode == 0, done.stdout + done.stderr
    assert report["latency"]["in_graph"] > 0


@pytest.mark.extended
def test_simulated_times_are_labelled_and_give_no_advice(bench):
    done, report = bench("CUDA", "--simulate", "-k", "float16 product")
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.endswith(f"{SIMULATED}\n")
    assert (report["subject"]["simulated"], report["advice"]) == (True, [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["NULL"], "NULL computes nothing, so it has no speed to measure"),
        (["PYTHON", "-k", "nosuch"], "no kind of kernel matches 'nosuch': there are pointwise, "),
        (["PYTHON", "--seconds=nan"], "'nan' is not a number above 0"),
    ],
)
def test_bad_arguments(arguments, message, bench):
    done, report = bench(*arguments)
    assert (bool(done.returncode), report) == (True, None)
    assert message in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("seconds_at", "size"),
    [
        (lambda size: size * 1e-3, 1 << 10),  # an interpreter
        (lambda size: size * 1e-8, 1 << 21),
        (lambda size: 5e-6 + size * 1e-12, 1 << 26),  # a large GPU
    ],
)
def test_size_suits_the_speed(seconds_at, size):
    assert Timer(0.4).grown(1 << 10, 1 << 26, seconds_at) == size

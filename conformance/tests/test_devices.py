"""The devices that need no GPU pass the suite."""

import platform

import pytest

from loomgrad_conformance.runner import assert_conforms

# In parts, so that they can run side by side.
PARTS = {
    "basics": ["runtime/", "counters/", "dtypes/"],
    "ops": ["ops/"],
    "fused": ["fused/"],
    "programs": ["writes/", "models/", "programs/"],
}


@pytest.mark.long
@pytest.mark.parametrize(
    "part", [*list(PARTS)[:3], pytest.param("programs", marks=pytest.mark.extended)]
)
def test_cpu(part):
    report = assert_conforms("CPU", patterns=PARTS[part])
    assert len(report.having("unsupported")) < 0.02 * len(report.outcomes)


@pytest.mark.extended
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are instruction sets of x86")
@pytest.mark.parametrize("simd", ["avx2", "baseline"])
def test_cpu_with_narrower_vectors(simd, monkeypatch):
    monkeypatch.setenv("LOOM_CPU_SIMD", simd)
    assert_conforms("CPU", quick=True, patterns=["runtime/", "dtypes/", "fused/", "writes/"])


@pytest.mark.extended
def test_python():
    report = assert_conforms("PYTHON", quick=True)
    assert any("tensor core" in template for template in report.templates)
    assert not report.having("unsupported")


def test_null_is_held_to_what_needs_no_values():
    report = assert_conforms("NULL")
    for outcome in report.outcomes:
        assert outcome.status == ("passed" if outcome.id.startswith("counters/") else "unsupported")

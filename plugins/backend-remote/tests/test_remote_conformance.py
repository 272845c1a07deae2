"""Samples of the suite. The whole of it is `loomgrad conformance --device REMOTE`."""

import shlex
import sys

import pytest

from loomgrad_conformance.runner import assert_conforms

pytestmark = pytest.mark.extended

SAMPLE = ["runtime/", "matmul/nt-72x40x88/float32", "programs/3"]


def templates_of(report):
    return {template for outcome in report.outcomes for template in outcome.templates}


def test_through_a_pipe(monkeypatch):
    monkeypatch.setenv("LOOM_REMOTE", "env LOOM_DEVICE=CPU")
    report = assert_conforms("REMOTE", quick=True, patterns=[*SAMPLE, "writes/", "counters/"])
    assert "cpu gemm" in templates_of(report)


def test_through_sshd(monkeypatch, ssh):
    monkeypatch.setenv("LOOM_REMOTE", shlex.join(ssh))
    report = assert_conforms("REMOTE", quick=True, patterns=SAMPLE)
    assert "cpu gemm" in templates_of(report)


def test_a_device_with_workgroups(monkeypatch):
    monkeypatch.setenv("LOOM_REMOTE", "env LOOM_DEVICE=PYTHON")
    patterns = ["runtime/barrier", "runtime/subgroup", "runtime/copies_between", "matrix/"]
    report = assert_conforms("REMOTE", patterns=[*patterns, "matmul/nt-72x40x88/float16"])
    assert len(report.subject.matrix_units) == 2


def test_hoppers_own_kernels_on_the_simulator(monkeypatch):
    """They are finished sources, with records that the client does not know."""
    program = (
        "from loomgrad.extend import simulate; simulate('CUDA');"
        "from loomgrad_remote.worker import main; main()"
    )
    words = ["env", "LOOM_DEVICE=CUDA", "LOOM_CUDA_SIMULATE=sm_90a", sys.executable, "-c", program]
    monkeypatch.setenv("LOOM_REMOTE", shlex.join(words))
    report = assert_conforms("REMOTE", patterns=["matmul/nt-256x256x256/float16"])
    assert any("wgmma" in template for template in templates_of(report))
    assert report.subject.simulated

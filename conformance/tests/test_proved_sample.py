"""A sample of the suite, in which every load and store is also proved to be in bounds."""

import pytest

from loomgrad_conformance.worker import Worker

_KINDS = ("map", "matmul", "conv", "softmax", "attention", "scan", "scatter", "symbolic")


@pytest.mark.parametrize(("device", "simulate"), [("CPU", False), ("CUDA", True)])
def test_a_case_of_each_kind(device, simulate, monkeypatch):
    monkeypatch.setenv("LOOM_SPEC", "2")
    with Worker(device, simulate) as worker:
        ids = worker.case_ids(quick=True)
        for kind in _KINDS:
            cases = [each for each in ids if each.startswith(f"fused/{kind}/")]
            outcome = worker.run(cases[len(cases) // 2])
            assert outcome.status == "passed", outcome.explain()

"""The suite passes where there is little of everything."""

import pytest

from loomgrad_conformance.runner import assert_conforms

BACKEND = """
import dataclasses
from loomgrad_conformance.python_device import *

TARGET = dataclasses.replace(TARGET, matrix_units=(), **{limits})


class SmallRuntime(InterpretingRuntime):
    def launch(self, function, buffers, scalars):
        assert function[0].groups <= TARGET.max_groups
        Machine(TARGET, *function, buffers, scalars).run()


@hookimpl
def loomgrad_target():
    return TARGET


@hookimpl
def loomgrad_runtime():
    return SmallRuntime()
"""


@pytest.fixture
def small(install):
    def small(**limits):
        install("small", BACKEND.format(limits=limits), "[loomgrad.backends]\nSMALL = small\n")
        return "SMALL"

    return small


@pytest.mark.extended
def test_little_of_everything(small):
    """The number of threads is no power of two."""
    device = small(max_threads=24, subgroup_size=4, local_bytes=4096, max_buffers=8, max_groups=100)
    tiers = ["runtime/", "fused/", "sizes/", "writes/"]
    report = assert_conforms(device, quick=True, patterns=tiers)
    assert {"split reduction", "flash attention", "reduce-then-scan"} <= set(report.templates)


@pytest.mark.parametrize("local_bytes", [0, 8 << 10])
def test_many_reductions_in_one_kernel(small, local_bytes):
    report = assert_conforms(small(local_bytes=local_bytes), quick=True, patterns=["fused/many/"])
    assert "plain loops" not in report.templates

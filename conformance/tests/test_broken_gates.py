"""A C-family renderer whose `move_vector` loses its gate, run as machine code on the simulator."""

import pytest

from loomgrad_conformance.runner import run_suite

BACKEND = """
from loomgrad.backend import Ops
from loomgrad_cuda import *
from loomgrad_cuda.renderer import CUDARenderer


class Renderer(CUDARenderer):
    def move_vector(self, access, offset, array, gate):
        if access.op is not Ops.{op}:
            return super().move_vector(access, offset, array, gate)
        ungated = super().move_vector(access, offset, array, "true")
        return ungated + {afterwards}


@hookimpl
def loomgrad_renderer():
    return Renderer()
"""
ZEROS = 'f" if (!{gate}) for (auto& lane : {array}) lane = {{}};"'


@pytest.fixture
def outcomes(install):
    def outcomes(op, afterwards, *reaches):
        source = BACKEND.format(op=op.upper(), afterwards=afterwards)
        install("ungated", source, "[loomgrad.backends]\nUNGATED = ungated\n")
        patterns = [f"gates/{op}/global/float32/{reach}" for reach in reaches]
        return run_suite("UNGATED", simulate=True, quick=True, patterns=patterns).outcomes

    return outcomes


@pytest.mark.parametrize("op", ["load", "store"])
def test_wrong_values_name_the_gate(op, outcomes):
    (near,) = outcomes(op, '""', "near")
    assert near.status == "failed"
    for part in ("gate is", " is wrong at ", f"aligned vector {op} of 2 GLOBAL", "`move_vector`"):
        assert part in near.detail


def test_load_that_zeroes_afterwards_crashes_only_far_away(outcomes):
    near, far = outcomes("load", ZEROS, "near", "far")
    assert (near.status, far.status) == ("passed", "failed")
    for part in ("signal SIGSEGV", "false at offsets far", "`move_vector`", "running gated_load"):
        assert part in far.detail
    (source,) = far.sources
    assert ", true); if (!" in source
    assert far.rerun == f"loomgrad conformance --device UNGATED --simulate -k {far.id}"

"""What needs no emulator."""

import pytest

import loomgrad_dsp
from loomgrad import Context, Device
from loomgrad.backend import CompileError, DeviceError
from loomgrad_dsp import support
from loomgrad_dsp.compiler import HexagonCompiler


def test_without_the_simulator_it_says_why_it_is_unusable():
    with pytest.raises(DeviceError, match=r"no driver for Hexagon hardware.*--simulate"):
        Device["DSP"]


def test_it_has_no_kernels_of_its_own():
    assert not {"loomgrad_propose", "loomgrad_claim"} & set(dir(loomgrad_dsp))


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("nonsense", "unknown type name 'nonsense'"),
        ('int count; extern "C" void entry() { count++; }', "no variables or relocations"),
    ],
)
def test_text_that_cannot_run_is_a_compile_error(text, complaint):
    with pytest.raises(CompileError, match=complaint):
        HexagonCompiler().compile(text)


def test_the_support_routines_are_kept_and_a_damaged_copy_is_replaced(tmp_path, monkeypatch):
    builds = [b"second", b"first"]
    monkeypatch.setattr(support, "_build", builds.pop)
    with Context(CACHE_DIR=str(tmp_path)):
        assert support.support_object() == support.support_object() == b"first"
        (path,) = tmp_path.glob("*/*")
        path.write_bytes(path.read_bytes()[:-1])
        assert support.support_object() == support.support_object() == b"second"

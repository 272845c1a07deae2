"""Object code in this process."""

import ctypes
import subprocess
import sys
import weakref

import pytest

from loomgrad import Device
from loomgrad_cpu import compiler

# It has a constant, a frame of many pages, and a call to the C library.
FUNCTION = """
define float @f(float %x, i64 %at) {
  %frame = alloca [50000 x float]
  %cell = getelementptr float, ptr %frame, i64 %at
  store volatile float %x, ptr %cell
  %base = fadd float %x, 3.0
  %power = call float @powf(float %base, float %x)
  ret float %power
}
declare float @powf(float, float)
"""


def test_code_outlives_its_linker_s_turn(monkeypatch):
    monkeypatch.setattr(compiler, "_LIBRARIES_IN_A_LINKER", 2)
    binary = Device["CPU"].compiler.compile(FUNCTION)
    libraries = [compiler.link(binary, "f") for _ in range(5)]
    linker = weakref.ref(compiler._linker(-1))
    libraries += [compiler.link(binary, "f")]
    assert linker() is None
    kind = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float, ctypes.c_int64)
    assert [kind(library["f"])(2, 0) for library in libraries] == [25] * 6


@pytest.mark.skipif(sys.platform != "linux", reason="it arranges Linux's address space")
def test_free_pages_may_lie_gigabytes_apart():
    script = """
import mmap
from loomgrad import Tensor
kept = []
for count in range(1, 8):
    kept += [mmap.mmap(-1, mmap.PAGESIZE) for _ in range(3000)]
    spaced = [mmap.mmap(-1, size, prot=0) for size in (mmap.PAGESIZE, 3 << 30) * 8]
    kept += spaced[1::2]
    del spaced
    assert Tensor([0.0] * count, "CPU").exp().sum().item() == count
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

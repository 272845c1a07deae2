"""Object code in this process."""

import ctypes
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from loomgrad import Context, Device, Tensor
from loomgrad.extend import Compiled, clear_caches, collect_events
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


@pytest.mark.skipif(sys.platform != "linux", reason="it fills Linux's address space")
@pytest.mark.parametrize("limit", ["RLIMIT_AS", "RLIMIT_DATA"])
def test_full_memory_is_a_memory_error_and_the_program_goes_on(limit):
    script = f"""
import ctypes, resource
from loomgrad import Context, Device, Tensor
from loomgrad.extend import Compiled, clear_caches, collect_events
from loomgrad_cpu import compiler
text, llvm = {FUNCTION!r}, Device["CPU"].compiler
binary = llvm.compile(text)
loaded = [compiler.link(binary, "f") for _ in range(3)]
steps = (llvm.compile, text), (llvm.assembly, text), (compiler.link, binary, "f")
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
blocks, count, refused = (ctypes.c_void_p * 100_000)(), 0, 0
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.{limit}, (size + (20 << 20),) * 2)
for nbytes in (1 << 20, 1 << 14, *range(1024, 0, -16)):
    while block := libc.malloc(nbytes):
        blocks[count] = block
        count += 1
for step, *arguments in steps:
    try:
        step(*arguments)
    except MemoryError:
        refused += 1
loaded.pop()
while count := count - 1:
    libc.free(blocks[count])
kind = ctypes.CFUNCTYPE(ctypes.c_float, ctypes.c_float, ctypes.c_int64)
loaded.append(compiler.link(llvm.compile(text), "f"))
print(refused, kind(loaded[-1]["f"])(2, 0))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "3 25.0\n"), done.stderr


def test_threads_compile_side_by_side_to_the_same_binaries():
    clear_caches()
    with Context(DEVICE="CPU"), collect_events() as events:
        Tensor.realize(*[Tensor.empty(n, 40).realize().softmax() for n in range(1, 9)])
    texts = [event.source.text for event in events if isinstance(event, Compiled)]
    llvm = Device["CPU"].compiler
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(llvm.compile, texts * 2)) == list(map(llvm.compile, texts)) * 2
    assert len(texts) >= 8

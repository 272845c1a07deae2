"""Real hipRTC, which needs no GPU, on kernels built for each chip."""

import dataclasses
import functools
import re
import subprocess
from unittest import mock

import pytest

from loomgrad import Device, Tensor, dtypes
from loomgrad.backend import CompileError
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad.kernels.pipeline import candidates
from loomgrad.plugin import host
from loomgrad_amd.renderer import HIPRenderer
from loomgrad_amd.target import target_for
from loomgrad_conformance.simulator import find_clang

pytestmark = pytest.mark.usefixtures("hiprtc")

# Each chip's target, and its number in a code object's flags.
CHIPS = {
    "gfx1100": (target_for("gfx1100", 32, 48, 64 << 10), 0x41),
    "gfx1201": (target_for("gfx1201", 32, 32, 64 << 10), 0x4E),
    "gfx942": (target_for("gfx942:sramecc+:xnack-", 64, 304, 64 << 10), 0x4C),
    "gfx90a": (target_for("gfx90a:sramecc+:xnack-", 64, 104, 64 << 10), 0x3F),
}
_AMDGPU = 224


def empty(*shape, dtype=dtypes.float32):
    return Tensor.empty(*shape, dtype=dtype, device="NULL").realize()


def _functions(x):
    x = (x.exp() + x.log() * x.sin() - x.tanh() / x.sigmoid()).maximum(x.sqrt() ** x.erf())
    return x.exp2().cos().log2().atan().round() + x.trunc().abs() * x.floor()


def _product(dtype):
    return (empty(200, 96, dtype=dtype) @ empty(96, 130, dtype=dtype)).relu()


SAMPLES = {
    "functions": lambda: _functions(empty(99)) + _functions(empty(99, dtype=dtypes.float64)),
    "narrow types": lambda: (
        (empty(1 << 20, dtype=dtypes.half).cast(dtypes.bfloat16) * 3).cast(dtypes.fp8e4m3).long()
        // empty(1 << 20, dtype=dtypes.int8)
        > 2
    ),
    "softmax": lambda: empty(512, 1024, dtype=dtypes.bfloat16).softmax(),
    "attention": lambda: Tensor.scaled_dot_product_attention(
        *(empty(2, 2, 96, 64) for _ in range(3)), is_causal=True
    ),
    "scan": lambda: empty(9, 500, dtype=dtypes.int64).cumsum(1),
    **{
        f"{dtype.name} product": functools.partial(_product, dtype)
        for dtype in (dtypes.float16, dtypes.bfloat16, dtypes.float32)
    },
}


@functools.cache
def kernels_of(sample):
    result = SAMPLES[sample]()
    clear_caches()
    null = Device["NULL"]
    fusing = dataclasses.replace(null.target, attention_width=128)
    with mock.patch.object(null, "target", fusing), collect_events() as events:
        result.realize()
    return [event.kernel for event in events if isinstance(event, Built)]


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("sample", SAMPLES)
def test_kernels_become_code_objects_for_the_chip(sample, chip):
    (target, number), hooks = CHIPS[chip], host.backend("AMD").hook
    kernels = kernels_of(sample)
    built = [next(candidates(each, "AMD", target, hooks, HIPRenderer())) for each in kernels]
    sources = [source for each in built for source in each.sources]
    assert sources
    assert ("attention" in sample) == any("flash" in each.template for each in built)
    for source in sources:
        assert source.signature.local_bytes <= target.local_bytes
        binary = hooks.loomgrad_compiler(target=target).compile(source.text)
        assert (binary[:4], binary[18], binary[48]) == (b"\x7fELF", _AMDGPU, number)
    for unit in target.matrix_units:
        if sample == f"{unit.operand.name} product":
            assert any(f"{unit.name}(" in source.text for source in sources)


def test_the_matrix_units_of_gfx950_compile(clang):
    """By the simulator's clang, since hipRTC 6.3 is older than the chip."""
    from loomgrad_amd.compiler import HEADER

    units = target_for("gfx950", 64, 256, 160 << 10).matrix_units
    calls = "".join(f"{unit.name}(d, d, d, d);" for unit in units)
    text = f"""
        #define __device__ __attribute__((device))
        #define __shared__ __attribute__((shared))
        __device__ int __shfl_xor(int, int);
        #include "{HEADER}"
        __attribute__((global)) void f(float* d) {{ {calls} }}
    """
    flags = "-xhip --offload-arch=gfx950 --cuda-device-only -nogpuinc -nogpulib -O1 -S -o- -"
    command = [*find_clang(), *flags.split()]
    done = subprocess.run(command, input=text, capture_output=True, text=True)
    shapes = re.findall(r"v_mfma_f32_(\w+)", done.stdout)
    assert shapes == ["16x16x16_f16", "16x16x16_bf16", "16x16x4_f32"], done.stderr


def test_a_failed_compile_gives_the_compilers_words():
    from loomgrad_amd.compiler import HIPRTCCompiler

    with pytest.raises(CompileError, match=r"(?s)gfx942.*undeclared identifier 'missing'"):
        HIPRTCCompiler("gfx942").compile("__global__ void f() { missing(); }")


def test_the_cache_key_names_the_release_and_the_chip():
    from loomgrad_amd.compiler import HIPRTCCompiler

    assert "libhiprtc.so." in HIPRTCCompiler("gfx942").toolchain
    assert HIPRTCCompiler("gfx942").toolchain != HIPRTCCompiler("gfx1100").toolchain

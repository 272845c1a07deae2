"""What is particular to this backend. Its results are held to the conformance suite."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest

from loomgrad import Device, Tensor
from loomgrad.backend import (
    Attention,
    AttentionBackward,
    CompileError,
    Contraction,
    Reduction,
    Scan,
    lower,
)
from loomgrad.extend import Built, collect_events
from loomgrad_cpu.compiler import LLVMCompiler
from loomgrad_cpu.renderer import LLVMRenderer
from loomgrad_cpu.target import Processor, target_for

PROCESSORS = {
    "zmm": Processor("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512bw,+avx512vl,+f16c"),
    "ymm": Processor("x86_64-pc-windows-msvc", "haswell", "+avx2,+fma,+f16c"),
    "xmm": Processor("x86_64-unknown-linux-gnu", "x86-64", ""),
    "4s": Processor("arm64-apple-darwin", "apple-m1", "+neon"),
}


@pytest.fixture(scope="module")
def kernels():
    x = Tensor.empty(67, 131, device="CPU:49").realize()
    with collect_events() as events:
        for result in ((x @ x.T).gelu(), x.softmax(), x.half().sin().float(), x.cumsum(1), x.T + 1):
            result.realize()
        for result in (x.sum(0), x @ x[0], (x > 0).realize()[:, ::2].where(x[:, :66], 0)):
            result.realize()
        x.scaled_dot_product_attention(x * 2, x * 3).sum().gradient(x)[0].realize()
    return [event.kernel for event in events if isinstance(event, Built)]


@pytest.mark.parametrize("register", PROCESSORS)
def test_kernels_use_the_whole_width_of_each_processor(kernels, register, propose):
    processor = PROCESSORS[register]
    target = target_for(processor, threads=4)
    assert {type(kernel) for kernel in kernels} >= {
        Attention,
        AttentionBackward,
        Contraction,
        Reduction,
        Scan,
    }
    for kernel in kernels:
        draft = next(propose(kernel, target)).functions[0]
        text = LLVMRenderer(processor).render(lower(draft, target))
        assert register in LLVMCompiler(processor).assembly(text)


def ulps(got, exact):
    with np.errstate(over="ignore"):
        rounded = exact.astype(np.float32)
    finite = np.isfinite(rounded)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    return np.max(np.abs(got[finite] - exact[finite]) / np.spacing(np.abs(rounded[finite])))


@pytest.mark.parametrize(
    ("name", "exact", "most"),
    [
        ("exp", np.exp, 2), ("exp2", np.exp2, 2), ("log", np.log, 2), ("log2", np.log2, 3),
        ("sin", np.sin, 3), ("cos", np.cos, 3), ("tanh", np.tanh, 4), ("atan", np.arctan, 4),
        ("erf", np.vectorize(math.erf), 4),
    ],
)  # fmt: skip
def test_vector_functions_are_good_to_a_few_units_in_the_last_place(name, exact, most):
    rng = np.random.default_rng(0)
    every_binade = rng.integers(0, 1 << 32, 100_000, dtype=np.uint32).view(np.float32)
    special = [0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 88.7, -103, 1e-45]
    x = np.concatenate([every_binade, rng.normal(0, 3, 100_000), special], dtype=np.float32)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64))
    assert ulps(getattr(Tensor(x, "CPU"), name)().numpy(), expected) <= most


@pytest.mark.parametrize("dtype", ["bfloat16", "fp8e4m3", "int8", "int16", "int32"])
def test_a_tail_of_one_lane_leaves_the_next_element_alone(dtype):
    for width in (17, 33):
        t = Tensor(np.ones((3, width), np.float32), "CPU").cast(dtype).realize()
        wide = Tensor(np.full(width, 3, np.int64 if dtype == "int32" else np.float32), "CPU")
        t[1] = wide.cast(dtype)
        assert t.float().sum(1).tolist() == [width, 3 * width, width]


def run(script, **environment):
    command = [sys.executable, "-c", script]
    env = {**os.environ, **environment}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def test_more_threads_than_cores_sleep_wake_and_exit_with_no_compiler_on_the_path():
    script = """
import time, numpy as np
from loomgrad import Tensor
a = np.arange(512 * 512, dtype=np.int32).reshape(512, 512) % 7
for pause in (0, 0.02) * 5:
    time.sleep(pause)
    assert (Tensor(a) * 2).sum().item() == 2 * a.sum()
print("done")
"""
    done = run(script, LOOM_THREADS="7", LOOM_DEVICE="CPU", PATH="", LOOM_CACHELEVEL="0")
    assert (done.returncode, done.stdout) == (0, "done\n"), done.stderr


def test_a_bad_simd_setting_lists_the_choices():
    done = run("from loomgrad import Tensor; Tensor([1], 'CPU')", LOOM_CPU_SIMD="mmx")
    assert "expected avx2 or baseline" in done.stderr


def test_bad_ir_is_a_compile_error():
    with pytest.raises(CompileError, match="LLVM refused"):
        Device["CPU"].compiler.compile("define nonsense")

import gc
import os
import subprocess
import sys

import numpy as np
import pytest

from loomgrad import Tensor, TinyJit, Variable
from loomgrad.backend import Builder, CompileError, DeviceError, Signature, dtypes, lanes, scratch
from loomgrad.runtime.buffer import pool_of
from loomgrad_conformance.direct import allocated, check_function, contents
from loomgrad_conformance.runner import assert_conforms
from loomgrad_webgpu import native

pytestmark = pytest.mark.usefixtures("webgpu")


def run_python(program, **variables):
    environment = {
        k: v for k, v in os.environ.items() if k not in ("LOOM_DEVICE", "NODEVICE_SELECT")
    }
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", program]
    done = subprocess.run(
        command, env=environment | variables, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.extended
def test_conforms(monkeypatch):
    monkeypatch.setenv("GALLIVM_PERF", "nopt")  # on lavapipe, the time goes into compiling
    assert_conforms("WEBGPU", quick=True)


@pytest.mark.parametrize("nbytes", [1, 2, 3, 5, 258, 511])
def test_copies_that_end_inside_a_word_leave_the_rest_of_it(webgpu, nbytes):
    old, new = np.random.default_rng(nbytes).integers(0, 256, (2, 512), np.uint8)
    expected = np.r_[new[:nbytes], old[nbytes:]]
    with allocated(old) as written, allocated(old) as copied, allocated(new) as source:
        webgpu.allocator.copy_in(written, new[:nbytes].data)
        webgpu.allocator.copy(copied, source, nbytes)
        np.testing.assert_array_equal(contents(written, old), expected)
        np.testing.assert_array_equal(contents(copied, old), expected)


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.uint16])
def test_workgroups_that_share_words_keep_each_others_elements(dtype):
    groups, threads = 4, 64
    values = np.random.default_rng(0).integers(-99, 99, groups * threads * 256).astype(dtype.numpy)
    output, source = scratch(dtype, len(values)), scratch(dtype, len(values), 1)
    b = Builder("interleaved", groups, threads)
    with b.loop(256) as turn:
        place = (turn * threads + b.thread) * groups + b.group
        b.write(output, place, b.read(source, place))
    check_function(b, {source: values, output: values[::-1]}, output, values)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.uint16, dtypes.int32])
def test_threads_that_share_vectors_keep_each_others_words(dtype):
    groups, threads, per_word = 4, 64, 4 // dtype.itemsize
    values = np.random.default_rng(0).integers(0, 99, groups * threads * 64 * per_word)
    output, source = scratch(dtype, len(values)), scratch(dtype, len(values), 1)
    b = Builder("interleaved_words", groups, threads)
    with b.loop(64) as turn:
        place = ((turn * threads + b.thread) * groups + b.group) * per_word + lanes(per_word)
        b.write(output, place, b.read(source, place))
    whole = lanes(4 * per_word)  # a store that never happens, for which the cells are vectors
    b.write(output, whole, b.read(source, whole), b.read(source, 0) > 99)
    check_function(b, {source: values, output: values[::-1]}, output, values)


@pytest.mark.parametrize("dtype", [dtypes.int8, dtypes.float16, dtypes.float32])
def test_a_vector_at_the_end_leaves_what_follows_the_array(dtype):
    size, width, values = 37, 16 // dtype.itemsize, np.arange(64)
    output, source = scratch(dtype, size), scratch(dtype, size, 1)
    b = Builder("ragged", 1, 16)
    place = b.thread * width + lanes(width)
    b.write(output, place, b.read(source, place, place < size), place < size)
    check_function(b, {source: values, output: -values}, output, np.r_[:size, -values[size:]])


def test_memory_of_a_tensor_that_died_in_a_cycle_is_usable():
    values = np.arange(12345, dtype=np.int32)
    cycle = [Tensor(values).realize()]
    cycle.append(cycle)
    del cycle
    gc.collect()
    np.testing.assert_array_equal((Tensor(values) + 1).numpy(), values + 1)


def count_to(rounds):
    output, b = scratch(dtypes.int32, 1), Builder("counting")
    with b.loop(rounds):
        b.write(output, 0, b.read(output, 0) + 1)
    check_function(b, {}, output, np.array([rounds]))


def test_a_long_loop_is_right_or_refused(webgpu):
    if (limit := webgpu.target.max_iterations) is None:
        count_to(300_000)
        return
    count_to(limit - 1)
    with pytest.raises(DeviceError, match="silently stops"):
        count_to(70_000)


def test_a_replay_is_one_submission(webgpu, monkeypatch):
    @TinyJit
    def step(x, shift):
        for _ in range(4):
            x = (x.flip(0) * 2 + shift).contiguous()
        return x

    context, submitted = webgpu.runtime.context, []
    submit = context.submit
    monkeypatch.setattr(context, "submit", lambda work: submitted.append(work) or submit(work))
    for turn in range(6):
        values = np.arange(10, dtype=np.int32) + turn
        x = Tensor(values).realize()
        submitted.clear()
        result = step(x, Variable("shift", 0, 9).bind(turn))
        assert len(submitted) == 1 or turn < 2
        np.testing.assert_array_equal(result.numpy(), values * 16 + turn * 15)


@pytest.mark.parametrize("kernels", [1, 2])
def test_a_replay_binds_its_own_arguments_and_each_set_once(webgpu, monkeypatch, kernels):
    @TinyJit
    def step(x, shift):
        return x + shift if kernels == 1 else (x + shift).contiguous().flip(0).contiguous()

    def check(x, start, shift):
        result = step(x, Variable("shift", 0, 9).bind(shift)).tolist()
        assert sorted(result) == [*range(start + shift, start + shift + 10)]

    inputs = [Tensor(np.arange(10, dtype=np.int32) + n).realize() for n in range(3)]
    device, made = webgpu.runtime.context.device, []
    create = device.create_bind_group
    monkeypatch.setattr(device, "create_bind_group", lambda **x: made.append(x) or create(**x))
    for _ in range(4):
        made.clear()
        for turn, shift in enumerate((0, 0, 5, 5, 0, 7)):
            check(inputs[turn % 3], turn % 3, shift)
    assert not made
    for start in range(3):
        check(Tensor(np.arange(10, dtype=np.int32) - start).realize(), -start, 1)


def test_what_the_adapter_lacks_is_named(webgpu):
    with pytest.raises(DeviceError, match="does not support dtype float64"):
        (Tensor([1.0]).double() + 1).realize()
    limit = webgpu.target.max_buffer_bytes
    with pytest.raises(DeviceError, match=f"limit of {limit:,}"):
        Tensor.ones(limit // 4 + 1).contiguous().realize()


def test_a_bad_shader_is_a_compile_error(webgpu):
    with pytest.raises(CompileError, match="unheard_of"):
        webgpu.runtime.load(b"fn main() { unheard_of(); }", Signature("bad", (), (), frozenset()))


def test_a_software_adapter_is_not_the_default(webgpu):
    assert (webgpu.info.priority < 10) == ("in software" in webgpu.info.description)


def test_with_no_gpu_the_default_device_is_found_without_wgpu():
    program = """
import sys, loomgrad, loomgrad_webgpu
loomgrad_webgpu._GPU_NODES = ()
print(loomgrad.Device.DEFAULT != "WEBGPU", "wgpu" in sys.modules)"""
    if sys.platform != "linux":
        pytest.skip("only Linux shows its GPUs in /dev")
    assert run_python(program).stdout == "True False\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_it_starts_and_ends_quietly_and_refuses_a_forked_child():
    program = """
import os
from loomgrad import Tensor
x = (Tensor([1, 2]) + 1).realize()
if os.fork() == 0:
    try:
        (x + 1).tolist()
    except RuntimeError as error:
        print("forked" in str(error), flush=True)
    os._exit(0)
os.wait()
print(x.tolist())
(x.float().sin() ** x).realize()  # still compiling when the program ends"""
    done = run_python(program, LOOM_DEVICE="WEBGPU", MESA_SHADER_CACHE_DISABLE="true")
    assert (done.stdout, done.stderr) == ("True\n[2, 3]\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="there are adapters besides Vulkan's")
def test_with_no_driver_the_error_says_what_to_install(tmp_path):
    program = """
from loomgrad import Device
try:
    Device["WEBGPU"]
except RuntimeError as error:
    print(error)"""
    missing = str(tmp_path / "none.json")
    done = run_python(program, VK_DRIVER_FILES=missing, VK_ICD_FILENAMES=missing)
    assert "install the GPU's driver" in done.stdout


def test_a_widened_integer_compares_with_a_constant():
    x = Tensor([-3, 1, 2, 5], device="WEBGPU").long()
    assert (x < 2).long().tolist() == [1, 1, 0, 0]
    assert (x > 2).long().tolist() == [0, 0, 0, 1]


def test_small_launches_share_a_submission_and_precede_what_follows(webgpu, monkeypatch):
    step, submit, submitted = TinyJit(lambda x: x + 1), native.submit, []
    x = step(step(step(Tensor(np.zeros(7, np.int32)))))
    webgpu.synchronize()
    monkeypatch.setattr(native, "submit", lambda *given: submitted.append(submit(*given)))
    for _ in range(10):
        x = step(x)
    assert not submitted
    pool_of(webgpu.name).release_idle()  # which destroys buffers that those launches use
    assert x.tolist() == [13] * 7
    assert len(submitted) == 1

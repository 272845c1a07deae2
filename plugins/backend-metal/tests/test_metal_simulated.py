"""Kernel text and runtime code, run on the host. Nothing here is a result from a Mac."""

import os
import subprocess
import sys

import numpy as np
import pytest

import loomgrad_metal
from loomgrad.backend import (
    Builder,
    Call,
    CompileError,
    DeviceError,
    Ops,
    UOp,
    dtypes,
    lanes,
    lower,
    scratch,
)
from loomgrad.extend import OutOfMemoryError
from loomgrad_conformance.runner import assert_conforms
from loomgrad_conformance.simulator import find_clang
from loomgrad_metal.compiler import MetalCompiler
from loomgrad_metal.renderer import MetalRenderer
from loomgrad_metal.simulator import Simulator
from loomgrad_metal.simulator.selectors import Object


class Gpu:
    """The backend's objects, over a stand-in of their own."""

    def __init__(self):
        simulator = Simulator()
        self.driver, self.target = simulator.driver, simulator.loomgrad_target(0)
        self.allocator = simulator.loomgrad_allocator(0)
        self.runtime = simulator.loomgrad_runtime(0)
        self.stand_in = self.runtime.queue.gpu

    def load(self, builder, edit=lambda text: text):
        program = lower(builder.finish(), self.target)
        text = edit(MetalRenderer().render(program))
        return self.runtime.load(MetalCompiler().compile(text), program.signature)

    def upload(self, array):
        handle = self.allocator.allocate(array.nbytes)
        self.allocator.copy_in(handle, array.view(np.uint8).data)
        return handle

    def download(self, handle, like):
        result = np.empty_like(like)
        self.allocator.copy_out(result.view(np.uint8).data, handle)
        return result


@pytest.fixture
def gpu():
    try:
        find_clang()
    except DeviceError as error:
        required = os.environ.get("LOOM_REQUIRE_ALL_BACKENDS") == "1"
        (pytest.fail if required else pytest.skip)(str(error))
    return Gpu()


ZERO = np.zeros(1, np.int32)


def adding():
    """Adds its scalar to its buffer."""
    memory, b = scratch(dtypes.int32, 1), Builder("add")
    b.write(memory, 0, b.read(memory, 0) + UOp.variable("n", 0, 999, dtypes.int32))
    return b


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_quick_suite_passes(gpu):
    assert_conforms("METAL", simulate=True, quick=True)


def test_a_gpu_with_no_simd_groups(gpu):
    patterns = ["runtime/barrier", "runtime/long_loop"]
    report = assert_conforms("METAL:1", simulate=True, patterns=patterns)
    assert len(report.having("passed")) == 2 and not report.subject.matrix_units


def test_launches_are_batched_and_never_fill_the_queue(gpu):
    add, total = gpu.load(adding()), gpu.upload(ZERO)
    for _ in range(3200):
        gpu.runtime.launch(add, [total], [2])
    assert gpu.download(total, ZERO) == 6400
    assert gpu.stand_in.queue.commits == 100


def test_the_host_waits_only_for_the_batches_that_use_a_buffer(gpu):
    add, busy, copy = gpu.load(adding()), gpu.upload(ZERO), gpu.upload(ZERO)
    gpu.runtime.launch(add, [busy], [5])
    gpu.allocator.copy(copy, busy, 4)
    gpu.runtime.launch(add, [busy], [1])
    assert gpu.download(gpu.upload(ZERO + 3), ZERO) == 3
    assert gpu.stand_in.queue.commits == 0
    gpu.allocator.copy_in(busy, (ZERO + 9).view(np.uint8).data)
    assert (gpu.download(copy, ZERO), gpu.download(busy, ZERO)) == (5, 9)


def test_a_copy_that_is_not_of_whole_words(gpu):
    data = np.arange(1, 9, dtype=np.uint8)
    target = gpu.upload(data * 0)
    gpu.allocator.copy(target, gpu.upload(data), 5)
    assert gpu.download(target, data).tolist() == [1, 2, 3, 4, 5, 0, 0, 0]


def test_a_replay_is_committed_at_once(gpu):
    add, first, second = gpu.load(adding()), gpu.upload(ZERO), gpu.upload(ZERO)
    graph = gpu.runtime.graph([Call(add, (0,), (0,)), Call(add, (0,), (1,))])
    graph.replay({0: first}, {0: 1, 1: 2})
    graph.replay({0: second}, {1: 10})
    assert gpu.stand_in.queue.commits == 2
    assert (gpu.download(first, ZERO), gpu.download(second, ZERO)) == (3, 11)


def summing(count):
    (output, *inputs), b = (scratch(dtypes.float32, 1, i) for i in range(count)), Builder("sum")
    types = dtypes.index, dtypes.float32, dtypes.float16, dtypes.bfloat16, dtypes.int8
    scalars = [UOp.variable("int x;", -9, 9, dtype).cast(dtypes.float32) for dtype in types]
    b.write(output, 0, sum([*scalars, *(b.read(each, 0) for each in inputs)]))
    return b


def test_all_scalars_share_the_last_of_31_slots(gpu):
    one = np.ones(1, np.float32)
    buffers = [gpu.upload(one) for _ in range(gpu.target.max_buffers)]
    gpu.runtime.launch(gpu.load(summing(30)), buffers, [-3, 0.5, 0.25, 0.125, -7])
    assert gpu.download(buffers[0], one) == 29 - 10 + 0.875
    with pytest.raises(CompileError, match="needs 32 buffer arguments, but Metal has 31"):
        gpu.load(summing(31))


@pytest.mark.parametrize(
    ("dtype", "count"),
    [(dtypes.bool, 1), (dtypes.int8, 1), (dtypes.bfloat16, 3), (dtypes.uint64, 2)],
    ids=str,
)
def test_threads_exchange_any_value(gpu, dtype, count):
    x = (np.arange(64 * count) * 3**25 % 7**20 * (np.arange(64 * count) % 3)).astype(dtype.numpy)
    memory, b = scratch(dtype, x.size), Builder("exchange", 1, 64)
    position = b.thread * count + lanes(count)
    b.write(memory, position, b.effect(Ops.SUBGROUP_XOR, dtype, b.read(memory, position), arg=5))
    gpu.runtime.launch(gpu.load(b), [handle := gpu.upload(x)], [])
    assert gpu.download(handle, x).tobytes() == x.reshape(64, count)[np.arange(64) ^ 5].tobytes()


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("missing();", r"(?s)could not compile add.*:9:.*undeclared identifier 'missing'"),
        ("double x;", "poisoned"),
        ("if constexpr (true) {}", "before C\\+\\+17"),
        ("long x = 1ll;", "long long"),
        ("threadgroup int* p = global1000;", "cannot initialize"),
    ],
)
def test_what_metal_would_refuse_does_not_compile(gpu, statement, cause):
    with pytest.raises(CompileError, match=cause):
        gpu.load(adding(), lambda text: text.replace("]]) {\n", f"]]) {{\n{statement}\n"))


def test_a_failed_batch_is_reported_once(gpu):
    stray = gpu.load(adding(), lambda text: text.replace("]]) {\n", "]]) { global1000[1] = 0;\n"))
    gpu.runtime.launch(stray, [gpu.upload(ZERO)], [1])
    with pytest.raises(DeviceError, match=r"Metal reports: .*outside its buffer"):
        gpu.runtime.synchronize()
    gpu.runtime.synchronize()


def fail_the_open_batch(gpu, error):
    def abort():
        raise error

    gpu.runtime.queue._commands.work.insert(0, abort)
    gpu.runtime.queue.commit()


def moving():
    """Copies its second buffer to its first."""
    b = Builder("move")
    b.write(scratch(dtypes.int32, 1), 0, b.read(scratch(dtypes.int32, 1, 1), 0))
    return b


def test_what_a_failed_batch_wrote_is_never_read(gpu):
    move, add = gpu.load(moving()), gpu.load(adding())
    source, earlier, written, derived, copied, spare = (gpu.upload(ZERO + n) for n in range(1, 7))
    gpu.runtime.launch(move, [earlier, source], [])
    gpu.runtime.queue.commit()
    gpu.runtime.launch(move, [written, source], [])
    fail_the_open_batch(gpu, DeviceError("a page fault"))
    gpu.runtime.launch(move, [derived, written], [])
    gpu.allocator.copy(copied, derived, 4)
    for lost in (written, derived, copied) * 2:
        for use, *arguments in (
            (gpu.download, lost, ZERO),
            (gpu.runtime.launch, move, [spare, lost], []),
            (gpu.runtime.launch, add, [lost], [1]),
            (gpu.allocator.copy, spare, lost, 4),
            (gpu.allocator.copy, spare, lost, 3),
        ):
            with pytest.raises(DeviceError, match=r"a page fault.*are lost"):
                use(*arguments)
    gpu.runtime.synchronize()
    gpu.runtime.launch(add, [spare], [10])
    assert [gpu.download(each, ZERO) for each in (source, earlier, spare)] == [1, 1, 16]


def test_a_failure_that_a_full_queue_finds_stops_the_next_use(gpu):
    add, total = gpu.load(adding()), gpu.upload(ZERO)
    gpu.runtime.launch(add, [total], [1])
    fail_the_open_batch(gpu, DeviceError("a timeout"))
    with pytest.raises(DeviceError, match="a timeout"):
        for _ in range(3200):
            gpu.runtime.launch(add, [total], [1])
    with pytest.raises(DeviceError, match="a timeout"):
        gpu.download(total, ZERO)


def test_lost_memory_serves_again_with_new_contents(gpu):
    move, source = gpu.load(moving()), gpu.upload(ZERO + 7)
    lost = uploaded, copied, reused = [gpu.upload(ZERO) for _ in range(3)]
    for each in lost:
        gpu.runtime.launch(move, [each, source], [])
    fail_the_open_batch(gpu, DeviceError("a page fault"))
    gpu.allocator.copy_in(uploaded, (ZERO + 7).view(np.uint8).data)
    gpu.allocator.copy(copied, source, 4)
    gpu.allocator.reuse(reused)
    gpu.runtime.launch(move, [reused, source], [])
    assert [gpu.download(each, ZERO) for each in lost] == [7, 7, 7]


def test_a_batch_that_runs_out_of_memory_has_the_cache_freed(gpu):
    gpu.runtime.launch(gpu.load(adding()), [total := gpu.upload(ZERO)], [1])
    fail_the_open_batch(gpu, MemoryError("Insufficient Memory"))
    with pytest.raises(OutOfMemoryError, match="Insufficient Memory"):
        gpu.download(total, ZERO)
    with pytest.raises(MemoryError, match="a command buffer ran out"):
        gpu.allocator.allocate(4)
    assert gpu.download(gpu.upload(ZERO + 2), ZERO) == 2


def test_tensors_keep_within_the_working_set(gpu):
    script = """if True:
        import pytest
        from loomgrad import Device, Tensor
        from loomgrad.extend import OutOfMemoryError, simulate
        simulate("METAL")
        Device["METAL"].runtime.queue.gpu.recommendedMaxWorkingSetSize = lambda: 10_000
        for count in (1000, 1500, 2000):  # each fits only once the cache has let go of the last
            assert Tensor(bytes([1] * 4 * count), "METAL").tolist() == [1] * 4 * count
        kept = Tensor(bytes(6000), "METAL").realize()
        with pytest.raises(OutOfMemoryError, match="working set is limited to 10,000 bytes"):
            Tensor(bytes(6000), "METAL").realize()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("dtype", [dtypes.int32, dtypes.uint32, dtypes.int64], ids=str)
def test_the_compiler_never_sees_what_feeds_a_remainder(gpu, dtype):
    x = (np.arange(-32, 32) * 33_554_393).astype(dtype.numpy)
    memory, b, texts = scratch(dtype, 64), Builder("remainders", 1, 64), []
    value, index = b.read(memory, b.thread), (b.thread * 100_003 // 65536 % 7).cast(dtype)
    b.write(memory, b.thread, (value >> 16).alu(Ops.MOD, value.const_like(6)) + index)
    function = gpu.load(b, lambda text: texts.append(text) or text)
    assert "%" not in texts[0] and texts[0].count("remainder_of<") == 2
    assert "volatile T hidden = a;" in MetalCompiler().header
    gpu.runtime.launch(function, [handle := gpu.upload(x)], [])
    expected = np.fmod(x >> 16, 6) + np.arange(64) * 100_003 // 65536 % 7
    assert gpu.download(handle, x).tolist() == expected.tolist()


def test_too_many_threads_for_a_pipeline(gpu):
    b = Builder("wide", 1, 64)
    b.write(scratch(dtypes.int32, 64), b.thread, b.thread.cast(dtypes.int32))
    with pytest.raises(DeviceError, match="needs 64 threads, but Metal allows 32"):
        gpu.load(b, lambda text: text.replace("threadgroup(64)", "threadgroup(32)"))


def test_exhaustion_is_a_memory_error(gpu):
    with pytest.raises(MemoryError):
        gpu.allocator.allocate(1 << 70)
    gpu.stand_in.newBufferWithLength_options_ = lambda *_: None
    with pytest.raises(MemoryError):
        gpu.allocator.allocate(8)


def test_use_after_fork(gpu):
    gpu.driver.forks.is_forked = True
    for use in (gpu.runtime.synchronize, gpu.driver.devices, lambda: gpu.upload(ZERO)):
        with pytest.raises(DeviceError, match=r"forked.*'spawn'"):
            use()


def test_ctrl_c_during_a_commit_loses_nothing(gpu):
    add, total = gpu.load(adding()), gpu.upload(ZERO)
    gpu.runtime.launch(add, [total], [5])
    commands = gpu.runtime.queue._commands

    def interrupted(commit=commands.commit):
        commit()
        raise KeyboardInterrupt

    commands.commit = interrupted
    with pytest.raises(KeyboardInterrupt):
        gpu.runtime.synchronize()
    assert gpu.download(total, ZERO) == 5


def test_the_stand_in_holds_calls_to_pyobjcs_selectors(gpu):
    with pytest.raises(DeviceError, match="there is no selector setBuffer:atIndex:"):
        type("Misspelt", (Object,), {"setBuffer_atIndex_": lambda *_: None})
    with pytest.raises(DeviceError, match="takes 2 arguments"):
        gpu.stand_in.newBufferWithLength_options_(8)
    with pytest.raises(DeviceError, match=r"takes a Q, not 8\.0"):
        gpu.stand_in.newBufferWithLength_options_(8.0, 0)
    with pytest.raises(DeviceError, match="leaks outside an autorelease pool"):
        gpu.stand_in.queue.commandBuffer()


@pytest.mark.skipif(sys.platform == "darwin", reason="this is a Mac")
def test_other_systems_are_told_why():
    with pytest.raises(DeviceError, match="Metal needs macOS"):
        loomgrad_metal.loomgrad_devices()

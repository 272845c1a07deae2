"""On whichever OpenCL device is first. In CI that is PoCL."""

import os
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from loomgrad import Context, Tensor, TinyJit, dtypes
from loomgrad.backend import (
    Builder,
    CompileError,
    DeviceError,
    Ops,
    Signature,
    lanes,
    lower,
    scratch,
)
from loomgrad.extend import Built, Compiled, clear_caches, collect_events
from loomgrad_conformance.direct import allocated, check_function, contents
from loomgrad_conformance.runner import assert_conforms
from loomgrad_opencl import allocator, probes, shuffles
from loomgrad_opencl.allocator import OpenCLAllocator
from loomgrad_opencl.queue import Queue
from loomgrad_opencl.renderer import OpenCLRenderer
from loomgrad_opencl.runtime import OpenCLRuntime

pytestmark = pytest.mark.usefixtures("opencl")

# PoCL needs 13 minutes for the whole quick suite. These try each dtype's syntax and each template.
SAMPLE = """
    runtime/[!g] runtime/group runtime/gated gates/*/global/float16 gates/*/local/int64
    dtypes/storage/float16 dtypes/storage/bool dtypes/constants/float16
    dtypes/constants/int64 dtypes/constants/float64 dtypes/arguments/float16 dtypes/arguments/bool
    dtypes/arguments/int8 dtypes/casts/float16 dtypes/bitcasts/float16 dtypes/last-bit/float16
    dtypes/comparisons/int64 ops/exp/range ops/erf/ ops/pow/edges ops/remainders ops/round/edges
    ops/where/edges ops/sort/edges ops/gather/outside map/padded/ map/transposed-aligned
    map/integers/ map/bundle scatter/sum scan/rows symbolic/matmul-k sum/rows-long argmax/columns/
    softmax/rows-short matmul/nt-37x53x29 attention/causal/ cholesky_and_solve fft/rows
    sizes/sum-rows key_value_cache perceptron/forward
""".split()
IMAGE_SAMPLE = """
    matmul/nn-19x35x67 matmul/tn-37x53x29 matmul/nn-64x64x64 matmul/in-place-ragged matmul/padded
    matmul/sliced matvec/left-3x4099 conv/depthwise conv/1x1/ sizes/scores writes/from_own_product
""".split()


@pytest.mark.extended
def test_conforms():
    assert_conforms("CL", quick=True, patterns=SAMPLE)


@pytest.mark.extended
def test_conforms_through_images(monkeypatch):
    monkeypatch.setenv("LOOM_IMAGE", "1")
    assert_conforms("CL", quick=True, patterns=IMAGE_SAMPLE)


def whole(*shape):
    return np.random.default_rng(0).integers(-4, 5, shape).astype(np.float32)


def signatures_in(events):
    return [
        each.signature for event in events if isinstance(event, Built) for each in event.sources
    ]


def image(dtype, size, slot):
    memory = scratch(dtype, size, slot)
    return memory.replace(arg=memory.arg._replace(kind="image"))


@pytest.fixture
def queue(opencl):
    """One that the test may ruin."""
    return Queue(opencl.runtime.queue.device)


def test_the_disk_cache_holds_binaries_that_need_no_compiler(opencl, monkeypatch, tmp_path):
    built, build = [], opencl.runtime.queue.build
    monkeypatch.setattr(opencl.runtime.queue, "build", lambda *a: built.append(a[0]) or build(*a))
    with Context(CACHE_DIR=tmp_path), collect_events() as events:
        for _ in range(2):
            clear_caches()
            assert (Tensor([1.0, 2.0]) * 7).tolist() == [7, 14]
    assert len([event for event in events if isinstance(event, Compiled)]) == 2
    text, binary, again = built
    assert "__kernel" in text and isinstance(binary, bytes) and binary == again != text.encode()


def test_bad_text_and_bad_binaries_are_compile_errors(opencl):
    with pytest.raises(CompileError, match="undeclared_name"):
        opencl.compiler.compile("__kernel void f() { undeclared_name++; }")
    with pytest.raises(DeviceError):
        opencl.runtime.load(b"not a binary" * 10, Signature("f", (), (), frozenset()))


def test_a_recording_reads_new_operands_through_images():
    a, b = whole(2, 12, 12)
    product = TinyJit(lambda x, y: ((x @ y) @ y).realize())
    clear_caches()
    with Context(IMAGE=1), collect_events() as events:
        for scale in range(1, 5):
            got = product(Tensor(a * scale), Tensor(b)).numpy()
            np.testing.assert_array_equal(got, a * scale @ b @ b)
    kinds = {tuple(each.arg.kind for each in one.buffers) for one in signatures_in(events)}
    assert {tuple(sorted(each)) for each in kinds} == {("buffer", "image", "image")}


@pytest.mark.parametrize("dtype", [dtypes.bool, dtypes.int8, dtypes.float16, dtypes.float32])
def test_an_image_gives_the_bits_of_its_buffer_and_heeds_gates(dtype):
    values = np.random.default_rng(0).integers(0, 256, 37 * dtype.itemsize, np.uint8)
    values[:8] = 1, 0, 0, 0, 1, 0x7C, 0x80, 0x7F  # subnormals, and signalling NaNs
    values = values % 2 == 1 if dtype is dtypes.bool else values.view(dtype.numpy)
    bits = {2: dtypes.uint16, 4: dtypes.uint32}.get(dtype.itemsize, dtype)
    output, source = scratch(bits, 104), image(dtype, 37, 1)
    b = Builder("texels", 1, 8)
    far = (b.thread >= 4).where(b.thread + (1 << 26), b.thread)
    vector = b.read(source, far * 8 + lanes(8), b.thread < 4)
    b.write(output, b.thread * 8 + lanes(8), vector.bitcast(bits))
    place = b.thread * 5 + lanes(5)
    b.write(output, 64 + place, b.read(source, place, place < 37).bitcast(bits))
    expected = np.zeros(104, bits.numpy)
    expected[:32], expected[64:101] = values[:32].view(bits.numpy), values.view(bits.numpy)
    check_function(b, {source: values}, output, expected)


def test_views_are_kept_and_go_with_their_buffer(queue, monkeypatch):
    monkeypatch.setattr(allocator, "_MOST_PARTS", 2)
    memory = OpenCLAllocator(queue)
    handle = memory.allocate(4096)
    first, view = memory.part(handle, 1024, 3), handle.image(queue, 2)
    assert first is memory.part(handle, 1024, 3) and view is handle.image(queue, 2)
    assert (first.buffer.size, view.width) == (16, 512)
    others = [memory.part(handle, offset, 100) for offset in (2048, 3072)]
    assert first is not memory.part(handle, 1024, 3)
    memory.copy_in(first, memoryview(b"abc"))  # one that is no longer kept still works
    memory.copy_out(data := memoryview(bytearray(1027)), handle)
    assert data[1024:] == b"abc"
    memory.free(handle)
    for released in (view, others[1].buffer, handle.buffer):
        with pytest.raises(cl.LogicError, match="double-unref"):
            released.release()


class Changed:
    """A device with other limits."""

    def __init__(self, device, **limits):
        vars(self).update(limits, _device=device)

    def __getattr__(self, name):
        return getattr(self._device, name)


def test_an_image_is_no_longer_than_the_device_allows(queue):
    queue.device = Changed(queue.device, image_max_buffer_size=100)
    assert OpenCLAllocator(queue).allocate(4096).image(queue, 4).width == 100


def test_lack_of_memory_is_a_memory_error_and_does_no_harm(queue):
    memory = OpenCLAllocator(queue)
    with pytest.raises(MemoryError, match="largest buffer"):
        memory.allocate(1 << 60)
    queue.device = Changed(queue.device, global_mem_size=1 << 20)
    first = memory.allocate(3 << 18)
    with pytest.raises(MemoryError, match="1,048,576 bytes"):
        memory.allocate(3 << 18)
    memory.free(first)
    assert memory.allocate(3 << 18).nbytes == 3 << 18


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        ("MEM_OBJECT_ALLOCATION_FAILURE", MemoryError),
        ("OUT_OF_RESOURCES", MemoryError),
        ("INVALID_CONTEXT", DeviceError),
    ],
)
def test_a_driver_may_refuse_memory_only_when_it_is_first_used(queue, monkeypatch, status, kind):
    def refuse(*_):
        code = getattr(cl.status_code, status)
        raise cl.RuntimeError(cl._cl._ErrorRecord("", code, "clEnqueueMigrateMemObjects"))

    with monkeypatch.context() as patch, pytest.raises(kind, match=status) as caught:
        patch.setattr(cl, "enqueue_migrate_mem_objects", refuse)
        OpenCLAllocator(queue).allocate(16)
    assert caught.type is kind
    assert OpenCLAllocator(queue).allocate(16).nbytes == 16


def test_the_mock_gpus_have_only_attributes_that_a_real_device_has(queue, mock_gpu):
    assert [name for name in vars(mock_gpu("amd")) if not hasattr(type(queue.device), name)] == []


@pytest.mark.parametrize("status", ["OUT_OF_RESOURCES", "MEM_OBJECT_ALLOCATION_FAILURE"])
def test_nothing_can_be_read_after_a_command_has_failed(queue, status):
    memory, data = OpenCLAllocator(queue), memoryview(bytearray(16))
    handle = memory.allocate(16)
    queue.track(failed := cl.UserEvent(queue.context))
    failed.set_status(getattr(cl.status_code, status))
    memory.copy_in(handle, memoryview(b"x" * 16))  # a later command that succeeds hides nothing
    for use in [lambda: memory.copy_out(data, handle)] * 2 + [OpenCLRuntime(queue).synchronize]:
        with pytest.raises(DeviceError, match=f"failed with {status}.*are lost") as caught:
            use()
        assert isinstance(caught.value, MemoryError) == status.startswith("MEM")
    assert not any(data)


def test_a_queue_that_nothing_waits_for_stays_bounded(queue, monkeypatch):
    monkeypatch.setattr("loomgrad_opencl.queue._MOST_PENDING", 32)
    memory = OpenCLAllocator(queue)
    a, b = memory.allocate(16), memory.allocate(16)
    for _ in range(200):
        memory.copy(a, b, 16)
    assert len(queue._pending) <= 48


def test_a_forked_child_is_told_to_spawn(opencl):
    with allocated(values := whole(4)) as handle:
        if not (child := os.fork()):
            try:
                contents(handle, values)
            except DeviceError as error:
                os._exit(0 if "spawn" in str(error) else 1)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        np.testing.assert_array_equal(contents(handle, values), values)


def test_a_kernel_with_too_many_registers_runs_with_fewer_threads(opencl, monkeypatch):
    ask, a = cl.Kernel.get_work_group_info, whole(64, 8)
    monkeypatch.setattr(cl.Kernel, "get_work_group_info", lambda *given: min(ask(*given), 64))
    monkeypatch.setattr("loomgrad_opencl.runtime.is_nvidia", lambda device: False)
    clear_caches()
    with collect_events() as events:
        np.testing.assert_array_equal((Tensor(a) @ Tensor(a.T.copy())).numpy(), a @ a.T)
    clear_caches()
    refused, taken = (each.threads for each in signatures_in(events))
    assert refused > 64 >= taken


@pytest.mark.parametrize(
    ("body", "size"),
    [("return x ^ (mask & 7);", 8), ("return x ^ mask;", 16), ("return x;", 1), ("no such;", 1)],
)
def test_subgroups_are_as_wide_as_the_probe_finds(opencl, monkeypatch, body, size):
    """The probe exchanges threads' numbers, so these stand in for shuffles."""
    monkeypatch.setitem(shuffles.SHUFFLES, "mock", shuffles.Shuffle((), 16, body))
    monkeypatch.setattr(probes, "shuffles_of", lambda device: ["mock"])
    target = probes.target_of(opencl.runtime.queue)
    assert (target.subgroup_size, target.shuffle) == (size, "mock" if size > 1 else None)


@pytest.mark.parametrize("heeds_offset", [False, True])
def test_memory_is_divided_only_if_an_image_of_a_part_is_right(queue, monkeypatch, heeds_offset):
    def part(whole, offset, nbytes):
        """PoCL makes no image of a sub-buffer, so this is a copy."""
        copy, start = OpenCLAllocator(queue).allocate(nbytes), offset * heeds_offset
        cl.enqueue_copy(queue.commands, copy.buffer, whole.buffer, byte_count=16, src_offset=start)
        return copy

    monkeypatch.setattr(allocator.Memory, "part", part)
    assert probes.target_of(queue).divisible_memory == heeds_offset


def test_rough_quotients_and_roots_are_refined(opencl, monkeypatch):
    """As on a mobile GPU, whose own are made 2 ulp too large here."""

    class Rough(OpenCLRenderer):
        def prelude(self, program):
            text = super().prelude(program)
            assert "= a / b;" in text and "= sqrt(x);" in text
            return text.replace("a / b;", "a / b * 1.0000002f;").replace(
                "sqrt(x);", "sqrt(x) * 1.0000002f;"
            )

    mobile = replace(opencl.target, exact_division=False, has_fma=False)
    monkeypatch.setattr(opencl, "renderer", Rough(mobile))
    x = np.r_[0, np.inf, np.nan, 1:254].astype(np.float32)
    output, source = scratch(dtypes.float32, 3 * 256), scratch(dtypes.float32, 256, 1)
    b = Builder("dividing", 256, 1)
    mine = b.read(source, b.group)
    results = mine * 7 / mine, (mine * mine).alu(Ops.SQRT), mine.const_like(0) / mine
    for row, result in enumerate(results):
        b.write(output, row * 256 + b.group, result)
    with np.errstate(invalid="ignore"):
        check_function(b, {source: x}, output, np.r_[x * 7 / x, x, 0 / x])


@pytest.mark.parametrize("stores_first", [False, True])
def test_a_barrier_orders_global_memory_only_where_that_matters(opencl, stores_first):
    output, b = scratch(dtypes.int32, 8), Builder("fenced", 1, 4)
    with b.loop(2) as turn:
        b.barrier()
        if stores_first:  # than the next turn's barrier
            b.write(output, turn * 4 + b.thread, b.thread.cast(dtypes.int32))
    b.write(output, b.thread, b.thread.cast(dtypes.int32))
    text = opencl.renderer.render(lower(b.finish(), opencl.target))
    assert ("CLK_GLOBAL_MEM_FENCE" in text) == stores_first

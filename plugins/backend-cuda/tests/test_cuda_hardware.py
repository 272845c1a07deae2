"""What only a real GPU can show."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda.bindings import driver as cu

from loomgrad import Tensor, TinyJit, Variable, dtypes, ops
from loomgrad.errors import OutOfMemoryError
from loomgrad.helpers import Context
from loomgrad.plugin.events import Built
from loomgrad.plugin.trace import collect_events
from loomgrad.runtime import Buffer, compile
from loomgrad_cuda import driver
from loomgrad_cuda.allocator import CUDAAllocator

pytestmark = pytest.mark.usefixtures("gpu")


def small_integers(shape, seed=0):
    """Their products and sums are exact, so every device must give the same bits."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(np.float32)


def on(device, array, dtype=dtypes.float32):
    return Tensor(array.astype(dtype.numpy), device=device).realize()


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_products_are_exact(gpu, product, dtype):
    shapes, compute = product
    arrays = [small_integers(shape, seed) for seed, shape in enumerate(shapes)]
    with collect_events() as events:
        results = compute(*(on("CUDA", array, dtype) for array in arrays))
    expected = compute(*(on("CPU", array, dtype) for array in arrays))
    for ours, theirs in zip(results, expected, strict=True):
        np.testing.assert_array_equal(ours.float().numpy(), theirs.float().numpy())
    templates = [event.template for event in events if isinstance(event, Built)]
    assert any("wgmma" in name for name in templates) == (gpu.target.arch == "sm_90a")


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_attention_is_within_its_rounding(gpu, attention, dtype):
    shapes, compute = attention
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(shape).astype(dtype.numpy) for shape in shapes]
    with collect_events() as events:
        results = compute(*(on("CUDA", array, dtype) for array in arrays))
    expected = compute(*(on("CPU", array) for array in arrays))
    step = 2.0**-dtype.mantissa_bits  # weights and results are each rounded by half of this
    np.testing.assert_allclose(results[0].float().numpy(), expected[0].numpy(), step, step)
    for ours, theirs in zip(results[1:], expected[1:], strict=True):
        scale = theirs.abs().max().item()  # a gradient's terms cancel, and its roundings do not
        np.testing.assert_allclose(ours.float().numpy(), theirs.numpy(), step, step * scale)
    templates = {event.template for event in events if isinstance(event, Built)}
    forward = "wgmma flash attention"
    wanted = {forward, f"{forward} backward"} if results[1:] else {forward}
    assert (wanted <= templates) == (gpu.target.arch == "sm_90a")


def test_a_graph_follows_new_buffers():
    @TinyJit
    def step(a, b):
        return ((a @ b).clamp(-2, 2).realize() @ b).realize()

    kept = []  # so that every call has new addresses
    for seed in range(6):
        a, b = small_integers((96, 32), seed), small_integers((32, 32), seed + 9)
        inputs = on("CUDA", a, dtypes.half), on("CUDA", b, dtypes.half)
        kept.append((inputs, step(*inputs), np.clip(a @ b, -2, 2) @ b))
    for _, result, expected in kept:
        np.testing.assert_array_equal(result.numpy(), expected)


def test_a_graph_follows_new_scalars():
    @TinyJit
    def step(x, count):
        return ((x + 1).realize()[:count].sum()).realize()

    array = small_integers(50)
    x = on("CUDA", array)
    for count in (3, 9, 20, 20, 50, 1):
        assert step(x, Variable("count", 1, 50).bind(count)).item() == (array[:count] + 1).sum()


def test_a_long_graph_follows_both_in_all_its_segments():
    @TinyJit
    def step(x, count):
        y = x
        for _ in range(40):
            y = (y.flip(0) + x[:count].sum()).realize()
        return y

    kept = []
    for seed, count in enumerate((3, 9, 2000, 2000, 1, 77)):
        array = small_integers(1 << 20, seed)
        x = on("CUDA", array)
        kept.append((x, step(x, Variable("count", 1, 2000).bind(count)), array, count))
    for _, result, array, count in kept:
        np.testing.assert_array_equal(result.numpy(), array + 40 * array[:count].sum())


def test_a_peer_copy_keeps_its_place_in_both_streams(gpu):
    """The peer is a second stream on the same GPU."""
    array, peer = small_integers(1 << 24), CUDAAllocator(driver.Context(0))
    source, target = gpu.allocator.allocate(array.nbytes), peer.allocate(array.nbytes)
    gpu.allocator.copy_in(source, array.data.cast("B"))
    assert peer.copy_from_peer(target, gpu.allocator, source, array.nbytes)
    gpu.allocator.copy_in(source, memoryview(bytes(array.nbytes)))
    copied = np.empty_like(array)
    peer.copy_out(copied.data.cast("B"), target)
    gpu.allocator.free(source)
    peer.free(target)
    np.testing.assert_array_equal(copied, array)


@pytest.fixture(params=["non-blocking", "default"])
def their_stream(gpu, request):
    """A raw handle, as another library gives it, with the GPU's context current."""
    with gpu.runtime.context:
        stream = driver.check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        yield int(stream) if request.param == "non-blocking" else 0
        driver.check(cu.cuStreamDestroy(stream))


def test_a_run_keeps_its_place_in_another_librarys_stream(gpu, their_stream):
    array = small_integers(1 << 26)
    tail = array[-1024:]  # the kernel writes these last, so a copy that does not wait misses them
    x = ops.parameter(0, array.shape, dtypes.float32, "CUDA")
    square = compile(x * x, [x])
    source, late = Buffer.from_array("CUDA", array), Buffer.from_array("CUDA", array * 0 + 5)
    copied = Buffer.from_array("CUDA", tail * 0 - 1)
    square.run([late])  # the next run reuses its output's memory, and so starts at once
    gpu.synchronize()

    for _ in range(200):  # the real input comes long after the run is queued
        driver.check(cu.cuMemsetD8Async(late.handle, 0, array.nbytes, their_stream))
    driver.check(cu.cuMemcpyDtoDAsync(late.handle, source.handle, array.nbytes, their_stream))
    (result,) = square.run([late], stream=their_stream)
    end = result.handle + array.nbytes - tail.nbytes
    driver.check(cu.cuMemcpyDtoDAsync(copied.handle, end, tail.nbytes, their_stream))
    driver.check(cu.cuStreamSynchronize(their_stream))

    np.testing.assert_array_equal(copied.to_array(tail.shape, tail.dtype), tail * tail)
    np.testing.assert_array_equal(result.to_array(array.shape, array.dtype), array * array)


def test_work_goes_on_after_memory_runs_out():
    held = []
    with Context(MAX_BUFFER_SIZE=0), pytest.raises(OutOfMemoryError, match=r"1,073,741,824 bytes"):
        for _ in range(4096):
            held.append(Tensor.ones(1 << 28, device="CUDA").contiguous().realize())
    held.clear()
    assert Tensor.ones(3 << 27, device="CUDA").contiguous().realize()[-1].item() == 1


@pytest.mark.parametrize("size", [1, 1000, (4 << 20) + 1, 19 << 20])
def test_copies_of_any_size_keep_their_bytes(size):
    arrays = [np.random.default_rng(seed).integers(0, 256, size, np.uint8) for seed in range(4)]
    for array, tensor in [(array, on("CUDA", array, dtypes.uint8)) for array in arrays]:
        np.testing.assert_array_equal(tensor.numpy(), array)


def test_any_thread_can_compute():
    def total(seed):
        return (on("CUDA", small_integers(5000, seed)) * 2).sum().item()

    with ThreadPoolExecutor(4) as threads:
        totals = list(threads.map(total, range(16)))
    assert totals == [2 * small_integers(5000, seed).sum() for seed in range(16)]


def test_timing_waits_for_the_work(gpu):
    x = on("CUDA", small_integers(1 << 20))
    assert gpu.runtime.time((x + 1).realize) > 0


def test_memory_is_shared_with_pytorch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    theirs = torch.arange(1000.0, device="cuda")
    ours = Tensor.from_dlpack(theirs)
    theirs += 1
    doubled = torch.from_dlpack(ours * 2)
    assert ours.device == "CUDA"
    assert doubled.is_cuda and torch.equal(doubled, theirs * 2)

    odd = Tensor.from_dlpack(theirs[1::2])  # it starts between two aligned addresses
    odd += 10
    assert theirs[:4].tolist() == [1, 12, 3, 14]

    ours = Tensor([1.0, 2.0], "CUDA")
    theirs = torch.from_dlpack(ours)
    ours *= 2
    assert theirs.tolist() == [2, 4]
    theirs += 1
    assert ours.tolist() == [3, 5]


def test_a_forked_child_is_told_to_spawn():
    script = """if True:
        import os
        from loomgrad import Tensor
        Tensor([1.0], device="CUDA").realize()
        if os.fork():
            os.wait()
            print((Tensor([1.0], device="CUDA") + 1).item())
        else:
            Tensor([1.0], device="CUDA").realize()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "2.0\n" and "'spawn' start method" in done.stderr

"""Kernel text, run on the host. Nothing here is a result from a GPU."""

import numpy as np
import pytest

from loomgrad.backend import (
    Builder,
    DeviceError,
    Ops,
    Signature,
    UOp,
    dtypes,
    lanes,
    load,
    lower,
    scratch,
)
from loomgrad_conformance.runner import assert_conforms
from loomgrad_cuda.renderer import CUDARenderer
from loomgrad_cuda.simulator import simulator

pytestmark = pytest.mark.usefixtures("clang")
SIMULATOR = simulator()


def buffers_like(*arrays):
    by_numpy = {dtype.numpy: dtype for dtype in dtypes.all}
    return [scratch(by_numpy[array.dtype], array.size, i) for i, array in enumerate(arrays)]


def run_text(text, signature, arrays, scalars=()):
    """The first array, after the launch."""
    allocator, runtime = SIMULATOR.loomgrad_allocator(), SIMULATOR.loomgrad_runtime()
    blocks = [allocator.allocate(array.nbytes) for array in arrays]
    for block, array in zip(blocks, arrays, strict=True):
        allocator.copy_in(block, array.view(np.uint8).data)
    function = runtime.load(SIMULATOR.loomgrad_compiler().compile(text), signature)
    runtime.launch(function, blocks, scalars)
    result = np.empty_like(arrays[0])
    allocator.copy_out(result.view(np.uint8).data, blocks[0])
    return result


def run(builder, *arrays, scalars=()):
    program = lower(builder.finish(), SIMULATOR.target)
    return run_text(CUDARenderer().render(program), program.signature, arrays, scalars)


def mapped(function, x, result_type):
    result = np.zeros(x.size, result_type)
    target, source = buffers_like(result, x)
    b = Builder("map", x.size // 256, 64)
    position = (b.group * 64 + b.thread) * 4 + lanes(4)
    b.write(target, position, function(load(source, position)))
    return run(b, result, x)


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_quick_conformance_suite_passes():
    assert_conforms("CUDA", simulate=True, quick=True)


@pytest.mark.extended
@pytest.mark.timeout(600)
def test_the_wgmma_kernels_conform(monkeypatch):
    monkeypatch.setenv("LOOM_CUDA_SIMULATE", "sm_90a")
    report = assert_conforms("CUDA", simulate=True, quick=True, patterns=["float16"])
    assert {"wgmma GEMM", "wgmma flash attention"} <= set(report.templates)


def test_an_architecture_that_is_not_simulated(monkeypatch):
    monkeypatch.setenv("LOOM_CUDA_SIMULATE", "sm_100")
    with pytest.raises(DeviceError, match="expected sm_80 or sm_90a"):
        simulator()


@pytest.mark.parametrize(
    ("op", "exact"), [(Ops.TANH, np.tanh), (Ops.SIGMOID, lambda x: 1 / (1 + np.exp(-x)))]
)
def test_cheap_functions_are_good_to_a_few_ulp(op, exact):
    sizes = np.concatenate([np.geomspace(1e-30, 87, 30000), np.linspace(0, 4, 2764)])
    sizes = np.append(sizes, [np.inf, np.nan, 200, 3e38])
    x = np.concatenate([sizes, -sizes]).astype(np.float32)
    with np.errstate(over="ignore"):
        expected = exact(x.astype(np.float64)).astype(np.float32)
    got = mapped(lambda value: value.alu(op), x, np.float32)
    np.testing.assert_allclose(got, expected, rtol=3 * 2.0**-23)
    assert (np.signbit(got) == np.signbit(expected))[x == x].all()


@pytest.mark.parametrize("dtype", [dtypes.float16, dtypes.bfloat16], ids=str)
def test_narrow_floats_convert_as_numpy_does(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype.numpy)
    wide = mapped(lambda value: value.cast(dtypes.float32), every, np.float32)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(wide, every.astype(np.float32))
        ties = wide / 2 + np.roll(wide, 1) / 2
        x = np.concatenate([wide, ties, np.nextafter(ties, 0), wide * np.float32(1.0004)])
        expected = x.astype(dtype.numpy).astype(np.float32)
        got = mapped(lambda value: value.cast(dtype), x, dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("unit", SIMULATOR.target.matrix_units, ids=str)
def test_a_units_layouts_agree_with_the_instruction(unit):
    random = np.random.default_rng(0)
    a, b, c = (random.integers(-8, 8, s) for s in [(16, unit.k), (unit.k, 8), (16, 8)])

    def fragments(matrix, layout, dtype):
        return np.array([matrix[place] for thread in layout for place in thread], dtype.numpy)

    arrays = [
        fragments(c, unit.c_layout, unit.accumulator),
        fragments(a, unit.a_layout, unit.operand),
        fragments(b, unit.b_layout, unit.operand),
    ]
    builder, memories = Builder("product", 1, 32), buffers_like(*arrays)
    sums, left, right = (
        load(memory, builder.thread * (array.size // 32) + lanes(array.size // 32))
        for memory, array in zip(memories, arrays, strict=True)
    )
    total = builder.effect(Ops.MMA, unit.accumulator, left, right, sums, arg=unit)
    builder.write(memories[0], sums.src[1], total)
    expected = fragments(a @ b + c, unit.c_layout, unit.accumulator)
    np.testing.assert_array_equal(run(builder, *arrays), expected)


@pytest.mark.parametrize(
    ("dtype", "count"), [(np.int8, 1), (np.float16, 3), (np.float64, 1), (np.int64, 2)]
)
def test_threads_exchange_any_value(dtype, count):
    x = np.arange(-32, 64 * count - 32).astype(dtype)
    (memory,), b = buffers_like(x), Builder("exchange", 1, 64)
    position = b.thread * count + lanes(count)
    value = b.effect(Ops.SUBGROUP_XOR, memory.dtype, b.read(memory, position), arg=5)
    b.write(memory, position, value)
    np.testing.assert_array_equal(run(b, x), x.reshape(64, count)[np.arange(64) ^ 5].ravel())


def test_names_stay_text_and_scalars_keep_their_types():
    x = np.zeros(3, np.float64)
    (memory,), b = buffers_like(x), Builder('exp("); é')
    for slot, dtype in enumerate([dtypes.index, dtypes.float32, dtypes.float16]):
        b.write(memory, slot, UOp.variable("int x;", -9, 9, dtype).cast(dtypes.float64))
    assert run(b, x, scalars=[-3, 0.5, 1.25]).tolist() == [-3, 0.5, 1.25]


def run_body(body):
    """Two blocks of 64 threads, with 64 floats in `out` and in `local`."""
    text = f"""#include "kernel.cuh"
extern "C" __global__ void
loom_f(float* out) {{ float* local = (float*)shared_memory; int t = threadIdx.x;\n{body}\n}}"""
    out = np.zeros(64, np.float32)
    memories = tuple(buffers_like(out))
    return run_text(text, Signature("f", memories, (), frozenset(memories), 2, 64, 256), [out])


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("if (t < 32) __syncthreads();", "divergent barrier"),
        ("if (t < 32) __syncthreads();\nelse __syncthreads();", "different places"),
        ("if (t % 2) shuffle_word(0, 1);", "divergent barrier"),
        ("float v[4]; load_vector(v, out + 2, true);", "misaligned"),
        ("out[t + 1] = 1;", "outside its buffer"),
        ("local[t + 1] = 1;", "past the end of local memory"),
    ],
)
def test_faults_are_reported_and_the_next_launch_works(body, cause):
    with pytest.raises(DeviceError, match=cause):
        run_body(body)
    reversed_ids = run_body("local[t] = t; __syncthreads(); out[t] = local[63 - t];")
    np.testing.assert_array_equal(reversed_ids, np.arange(64)[::-1])


def test_a_missing_barrier_shows():
    assert np.isnan(run_body("local[t] = t; out[t] += local[0];")).any()

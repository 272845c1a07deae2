"""Custom kernels, `function`, and a tensor's schedule."""

import numpy as np
import pytest
from loomgrad.uop.ops import KernelInfo
from numpy.testing import assert_array_equal

from loomgrad import Context, GlobalCounters, Tensor, TinyJit, UOp, dtypes, function
from loomgrad.extend import Built, Copy, Launch, collect_events

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)


def multiply(out, a, b):
    i = UOp.range(out.shape[0], 0)
    return out[i].store(a[i] * b[i]).end(i).sink(arg=KernelInfo(name='a "name"; é'))


def matmul(out, a, b):
    i, j, k = (UOp.range(size, axis) for axis, size in enumerate((*out.shape, a.shape[1])))
    add = out[i, j].store(out[i, j] + a[i, k] * b[k, j]).end(k)
    return UOp.sink(out[i, j].store(0.0), add).end(i, j).sink()


def test_a_kernel_takes_views_and_lazy_values():
    out = Tensor.empty(3, 3).custom_kernel(Tensor(GRID) + 1, Tensor(GRID).T, fxn=matmul)[0]
    assert_array_equal((out * 2).numpy(), (GRID + 1) @ GRID.T * 2)


@pytest.mark.parametrize(
    ("statement", "threads"),
    [
        ("out[i, j].store(out[i, j] * 2 + step)", 12),
        ("out[j, i].store(out[j, i] * 2 + step)", 12),
        ("out[i, 0].store(out[i, 0] * 2 + step)", 3),
        ("out[i, j + 1].store(out[i, j] * 2 + 1)", 3),
        ("out[i + 1, j].store(out[i, j] * 2 + 1)", 4),
        ("out[i, j].store(out[j, i] * 2 + step)", 1),
        ("out[0, i + j].store(out[0, i + j] * 2 + step)", 1),
        ("out[i, j].store(out[i, j] * 2 + 1).end(i)", 4),
        ("out[out[i, j] % 5, j].store(out[i, j] * 2 + 1)", 4),
    ],
)
def test_only_independent_ranges_run_at_once(statement, threads):
    def kernel(out):
        i, j = UOp.range(3, 0), UOp.range(4, 1)
        names = {"out": out, "i": i, "j": j, "step": (i * 4 + j).cast(out.dtype)}
        return eval(statement, names).end(i, j).sink()

    def run():
        start = Tensor(np.arange(48, dtype=np.int32).reshape(6, 8), "PYTHON")
        return start.custom_kernel(fxn=kernel)[0].tolist()

    with Context(NOOPT=1):
        in_order = run()
    with collect_events() as events:
        assert run() == in_order
    built = [each.sources[0].signature for each in events if isinstance(each, Built)]
    assert [each.threads for each in built if each.name.startswith("custom")] == [threads]


def test_a_kernel_is_a_write_like_any_other():
    base = Tensor([1.0, 2.0, 3.0, 4.0])
    before = base * 1
    base[1:].custom_kernel(base[:-1], Tensor.full((3,), 10.0), fxn=multiply)
    assert (base.tolist(), before.tolist()) == ([1, 10, 20, 30], [1, 2, 3, 4])
    base.custom_kernel(base, base, fxn=multiply)
    assert base.tolist() == [1, 100, 400, 900]


def test_statements_run_in_order_and_see_earlier_stores():
    def running_sum(x):
        i = UOp.range(x.shape[0], 0)
        return x[i].store(x[i] + x[i - 1]).end(i).sink()

    assert Tensor([1, 2, 3, 4]).custom_kernel(fxn=running_sum)[0].tolist() == [1, 3, 6, 10]


def test_two_outputs_and_indices_from_data():
    def histogram(counts, last, x):
        i = UOp.range(x.shape[0], 0)
        return UOp.sink(counts[x[i]].store(counts[x[i]] + 1), last[x[i]].store(i)).end(i).sink()

    x = Tensor([2, 0, 2, -1, 3, 2**30])
    counts, last, _ = Tensor.zeros(3).custom_kernel(Tensor.full((3,), -1), x, fxn=histogram)
    assert (counts.tolist(), last.tolist()) == ([1, 0, 2], [1, -1, 2])


def test_narrow_floats_and_unused_tensors():
    half = Tensor([1.5, 2.0], dtype=dtypes.bfloat16)
    out = half.zeros_like().custom_kernel(half, half, half + 1, fxn=lambda *a: multiply(*a[:3]))[0]
    assert out.tolist() == [2.25, 4]


def test_gradients_and_the_jit():
    def gradient(g, call):
        _, a, b = map(Tensor, call.src[1:])
        return None, (Tensor(g) * b).uop, (Tensor(g) * a).uop

    @TinyJit
    def both(a, b):
        out = Tensor.empty(2).custom_kernel(a, b, fxn=multiply, grad_fxn=gradient)[0]
        return out, *out.sum().gradient(a, b)

    for n in range(4):
        found = both(Tensor([1.0, 2.0]), Tensor([n, 5.0]))
        assert [each.tolist() for each in found] == [[n, 10], [n, 5], [1, 2]]
    x = Tensor([1.0])
    with pytest.raises(RuntimeError, match="no gradient"):
        Tensor.empty(1).custom_kernel(x, x, fxn=multiply)[0].sum().gradient(x)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda a, b: None, TypeError, "sink"),
        (lambda a, b: a[0].store(b[0]), IndexError, "every axis"),
        (lambda a, b: a[0].store(a[0] + b[0, 0]), TypeError, "float32 and int32"),
        (lambda a, b: a[0].store(a), TypeError, "index its tensors"),
        (lambda a, b: UOp.sink(a[0].store(1), b[0, 0].store(a[0])), NotImplementedError, "two"),
    ],
)
def test_bad_kernels_are_explained(build, error, message):
    with pytest.raises(error, match=message):
        Tensor([1]).custom_kernel(Tensor(GRID), fxn=build)


@pytest.mark.parametrize("options", [{}, {"precompile": True, "precompile_backward": True}])
def test_a_function_keeps_its_values_and_gradients(options):
    weight, x = Tensor([2.0], requires_grad=True), Tensor([3.0], requires_grad=True)

    @function(allow_implicit=True, **options)
    def layer(x, *, shift):
        return x * weight + shift, "label"

    result, label = layer(layer(x, shift=1)[0], shift=0)
    result.sum().backward()
    assert (result.item(), label, x.grad.item(), weight.grad.item()) == (14, "label", 4, 13)


def test_a_schedule_lists_the_steps_and_runs_none():
    moved = (Tensor(GRID) + 1).to("CPU:1") * 2
    GlobalCounters.reset()
    assert [type(step) for step in moved.schedule()] == [Launch, Copy, Launch]
    assert GlobalCounters.kernel_count == 0
    assert_array_equal(moved.numpy(), (GRID + 1) * 2)
    assert (GlobalCounters.kernel_count, moved.schedule()) == (2, [])


def test_kernelize_stops_fusion():
    def kernels(mark):
        return len((mark(Tensor(GRID) + 1).T * 2).flip(0).sum(0).schedule())

    assert (kernels(Tensor.fuse), kernels(Tensor.kernelize)) == (1, 2)

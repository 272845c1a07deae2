"""`compile` and `Executable`, on raw buffers."""

import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose

from loomgrad import Device, GlobalCounters, Tensor, TinyJit, Variable, dtypes, ops
from loomgrad.errors import DeviceError
from loomgrad.extend import clear_caches
from loomgrad.runtime import Buffer, compile

A, B = np.random.default_rng(0).standard_normal((2, 40, 40), np.float32)
x, w = (ops.parameter(slot, (40, 40), dtypes.float32, "CPU") for slot in range(2))


def buffers(*arrays):
    return [Buffer.from_array("CPU", each) for each in arrays]


def read(buffer, shape=(40, 40)):
    return buffer.to_array(shape, np.dtype("float32"))


def test_a_graph_runs_without_importing_tensor(run_fresh):
    done = run_fresh(
        """
        import sys
        import numpy as np
        from loomgrad import dtypes, ops
        from loomgrad.runtime import Buffer, compile

        q, v = (ops.parameter(slot, (3, 2), dtypes.float32, "CPU") for slot in range(2))
        result = ops.scaled_dot_product_attention(q, q, v, is_causal=True)
        executable = compile([result, *ops.gradient(result, [v])], [q, v])
        arrays = np.zeros((3, 2), "float32"), np.float32([[0, 6], [6, 6], [0, 0]])
        for buffer in executable.run([Buffer.from_array("CPU", each) for each in arrays]):
            print((buffer.to_array((6,), np.dtype("float32")) * 6).round().astype(int))
        print([name for name in sys.modules if name.startswith("loomgrad.tensor")])
        """
    )
    assert done.stdout.splitlines() == ["[ 0 36 18 36 12 24]", "[11 11  5  5  2  2]", "[]"]


@pytest.mark.parametrize("is_resident", [False, True])
def test_donated_inputs_are_written_in_place_and_results_are_new(is_resident):
    executable = compile([ops.matmul(x, w), w, x], [x, w], donated={1: 0, 2: 1})
    executable, given = executable.resident() if is_resident else executable, buffers(A, B)
    first, second = executable.run(given), executable.run(given)
    assert first[1:] == given
    assert_allclose([read(first[0]), read(second[0])], [A @ B, B @ A], atol=1e-4)
    assert_allclose(list(map(read, given)), [A, B])


def test_variables_are_scalars_and_sizes():
    n, scale = Variable("n", 1, 40), Variable("scale", -9.0, 9.0, dtypes.float32)
    rows = ops.parameter(0, (n, 40), dtypes.float32, "CPU")
    total = ops.dot(rows, ops.full((n, 1), 1, dtypes.float32, "CPU"), [0]) * scale
    executable = compile(total, [rows], variables=[scale, n])
    for count in (3, 40):
        (result,) = executable.run(buffers(A), [-2.0, count])
        assert_allclose(read(result, (40,)), -2 * A[:count].sum(0), atol=1e-4)


def test_a_constant_is_prepacked_once_and_again_when_it_changes():
    product, double = (
        compile(ops.matmul(x, w), [x, w], constants=[1]),
        compile(w * 2, [w], donated={0: 0}),
    )
    given = buffers(A, B)
    before = GlobalCounters.mem_used
    assert_allclose(read(product.run(given)[0]), A @ B, atol=1e-4)
    assert GlobalCounters.mem_used - before >= B.nbytes
    double.run(given[1:])
    assert_allclose(read(product.run(given)[0]), A @ B * 2, atol=1e-4)
    assert_allclose(read(product.run(buffers(B, A))[0]), B @ A, atol=1e-4)


N = Variable("n", 0, 3)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: compile(x + w, [x]), "parameter 1 is not among the inputs"),
        (lambda: compile(x, [x, x]), "must be distinct"),
        (lambda: compile(x + N.cast(x.dtype), [x]), "variable n is not among"),
        (lambda: compile(Tensor([1]).uop + 1, []), "a tensor's own graph"),
        (lambda: compile(ops.iota(3).cast(dtypes.int32), []), "on no device"),
        (lambda: compile(x.cast(dtypes.int32), [x], donated={0: 0}), "does not fit input 0"),
        (lambda: compile(x, [x], donated={0: 1}), "only 1 inputs"),
        (lambda: compile(x + 1, [x], donated={0: 0}, constants=[0]), "not if it is a constant"),
        (lambda: compile(x + w, [x, w]).run(buffers(A)), "takes 2 buffers"),
        (lambda: compile(x + 1, [x]).run(buffers(A[1:])), "needs 6,400 bytes"),
        (lambda: compile(x + w, [x, w], donated={0: 0}).run(buffers(A) * 2), "cannot be another"),
        (lambda: compile(x + 1, [x], variables=[N]).run(buffers(A), [4]), "outside the bounds"),
        (lambda: read(buffers(A[0])[0]), "cannot be read from a buffer of 160"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_device_without_streams_says_so():
    with pytest.raises(DeviceError, match="no streams"):
        compile(x + 1, [x]).run(buffers(A), stream=0)


@pytest.mark.parametrize("is_recorded", [False, True])
def test_launches_go_on_while_another_thread_compiles(monkeypatch, is_recorded):
    clear_caches()
    known, slow = TinyJit(lambda t: t + 1), TinyJit(lambda t: t.assign(t * 3.25).sum())
    inputs = [known(Tensor(A)) for _ in range(3)]
    if is_recorded:
        slow(inputs[0])
        clear_caches()
    compiler, seen = Device["CPU"].compiler, []
    compile_text = compiler.compile

    def compile_slowly(text):
        other = threading.Thread(target=lambda: seen.append(known(inputs[1]).numpy()))
        other.start()
        other.join(30)
        assert not other.is_alive()
        return compile_text(text)

    monkeypatch.setattr(compiler, "compile", compile_slowly)
    monkeypatch.setattr("loomgrad.runtime.disk_cache.get", lambda *_: None)
    assert slow(inputs[2]).item() == pytest.approx((A + 1).sum() * 3.25, 1e-4)
    assert_allclose(seen[0], A + 2, atol=1e-6)

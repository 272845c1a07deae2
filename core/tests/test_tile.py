"""The tile language, on one thread with vectors and on the interpreter's workgroups."""

import math
import pickle
import runpy
from pathlib import Path

import numpy as np
import pytest

import loomgrad
from loomgrad import Context, Tensor, TinyJit, Variable, dtypes, tile
from loomgrad.extend import Built, clear_caches, collect_events

devices = pytest.mark.parametrize("device", ["CPU", "PYTHON"])
EXAMPLES = runpy.run_path(Path(__file__).parents[2] / "examples" / "tile_kernels.py")
SCALE = 2


def numbers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-9, 10, shape).astype(dtype)


@tile.kernel
def mapped(function, x, y=None, shape=None, blocks=None):
    """`function` of a block of rows of each matrix. `shape` is that of a row of the result."""
    shape = x.shape[1:] if shape is None else shape
    out = tile.output((x.shape[0], *shape), dtypes.float32)
    for rows in tile.grid(x.shape[0], blocks=blocks):
        given = [each[rows, :] for each in (x, y) if each is not None]
        out[(rows, *[slice(None)] * len(shape))] = function(*given)
    return out


@tile.kernel
def scaled(x):
    out = tile.output(x.shape, x.dtype)
    for block in tile.grid(*x.shape):
        out[block] = x[block] * SCALE
    return out


@scaled.register_vjp
def _(g, y, x):
    return scaled(g)


@pytest.mark.parametrize(
    "expression",
    [
        "x // y + x % y + x // 4 + x % 4 + 7 // y + 7 % y",
        "(x << 2) + (y >> 1) + (x & y) + (3 | x) + (x ^ y) + ~x - (-y)",
        "(x < y) + (x <= 0) * 2 + (x == y) * 4 + (x != 1) * 8 + (1 > y) * 16 + ~(x >= y) * 32",
        "x**3 + abs(y) ** 0.5 + 2.0**x",
        "x / y + 1 / y + 0.5 * x + x.abs() + x.maximum(y) - x.minimum(1.5)",
        "(x > 0).where(x, 0.5) + y.where(1, 2) + x.bitcast('uint32').cast('int32')",
        "(x / 9).exp() + (x / 9).exp2() + y.abs().log() + y.abs().log2() + y.abs().sqrt()",
        "x.sin() + x.cos() + x.tanh() + x.sigmoid() + x.erf() + (x / 4).floor() + (y / 3).pow(2)",
    ],
)
def test_arithmetic_is_that_of_tensors(expression):
    x, y = Tensor(numbers(5, 7, dtype="i")), Tensor(numbers(5, 7, dtype="i")[::-1] | 1)
    function = eval(f"lambda x, y: {expression}")
    np.testing.assert_allclose(mapped(function, x, y).numpy(), function(x, y).numpy(), rtol=1e-5)


@devices
@pytest.mark.parametrize(
    ("rows", "columns", "block"), [(1, 1, None), (9, 1, None), (3, 1100, 2), (70, 5, 33)]
)
def test_reductions_and_scans_leave_out_what_lies_past_the_end(device, rows, columns, block):
    def function(x):
        x = -x.abs() - 1
        return x.cumsum(1) - x.max(1, keepdim=True) + x.sum(1, keepdim=True) * x.min(1)[:, None]

    x = Tensor(numbers(rows, columns), device)
    assert mapped(function, x, blocks=[block]).tolist() == function(x).tolist()


@devices
@pytest.mark.parametrize("dtype", ["int8", "float16", "float32"])
@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (1, 20, 9), (9, 20, 1), (20, 1, 35)])
def test_products_with_an_axis_of_one(device, dtype, m, k, n):
    @tile.kernel
    def product(a, b):
        out = tile.output((m, n), dtypes.float32)
        for _ in tile.grid(1):
            out[:, :] = a[:, :] @ b[:, :]
        return out

    a, b = numbers(m, k, dtype=dtype), numbers(k, n, dtype=dtype)
    expected = a.astype("f") @ b.astype("f")
    assert product(Tensor(a, device), Tensor(b, device)).tolist() == expected.tolist()


@devices
def test_loops_carry_values_that_are_held_anywhere(device):
    @tile.kernel
    def recurrence(x):
        out = tile.output(x.shape[:1], x.dtype)
        for rows in tile.grid(x.shape[0]):
            a = b = tile.zeros(rows)
            state = {"count": tile.full([], 0)}
            for outer in tile.range(x.shape[1], block=1):
                for inner in tile.range(outer, block=1):  # the first has no step
                    a, b = b - x[rows, inner], a + b
                    state["count"] += inner
                b = b * -1
            out[rows] = a + b * 2 + state["count"]
        return out

    x, a, b, count = numbers(6, 4), 0, 0, 0
    for outer in range(4):
        for inner in range(outer):
            a, b, count = b - x[:, inner], a + b, count + inner
        b = b * -1
    assert recurrence(Tensor(x, device)).tolist() == (a + b * 2 + count).tolist()


@devices
def test_a_loop_carries_its_own_position(device):
    def function(x):
        total, last = tile.zeros(), tile.full([], 0, dtypes.index)
        for step in tile.range(2, 5, block=1):
            total, last = total * 10 + last, step
        return x + total

    assert mapped(function, Tensor([[0.0]], device)).tolist() == [[23]]


def test_a_long_expression():
    def function(x):
        for _ in range(400):
            x = 1 - x
        return x

    assert mapped(function, Tensor([[3.0, 4.0]])).tolist() == [[3, 4]]


@devices
def test_slices_tiles_of_indices_and_reading_past_an_end(device):
    @tile.kernel
    def picks(x, at):
        a, b = tile.output((4, 3), x.dtype), tile.output(at.shape, dtypes.int32)
        for rows in tile.grid(4):
            a[rows, ::-1] = x[-1, rows, 1:7:2] + x.load(0, rows - 1, slice(3), other=50)
            b[rows, :] = x[1, rows[:, None], at[rows, :]]
        return b, a

    x, at = numbers(2, 4, 8), numbers(4, 5, dtype="i") % 8
    b, a = picks(Tensor(x, device), Tensor(at, device).cast("uint8"))
    shifted = np.concatenate([np.full((1, 3), 50), x[0, :3, :3]])
    assert a.tolist() == (x[-1, :, 1:7:2] + shifted)[:, ::-1].tolist()
    assert b.tolist() == np.take_along_axis(x[1], at, 1).tolist()


@tile.kernel
def placed(values, places, size):
    out = tile.output([size], values.dtype)
    for block in tile.grid(values.shape[0]):
        out[places[block]] = values[block]  # the line that is reported
    return out


def line_of_the_store():
    return f"test_tile.py:{placed.function.__code__.co_firstlineno + 4}: placed"


@devices
@pytest.mark.parametrize("bad", [-1, 4, 2**32 + 1])
def test_a_bad_index_is_an_error_at_the_users_line(device, bad):
    values, step = Tensor([5, 6], device), TinyJit(lambda *given: placed(*given, 4) + 1)
    for place in (0, 1, bad, 2):
        result = step(values, Tensor([3, place], device, dtypes.int64))
        if place == bad:
            with pytest.raises(IndexError, match=f"{line_of_the_store()} has an index"):
                result.numpy()
        else:
            assert result.tolist() == [7 if at == place else 1 for at in range(3)] + [6]


@pytest.mark.parametrize("size", [2, 5000])
def test_the_interpreter_reports_a_race_at_the_users_line(size):
    places = Tensor([*range(size - 1), 0], "PYTHON")
    with pytest.raises(RuntimeError, match=f"{line_of_the_store()} races"):
        placed(places, places, size).numpy()


def test_programs_that_all_store_one_element_race():
    @tile.kernel
    def total(x):
        out = tile.output([], x.dtype)
        for block in tile.grid(x.shape[0], blocks=[4]):
            out[()] = x[block].sum()
        return out

    assert total(Tensor([1, 2, 3], "PYTHON")).item() == 6
    with pytest.raises(RuntimeError, match="races"):
        total(Tensor([1] * 5, "PYTHON")).item()


@devices
def test_empty_tensors(device):
    nothing, one = Tensor.zeros(0, dtype="int32", device=device), Tensor([0], device)
    assert scaled(nothing).shape == (0,)
    assert placed(nothing, nothing, 2).tolist() == [0, 0]
    with pytest.raises(IndexError):
        placed(one, nothing, 2).numpy()
    with pytest.raises(IndexError):
        placed(one, one, 0).sum().item()


def test_neighbours_are_fused_and_may_write_in_place():
    x = Tensor(numbers(40, 9)).realize()
    clear_caches()
    with collect_events() as events:
        y = (mapped(lambda x: x.cumsum(1), x + 1).T * 2).numpy()
    assert [each.template for each in events if isinstance(each, Built)] == ["tiles in vectors"]
    x -= mapped(lambda x: x.cumsum(1), x + 1)
    assert (x.numpy() == numbers(40, 9) - y.T / 2).all()


def test_blocks_that_are_too_large_for_a_workgroup_run_in_plain_loops():
    x = Tensor(numbers(2, 3), "PYTHON")
    with collect_events() as events:
        y = mapped(lambda x: x - x.max(1)[:, None], x, blocks=[30_000]).tolist()
    assert y == (x - x.max(1, keepdim=True)).tolist()
    assert "tiles in plain loops" in [each.template for each in events if isinstance(each, Built)]


def test_gradients_of_any_order_and_of_several_results():
    x = Tensor([1.0, 2.0])
    (slope,) = scaled(x).square().sum().gradient(x)
    assert (slope.sum().gradient(x)[0].tolist(), slope.tolist()) == ([8, 8], [8, 16])

    @tile.kernel
    def powers(x, *, offset):
        outs = [tile.output(x.shape, each) for each in ("int32", "float32", "float32")]
        for block in tile.grid(x.shape[0]):
            outs[0][block], outs[1][block] = block, x[block] * x[block] + offset[block]
            outs[2][block] = x[block].exp()
        return outs

    with pytest.raises(RuntimeError, match="powers has no gradient"):
        powers(x, offset=x)[1].sum().gradient(x)

    @powers.register_vjp
    def _(gs, results, x, *, offset):
        return gs[1] * 2 * x if gs[2] is None else gs[2] * results[2], gs[1]

    positions, squares, exponentials = powers(x, offset=(offset := Tensor([5.0, 5.0])))
    slopes = (squares * 3 + exponentials).sum().gradient(x, offset)
    np.testing.assert_allclose(slopes[0].numpy(), [6 + math.e, 12 + math.e**2], rtol=1e-6)
    assert (positions.tolist(), slopes[1].tolist()) == ([0, 1], [3, 3])


@pytest.mark.filterwarnings("error::loomgrad.errors.JitWarning")
def test_a_recording_holds_loops_and_gradients():
    x, weight, bias = (Tensor(numbers(*shape)) for shape in [(5, 7), (7, 3), (3,)])
    q = Tensor(numbers(2, 9, 4) / 9)

    @TinyJit
    def step(x, q):
        (slope,) = EXAMPLES["linear_relu"](x, weight, bias).sum().gradient(weight)
        return slope, EXAMPLES["causal_attention"](q, q, q)

    for factor in 1, 2, 3:
        slope, attended = step((x * factor).realize(), q)
        assert (
            slope.tolist() == (x * factor @ weight + bias).relu().sum().gradient(weight)[0].tolist()
        )
        assert attended.allclose(
            q.scaled_dot_product_attention(q, q, is_causal=True), atol=1e-6
        ).item()
    assert step.jit_cache


@pytest.mark.filterwarnings("error::loomgrad.errors.JitWarning")
def test_a_recording_follows_sizes_and_globals(monkeypatch):
    @TinyJit
    def step(x):
        return scaled(mapped(lambda x: x.sum(1), x, shape=()))

    for rows, scale in (3, 2), (3, 2), (3, 2), (3, 5), (4, 5), (6, 5), (6, 5), (6, 5):
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert step(Tensor(x := numbers(rows, 4))).tolist() == (x.sum(1) * scale).tolist()
    assert step.jit_cache
    assert pickle.loads(pickle.dumps(step))(Tensor(x)).tolist() == (x.sum(1) * 5).tolist()


def test_in_the_body_of_a_scan_and_under_noopt():
    def run():
        return loomgrad.scan(lambda h, x: (scaled(h + x), h), Tensor([1.0]), Tensor.ones(3, 1))[0]

    with Context(NOOPT=1):
        assert run().item() == 22
    assert run().item() == 22


def test_a_second_start_takes_it_from_the_disk(run_fresh, tmp_path):
    program = """
        from loomgrad import Tensor, tile
        @tile.kernel
        def größe(x):
            out = tile.output(x.shape, x.dtype)
            for block in tile.grid(2):
                out[block] = x[block] * %d
            return out
        assert größe(Tensor([1, 2])).tolist() == [%d, %d]
    """
    for factor in 3, 3, 4:
        run_fresh(program % (factor, factor, 2 * factor), LOOM_CACHE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ("n = 0\nfor j in tile.range(4): n += 1; out[i, j] = n", ValueError, "second step"),
        ("t = 0\nfor j in tile.range(4): t += x[i, j].sum(1)", ValueError, "second step"),
        ("t = tile.zeros(i, dtype='int32')\nfor j in tile.range(4): t += 0.5", ValueError, "dtype"),
        ("a, b = i, -i\nfor j in tile.range(4): out[i, 0], a, b = a, b, a", ValueError, "second"),
        ("a = b = c = i\nfor j in tile.range(4): a, b, c = b, c, a + 1", ValueError, "one step"),
        ("for j in tile.range(4): t = x[i, 0] * 2\nout[i, 0] = t", ValueError, "has ended"),
        ("for j in tile.range(4): break", ValueError, "break"),
        ("return out", ValueError, "return"),
        ("shared += x[i, 0].sum()", ValueError, "is a grid"),
        ("for j in tile.grid(4): pass", ValueError, "one grid"),
        ("if x[i, 0].sum() > 0: pass", TypeError, "where"),
        ("x[i, :] + x[i, :].T", ValueError, "do not match"),
        ("x[i, :] @ x[i, :]", ValueError, r"\(m, k\)"),
        ("x[i]", IndexError, "needs 2 indices"),
        ("x[i, x[i, 0]]", IndexError, "integers"),
        ("x[i, :][:, :, None]", ValueError, "two axes"),
        ("x[i, 0] * Tensor([1.0])", TypeError, "as an argument"),
        ("x[i, 0] = 1", TypeError, "tile.output"),
        ("out[i, 0] += 1", TypeError, "cannot read"),
        ("out[i, 0] = x[i, :]", ValueError, "do not match"),
        ("out[0, 0] = x[i, 0]", ValueError, "broadcast"),
        ("i.cast('int8') + 300", OverflowError, "int8"),
        ("scaled(x)", ValueError, "another"),
        ("out[i, 4] = 1", IndexError, "out of range"),
    ],
)  # fmt: skip
def test_what_has_no_meaning_is_refused(body, error, message):
    lines = ["def kernel(x):", " out, shared = tile.output(x.shape, x.dtype), tile.zeros()"]
    lines += [" for i in tile.grid(4):", *[f"  {x}" for x in body.splitlines()], " return out"]
    exec("\n".join(lines), globals(), scope := {})
    with pytest.raises(error, match=message):
        tile.kernel(scope["kernel"])(Tensor.ones(4, 4)).numpy()
    assert scaled(Tensor([1])).item() == 2


def test_tensors_that_it_cannot_take():
    with pytest.raises(ValueError, match="one device"):
        scaled(Tensor.ones(4).shard(("CPU:1", "CPU:2"), 0))
    with pytest.raises(AssertionError, match="symbolic"):
        scaled(Tensor.ones(4)[: Variable("n", 1, 4).bind(2)])
    with pytest.raises(RuntimeError, match="different devices"):
        placed(Tensor([1]), Tensor([0], "CPU:1"), 1)


@pytest.mark.parametrize("stages", [1, 2, 4])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_pipeline_of_any_depth_has_no_race(stages, dtype):
    """One operand is copied asynchronously, one goes through registers, and a loop has no step."""

    @tile.kernel
    def growing(x, y):
        out = tile.output((x.shape[0], y.shape[1]), dtypes.float32)
        for rows in tile.grid(x.shape[0], blocks=[16]):
            for columns in tile.range(y.shape[1], block=16):
                total = tile.zeros(rows, columns)
                for depth in tile.range(rows.start, block=16, stages=stages):
                    total += x[rows, depth] @ (y[depth, columns] + 1)
                out[rows, columns] = total
        return out

    x, y = (np.random.default_rng(n).integers(-3, 4, (56, n)).astype(dtype) for n in (56, 24))
    seen = np.arange(56) < np.arange(56)[:, None] // 16 * 16
    found = growing(Tensor(x, "PYTHON"), Tensor(y, "PYTHON")).numpy()
    np.testing.assert_array_equal(found, (x * seen).astype("f") @ (y + 1))

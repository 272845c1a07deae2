"""From the third length on a call compiles nothing, and every call agrees with ONNX Runtime."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

from loomgrad import Context, Tensor, TinyJit, nn
from loomgrad.extend import Scheduled, clear_caches, collect_events
from loomgrad.nn.onnx import OnnxRunner
from loomgrad_onnx.graph import Node

pytestmark = pytest.mark.filterwarnings("error::loomgrad.errors.JitWarning")
LENGTHS = (13, 22, 7, 70, 9)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


CONSTANTS = {
    **{f"i{n}": np.int64(n) for n in range(5)},
    **{f"v{n}": np.int64([n]) for n in range(5)},
    **{f"f{n}": np.float32(n) for n in range(5)},
    "minus": np.int64([-1]),
    "end": np.int64([2**63 - 1]),
    "yes": np.array(True),
    "half": np.float32(0.5),
    "most": np.float32(0.7),
    "first": floats(4),
    "w": floats(4, 20),
    "table": floats(200, 4),
    "fewer": np.float32([0.7, 1]),
    "twice": np.float32([2, 1]),
    **{f"w{n}": floats(2, 3 * n, 4) for n in (1, 3, 4)},
    **{f"r{n}": floats(2, 3 * n, 3) for n in (1, 3, 4)},
}


def parse(nodes, inputs="float[n, 4] x", outputs="y", opset=23):
    """Its nodes can use the `CONSTANTS`, and the length of `x` as `n` and as the vector `ns`."""
    length = "s = Shape(x) n = Gather(s, i0) ns = Unsqueeze(n, v0)"
    text = f'<ir_version: 10, opset_import: ["": {opset}]> g ({inputs}) => ({outputs})'
    model = onnx.parser.parse_model(f"{text} {{ {length} {nodes} }}")
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(x), name) for name, x in CONSTANTS.items()
    )
    return model


def session_of(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options)


@pytest.fixture
def interpreted(monkeypatch):
    """The kinds of the nodes whose Python has run."""
    clear_caches()
    kinds, run = [], Node.run
    monkeypatch.setattr(
        Node, "run", lambda node, scope: kinds.append(node.kind) or run(node, scope)
    )
    return kinds


def compare(model, calls, interpreted, wrap=lambda runner: runner):
    """For each call, how many graphs it compiled and the nodes that it interpreted."""
    runner, session, costs = wrap(OnnxRunner(model)), session_of(model), []
    for inputs in calls:
        interpreted.clear()
        with collect_events() as events:
            found = [each.numpy() for each in runner(inputs).values()]
        costs.append((sum(isinstance(each, Scheduled) for each in events), set(interpreted)))
        for ours, theirs in zip(found, session.run(None, inputs), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)
    return costs


def of_lengths(lengths=LENGTHS):
    return [{"x": floats(length, 4)} for length in lengths]


def recurrent(name, gates):
    return f"""a = Unsqueeze(x, v1) b = Cast<to = 6>(ns) two = Cast<to = 6>(v2) c = Sub(b, two)
        y = {name}<direction = "bidirectional", hidden_size = 3>(a, w{gates}, r{gates}, "", c)"""


REPLAYED = {
    "reshape": "a = Mul(ns, v2) b = Concat<axis = 0>(a, minus) y = Reshape(x, b)",
    "size": "a = Size(x) b = Unsqueeze(a, v0) c = ReduceProd(s) d = Reshape(x, b) y = Expand(d, c)",
    "positions": "a = Range(i0, n, i1) b = Gather(table, a) y = Add(x, b)",
    "float range": "a = Cast<to = 1>(n) y = Range(f0, a, f2)",
    "slice": "a = Div(ns, v2) b = Sub(ns, v1) y = Slice(table, a, b)",
    "reversed": "a = Neg(end) b = Slice(x, minus, a, v0, minus) y = Slice(b, v1, end)",
    "last row": "a = Sub(n, i1) y = Gather(x, a)",
    "pad": "a = Mod(ns, v4) b = Concat<axis = 0>(ns, v0, a, v1) y = Pad(x, b)",
    "expand": """a = Concat<axis = 0>(ns, minus, v4) b = Equal(a, minus) c = Where(b, v1, a)
        y = Expand(x, c)""",
    "mask": """a = Concat<axis = 0>(ns, ns) b = ConstantOfShape<value = float[1] {1}>(a)
        y = Trilu(b)""",
    "tile": "a = Concat<axis = 0>(v1, ns) y = Tile(x, a)",
    "split": "a = Sub(ns, v2) b = Concat<axis = 0>(v2, a) c, y = Split(x, b)",
    "top": "a = Sub(ns, v3) y, b = TopK<axis = 0>(x, a)",
    "shape as a result": "y = Mul(s, i3)",
    "scale": "a = Cast<to = 1>(n) b = Sqrt(a) y = Div(x, b)",
    "halved": """a = Cast<to = 1>(ns) b = Mul(a, half) c = Ceil(b) d = Cast<to = 7>(c)
        y = Slice(x, v0, d)""",
    "rounded in float32": """a = Cast<to = 1>(ns) b = Mul(a, most) c = Cast<to = 7>(b)
        y = Slice(x, v0, c)""",
    "composite": """a = Unsqueeze(x, v0)
        y = Attention<q_num_heads = 2, kv_num_heads = 2, is_causal = 1>(a, a, a)""",
    "upsampled": 'y = Resize<mode = "nearest">(x, "", twice)',
    "interpolated": 'y = Resize<mode = "linear">(x, "", twice)',
    "nonzero": """a = MatMul(x, w) b = Greater(a, f0) c = NonZero(b) d = Transpose(c)
        y = GatherND(a, d)""",
    "length from data": """a = Abs(x) b = ReduceSum<keepdims = 0>(a) c = Cast<to = 7>(b)
        d = Range(i0, c, i1) e = Add(d, n) f = Concat<axis = 0>(minus, v1) y = Reshape(e, f)""",
    "branch on a size": """a = Greater(n, i4) y = If(a) <
        then_branch = t () => (float[n, 20] r) { r = MatMul(x, w) },
        else_branch = f () => (float[n, 4] r) { r = Neg(x) }>""",
    "branch on data": """a = ReduceMax<keepdims = 0>(x) b = Greater(a, f0) y = If(b) <
        then_branch = t () => (float[n, 20] r) { r = MatMul(x, w) },
        else_branch = f () => (float[n, 4] r) { r = Neg(x) }>""",
    "scan": """a, y = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1],
        scan_output_axes = [-1], body = b (float[4] h, float[4] r) => (float[4] k, float[20] o) {
            t = Add(h, r) k = Tanh(t) o = MatMul(k, w) }>""",
    "counted loop": """a, y = Loop(n, yes, first) <
        body = b (int64 i, bool c, float[4] h) => (bool d, float[4] k, float[4] o) {
            r = Gather(x, i) t = Add(h, r) k = Tanh(t) o = Neg(k) d = Identity(c) }>""",
    "RNN": recurrent("RNN", 1),
    "GRU": recurrent("GRU", 3),
    "LSTM": recurrent("LSTM", 4),
}


@pytest.mark.parametrize("name", REPLAYED)
def test_the_third_length_is_replayed(name, interpreted):
    lengths = (13, 22, 7, 70, 10, 1) if name != "top" else (23, 22, 27, 18, 31)
    lengths = lengths if name in ("reshape", "scan", "counted loop", "nonzero") else lengths[:5]
    costs = compare(parse(REPLAYED[name]), of_lengths(lengths), interpreted)
    # The device does that rounding, so the first symbolic trace finds a break that is new.
    assert all(each == (0, set()) for each in costs[2 + (name == "rounded in float32") : 5])


@pytest.mark.parametrize(
    "how",
    ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"],
)
@pytest.mark.parametrize(
    ("options", "target"),
    [
        ('nearest_mode = "round_prefer_floor"', '"", b'),
        ('nearest_mode = "round_prefer_ceil"', "twice"),
        ('nearest_mode = "floor"', "fewer"),
        ('nearest_mode = "ceil"', '"", b'),
        ('mode = "linear"', "fewer"),
        ('mode = "cubic", exclude_outside = 1', '"", b'),
    ],
)
def test_resizing_a_symbolic_axis_agrees_with_a_fixed_one(how, options, target, interpreted):
    runner = OnnxRunner(
        parse(f"""a = Add(ns, v3) b = Concat<axis = 0>(a, v4)
            y = Resize<coordinate_transformation_mode = "{how}", {options}>(x, "", {target})""")
    )
    for at, inputs in enumerate(of_lengths((13, 22, 12))):
        interpreted.clear()
        y = runner(inputs)["y"].numpy()
        assert at < 2 or not interpreted
    with Context(JIT=0):
        np.testing.assert_allclose(y, runner(inputs)["y"].numpy(), atol=1e-5, strict=True)


# Each of these loops is run by the host, which replays its body.
STEPPED = {
    "condition": """limit = Cast<to = 1>(n) a, y = Loop("", yes, f0) <
        body = b (int64 i, bool c, float h) => (bool d, float k, float[4] o) {
            r = Gather(x, i) k = Add(h, f1) o = Mul(r, k) d = Less(k, limit) }>""",
    "while": """most_steps = Squeeze(end) y = Loop(most_steps, yes, x) <
        body = b (int64 i, bool c, float[n, 4] h) => (bool d, float[n, 4] k) {
            k = Mul(h, most) t = ReduceL1<keepdims = 0>(k) d = Greater(t, f1) }>""",
    "growing state": """y = Loop(n, "", x) <
        body = b (int64 i, bool c, float[m, 4] h) => (bool d, float[l, 4] k) {
            r = ReduceMean(h, v0) k = Concat<axis = 0>(h, r) d = Identity(c) }>""",
    "slices by the step": """y = Loop(n, yes, first) <
        body = b (int64 i, bool c, float[4] h) => (bool d, float[4] k) {
            j = Add(i, v2) r = Slice(table, v0, j) t = ReduceMean<keepdims = 0>(r, v0)
            k = Add(h, t) d = Identity(c) }>""",
}


@pytest.mark.parametrize("name", STEPPED)
def test_a_loop_that_is_no_scan_replays_its_body(name, interpreted):
    lengths = (13, 22, 11, 15, 40, 9, 1)
    costs = compare(parse(STEPPED[name]), of_lengths(lengths), interpreted)
    assert costs[4:6] == [(0, {"Loop"})] * 2


def test_a_loop_that_fills_a_sequence(interpreted):
    model = parse("""a = SequenceEmpty() b = Loop(n, yes, a) <
        body = b (int64 i, bool c, seq(float[20]) h) => (bool d, seq(float[20]) k) {
            r = Gather(x, i) t = MatMul(r, w) k = SequenceInsert(h, t) d = Identity(c) }>
        y = ConcatFromSequence<axis = -1, new_axis = 1>(b)""")
    for compiles, kinds in compare(model, of_lengths((13, 22, 11, 15, 40, 9)), interpreted)[4:]:
        assert not compiles and "MatMul" not in kinds


def test_a_growing_cache_behind_a_flag(interpreted):
    """As in a merged decoder, whose first step has no cache."""
    model = parse(
        """y = If(cached) <
            then_branch = t () => (float[m, 4] r) {
                a = Mul(new, first) r = Concat<axis = 0>(x, a) },
            else_branch = f () => (float[m, 4] r) { r = Identity(new) }>""",
        "float[n, 4] x, float[1, 4] new, bool[1] cached",
    )
    runner, cache, expected = OnnxRunner(model), Tensor.zeros(0, 4), floats(40, 4)
    for step in range(40):
        interpreted.clear()
        cache = runner({"x": cache, "new": expected[step, None], "cached": [step > 0]})["y"]
        assert step < 4 or not interpreted
    expected[1:] *= CONSTANTS["first"]
    np.testing.assert_array_equal(cache.numpy(), expected)


def test_a_length_that_follows_from_random_draws(interpreted):
    runner = OnnxRunner(
        parse("""a = RandomUniformLike(x) b = ReduceSum<keepdims = 0>(a) c = Cast<to = 7>(b)
            d = Unsqueeze(c, v0) e = ConstantOfShape(d) y = RandomNormalLike(e)""")
    )
    for seed, inputs in enumerate(of_lengths()):
        Tensor.manual_seed(seed)
        count = int(Tensor.uniform(inputs["x"].shape).sum().item())
        expected = Tensor.normal(count).numpy()
        Tensor.manual_seed(seed)
        interpreted.clear()
        np.testing.assert_allclose(runner(inputs)["y"].numpy(), expected, atol=1e-6, strict=True)
        assert seed < 2 or not interpreted


def test_what_the_host_must_do_lies_between_recordings(interpreted):
    model = parse("""a = Abs(x) b = Unsqueeze(a, v0) c = ReduceSum<keepdims = 0>(b, v2)
        d = Unsqueeze(c, v0) e = NonMaxSuppression(b, d, v4, half) f = Gather<axis = 1>(e, i2)
        g = Gather(x, f) y = MatMul(g, w)""")
    for _, kinds in compare(model, of_lengths(), interpreted)[3:]:
        assert kinds == {"NonMaxSuppression"}


@pytest.mark.parametrize(
    "name", ["positions", "rounded in float32", "nonzero", "counted loop", "GRU"]
)
def test_inside_a_users_jit(name, interpreted):
    def wrap(runner):
        recorded = TinyJit(lambda x: runner({"x": x}))
        return lambda inputs: recorded(Tensor(inputs["x"]))

    costs = compare(parse(REPLAYED[name]), of_lengths((13, 22, 10, 10)), interpreted, wrap)
    assert costs[-1] == (0, set())


def test_gradients_pass_through_a_runner_that_has_recorded():
    runner = OnnxRunner(parse("y = MatMul(x, w)"))
    for inputs in of_lengths():
        runner(inputs)
    x = Tensor(floats(5, 4), requires_grad=True)
    runner({"x": x})["y"].sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), [CONSTANTS["w"].sum(1)] * 5, rtol=1e-5)
    [weight] = [each for each in nn.state.get_parameters(runner) if each.shape == (4, 20)]
    weight.requires_grad = True
    runner({"x": floats(5, 4)})["y"].sum().backward()
    np.testing.assert_allclose(weight.grad.numpy().T, [floats(5, 4).sum(0)] * 20, rtol=1e-5)


def test_a_step_of_training_shows_in_later_replays():
    runner, x = OnnxRunner(parse("y = MatMul(x, w)")), floats(5, 4)
    for inputs in of_lengths():
        runner(inputs)
    optimizer = nn.optim.SGD(weights := nn.state.get_parameters(runner), lr=0.5)
    [weight] = [each for each in weights if each.shape == (4, 20)]
    with Tensor.train():
        runner({"x": x})["y"].sum().backward()
        optimizer.step()
    for each in weights:
        each.requires_grad = False
    expected = CONSTANTS["w"] - 0.5 * x.sum(0)[:, None]
    np.testing.assert_allclose(weight.numpy(), expected, atol=1e-6)
    np.testing.assert_allclose(runner({"x": x})["y"].numpy(), x @ expected, atol=1e-5)


def test_a_gradient_that_was_not_asked_for_is_an_error_and_not_zero():
    runner = OnnxRunner(parse(REPLAYED["nonzero"]))
    for inputs in of_lengths():
        x = Tensor(inputs["x"])
        with pytest.raises(RuntimeError, match="needs history"):
            runner({"x": x})["y"].sum().gradient(x)


def test_inputs_may_be_views_lazy_or_one_tensor_twice():
    runner = OnnxRunner(parse("a = Sub(x, z) y = Mul(a, x)", "float[n, 4] x, float[n, 4] z"))
    for length in LENGTHS:
        whole = Tensor(data := floats(length + 1, 4))
        for pick in (lambda a: (a[1:], a[:-1]), lambda a: (a, a), lambda a: (a * 2, a[::-1])):
            y, (x, z) = runner(dict(zip("xz", pick(whole), strict=True)))["y"], pick(data)
            np.testing.assert_allclose(y.numpy(), (x - z) * x, rtol=1e-6)


def test_threads_share_a_runner():
    model = parse(REPLAYED["length from data"])
    runner, session, calls = OnnxRunner(model), session_of(model), of_lengths(range(3, 40))
    with ThreadPoolExecutor(4) as pool:
        for inputs, outputs in zip(calls, pool.map(runner, calls), strict=True):
            np.testing.assert_array_equal(outputs["y"].numpy(), session.run(None, inputs)[0])


def test_gradients_pass_through_a_loop():
    runner = OnnxRunner(
        parse("""y = Loop(n, yes, first) <
            body = b (int64 i, bool c, float[4] h) => (bool d, float[4] k) {
                r = Gather(x, i) k = Mul(h, r) d = Identity(c) }>""")
    )
    data = floats(3, 4)
    runner({"x": (x := Tensor(data, requires_grad=True))})["y"].sum().backward()
    np.testing.assert_allclose(x.grad.numpy(), CONSTANTS["first"] * data.prod(0) / data, rtol=1e-5)


def test_errors_are_the_same_after_recording():
    runner = OnnxRunner(
        parse("[pick] a = Gather(table, at) [total] y = Add(x, a)", "float[n, 4] x, int64[m] at")
    )
    for length in LENGTHS:
        runner({"x": floats(length, 4), "at": np.arange(length)})
    with pytest.raises(ValueError, match=r"'total', with inputs float32\[5, 4\], float32\[6, 4\]"):
        runner({"x": floats(5, 4), "at": np.arange(6)})
    with pytest.raises(IndexError, match=r"(?s)index 200 .*'pick'"):
        runner({"x": floats(5, 4), "at": np.arange(200, 205)})
    y = runner({"x": floats(5, 4), "at": np.arange(5)})["y"]
    np.testing.assert_array_equal(y.numpy(), floats(5, 4) + CONSTANTS["table"][:5])


def test_outputs_share_memory_with_nothing():
    runner = OnnxRunner(
        parse("a = Identity(x) b = Neg(x) c = Identity(b)", outputs="x, a, b, c, w")
    )
    for inputs in of_lengths((3, 3, 3, 5, 6)):
        x = Tensor(data := inputs["x"])
        outputs = runner({"x": x}).values()
        for each in outputs:
            each.assign(each + 1).realize()
        for each, value in zip(outputs, (data, data, -data, -data, CONSTANTS["w"]), strict=True):
            np.testing.assert_array_equal(each.numpy(), value + 1)
        np.testing.assert_array_equal(x.numpy(), data)


def test_recordings_follow_their_runner():
    runner, x = OnnxRunner(parse("y = MatMul(x, w)")), floats(6, 4)
    for inputs in of_lengths():
        runner(inputs)
    for weight in nn.state.get_parameters(runner):
        weight.assign(weight * 2)
    for device in ("CPU", "CPU:1", "CPU"):
        y = runner.to(device)({"x": x})["y"]
        np.testing.assert_allclose(y.numpy(), x @ CONSTANTS["w"] * 2, atol=1e-5)
        assert y.device == device
    held = weakref.ref(weight)
    del runner, weight
    gc.collect()
    assert held() is None


def test_without_the_jit(interpreted):
    with Context(JIT=0):
        costs = compare(parse(REPLAYED["length from data"]), of_lengths(), interpreted)
    assert "Range" in costs[-1][1]

"""Loading, calling, and what goes wrong in each."""

import importlib
import sys

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from loomgrad import Tensor, TinyJit, dtypes
from loomgrad.extend import FileFormatError, JitError
from loomgrad.nn.onnx import OnnxRunner
from loomgrad_onnx import backend

WEIGHT = np.arange(400, dtype=np.float32).reshape(4, 100)
X = np.float32([[1, 0, 2, 0], [0, 1, 0, 0]])


def parse(text, opset=21, **initializers):
    imports = f'["": {opset}, "mine": 1]'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: {imports}> g {text}")
    model.graph.initializer.extend(
        numpy_helper.from_array(x, name) for name, x in initializers.items()
    )
    return model


def linear():
    return parse("(float[batch, 4] x) => (float[batch, 100] y) { y = MatMul(x, w) }", w=WEIGHT)


@pytest.fixture
def external(tmp_path):
    path = tmp_path / "model" / "linear.onnx"
    path.parent.mkdir()
    onnx.save(linear(), path, save_as_external_data=True, location="weights.bin")
    return path


def test_the_signature():
    runner = OnnxRunner(linear())
    assert list(runner.graph_inputs) == ["x"]
    assert runner.graph_inputs["x"].shape == ("batch", 4)
    assert runner.graph_inputs["x"].dtype is dtypes.float32
    assert runner.graph_outputs == ("y",)
    assert runner(runner.get_empty_input_data())["y"].shape == (1, 100)


@pytest.mark.parametrize("x", [X, X[:1], X[:0], X.astype(np.float64)])
@pytest.mark.parametrize("wrap", [np.asarray, Tensor])
def test_inputs_are_arrays_or_tensors_of_any_batch_size(x, wrap):
    y = OnnxRunner(linear())({"x": wrap(x)})["y"]
    np.testing.assert_array_equal(y.numpy(), (x @ WEIGHT).astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        ({}, ValueError, "input 'x' is missing"),
        ({"x": X, "z": X}, ValueError, r"unknown inputs \['z'\]"),
        ({"x": X.T}, ValueError, r"'x' must have shape \('batch', 4\), not \(4, 2\)"),
        ({"x": X[0]}, ValueError, r"'x' must have shape \('batch', 4\), not \(4,\)"),
        ({"x": X.astype(int)}, TypeError, "'x' must be float32, not int64"),
    ],
)
def test_a_bad_input_is_named(inputs, error, message):
    with pytest.raises(error, match=message):
        OnnxRunner(linear())(inputs)


def test_a_failing_node_is_named_with_its_shapes():
    runner = OnnxRunner(parse("(float[n] a, float[m] b) => (float[n] y) { [total] y = Add(a, b) }"))
    with pytest.raises(
        ValueError, match=r"Add node 'total', with inputs float32\[2\], float32\[3\]"
    ):
        runner({"a": np.zeros(2), "b": np.zeros(3)})


def test_an_input_overrides_its_initializer():
    runner = OnnxRunner(parse("(float[1] k = {2}) => (float[1] y) { y = Neg(k) }"))
    assert not runner.graph_inputs
    assert [runner(given)["y"].item() for given in ({}, {"k": [5.0]})] == [-2, -5]


def test_writing_to_an_output_leaves_the_weights_alone():
    runner = OnnxRunner(parse("() => (float[4, 100] y) { y = Identity(w) }", w=WEIGHT))
    runner({})["y"].assign(0).realize()
    np.testing.assert_array_equal(runner({})["y"].numpy(), WEIGHT)


def test_moving_to_another_device():
    y = OnnxRunner(linear()).to("CPU:1")({"x": Tensor(X)})["y"]
    assert y.device == "CPU:1"
    np.testing.assert_array_equal(y.numpy(), X @ WEIGHT)


def test_debug_prints_each_node(capsys):
    OnnxRunner(linear())({"x": X}, debug=1)
    assert capsys.readouterr().out == "MatMul(x, w) -> y: float32[2, 100]\n"


def test_all_that_is_unsupported_is_named_at_load():
    model = parse("""(float[2] x, bool c) => (float[2] y) {
        a = mine.Frobnicate(x)
        b = Cast<to = 22>(a)
        d = Relu<sharpness = 2>(b)
        e = Resize<mode = "lanczos">(d)
        y = If(c) <
            then_branch = t () => (float[2] r) { r = ImageDecoder(e) },
            else_branch = f () => (float[2] r) { r = Identity(e) }>
    }""")
    with pytest.raises(NotImplementedError) as caught:
        OnnxRunner(model)
    for name in ("mine.Frobnicate", "INT4", "sharpness", "lanczos", "ImageDecoder"):
        assert name in str(caught.value)
    assert not backend.is_compatible(model)


def test_a_future_opset_is_refused():
    with pytest.raises(NotImplementedError, match="opset 99"):
        OnnxRunner(parse("(float x) => (float y) { y = Neg(x) }", opset=99))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("y = Add(x, bias)", "'bias' is missing"),
        ("z = Neg(x)", "'y' is missing"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Concat(x, x)", "lacks the attribute axis"),
        ("y = Concat<axis = 0.5>(x, x)", "axis .* must be INT"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(node, message):
    with pytest.raises(FileFormatError, match=message):
        OnnxRunner(parse(f"(float[2] x) => (float[2] y) {{ {node} }}"))


def test_a_file_that_is_cut_off_anywhere_is_named(tmp_path):
    model = linear()
    del model.opset_import[1]
    whole, path = model.SerializeToString(), tmp_path / "short.onnx"
    for length in [*range(100), *range(len(whole) - 100, len(whole))]:
        path.write_bytes(whole[:length])
        with pytest.raises(FileFormatError, match=r"short\.onnx.* cut off"):
            OnnxRunner(path)


def test_external_data(external):
    np.testing.assert_array_equal(OnnxRunner(external)({"x": X})["y"].numpy(), X @ WEIGHT)


@pytest.mark.parametrize(
    "damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"1234")]
)
def test_missing_or_short_external_data_is_named(external, damage):
    damage(external.parent / "weights.bin")
    with pytest.raises(FileFormatError, match=r"linear\.onnx.*'w'.*weights\.bin"):
        OnnxRunner(external)


@pytest.mark.parametrize(
    "location", ["../outside.bin", "{folder}/outside.bin", "link.bin", "up/outside.bin"]
)
def test_external_data_cannot_leave_the_folder(external, tmp_path, location):
    (tmp_path / "outside.bin").write_bytes(WEIGHT.tobytes())
    (external.parent / "link.bin").symlink_to(tmp_path / "outside.bin")
    (external.parent / "up").symlink_to(tmp_path)
    model = onnx.load(external, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location.format(folder=tmp_path)
    external.write_bytes(model.SerializeToString())
    with pytest.raises(FileFormatError, match="cannot read tensor 'w'"):
        OnnxRunner(external)


def test_a_model_in_memory_has_no_folder(external, monkeypatch):
    monkeypatch.chdir(external.parent)
    with pytest.raises(FileFormatError, match="loaded from its path"):
        OnnxRunner(onnx.load(external, load_external_data=False))


def test_four_bit_weights():
    codes = np.arange(128).reshape(2, 64) % 16 - 8
    scale = np.float32([[1, 2], [3, 4]])
    text = "() => (float[2, 64] y) { y = DequantizeLinear<block_size = 32>(w, s) }"
    y = OnnxRunner(parse(text, w=codes.astype(ml_dtypes.int4), s=scale))({})["y"]
    np.testing.assert_array_equal(y.numpy(), codes * scale.repeat(32, 1))


def test_local_functions():
    model = parse("""(float[2] x) => (float[2] y) { h = mine.Leak<slope = 0.5>(x) y = mine.Leak(h) }
        <domain: "mine", opset_import: ["": 21]>
        Leak <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""")
    assert OnnxRunner(model)({"x": [-8.0, 3.0]})["y"].tolist() == [-1, 3]


def test_functions_that_call_functions():
    text = """(float[2] x) => (float[2] y) { y = mine.Outer(x) }
        <domain: "mine", opset_import: ["mine": 1]>
        Outer <slope> (a) => (b) { b = mine.CALLED<slope: float = @slope>(a) }
        <domain: "mine", opset_import: ["": 16]>
        Inner <slope: float = 0.25> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    runner = OnnxRunner(parse(text.replace("CALLED", "Inner")))
    assert runner({"x": [-8.0, 3.0]})["y"].tolist() == [-2, 3]
    with pytest.raises(FileFormatError, match="Outer calls itself"):
        OnnxRunner(parse(text.replace("CALLED", "Outer")))
    with pytest.raises(NotImplementedError, match=r"mine\.Absent"):
        OnnxRunner(parse(text.replace("CALLED", "Absent")))


def test_a_loop_ends_on_its_condition():
    runner = OnnxRunner(parse("""(float x, bool go) => (float y, float[n] all) {
        limit = Constant<value_float = 20.0>()
        y, all = Loop("", go, x) <body = b (i, c, v) => (bool d, float w, float s) {
            w = Add(v, v)
            s = Identity(v)
            d = Less(w, limit)
        }>
    }"""))  # fmt: skip
    for go, expected in ((True, [24, [3, 6, 12]]), (False, [3, []])):
        assert [each.tolist() for each in runner({"x": 3.0, "go": go}).values()] == expected


def test_shapes_branches_and_counted_loops_are_recorded():
    runner = OnnxRunner(parse("""(float[a, b] x) => (float[n] y) {
        one = Constant<value_ints = [1]>()
        shape = Shape(x)
        count = ReduceProd(shape)
        flat = Reshape(x, count)
        trips = Gather(shape, one)
        many = Greater(trips, one)
        y = Loop(trips, many, flat) <body = b (i, c, v) => (bool c, float[n] w) {
            w = If(many) <
                then_branch = t () => (float[n] r) { r = Add(v, flat) },
                else_branch = f () => (float[n] r) { r = Neg(v) }>
        }>
    }"""))  # fmt: skip
    recorded = TinyJit(lambda x: runner({"x": x})["y"])
    for step in range(4):
        np.testing.assert_array_equal(recorded(Tensor(X + step)).numpy(), 5 * (X + step).ravel())


def test_a_shape_that_depends_on_data_cannot_be_recorded():
    runner = OnnxRunner(parse("(float[2, 4] x, int64[1] s) => (float[n] y) { y = Reshape(x, s) }"))
    recorded = TinyJit(lambda x, s: runner({"x": x, "s": s})["y"])
    assert recorded(Tensor(X), Tensor([8])).shape == (8,)
    with pytest.raises(JitError, match="Reshape node"):
        recorded(Tensor(X), Tensor([8]))


def test_the_backend_interface():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("ABACUS")
    for inputs in (X, [X], {"x": X}):
        outputs = backend.run_model(linear(), inputs)
        np.testing.assert_array_equal(outputs["y"], X @ WEIGHT)
        assert outputs[0] is outputs["y"]


def test_without_the_plugin_the_import_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "loomgrad_onnx", None)
    monkeypatch.delitem(sys.modules, "loomgrad.nn.onnx")
    with pytest.raises(ModuleNotFoundError, match=r"pip install \./plugins/onnx"):
        importlib.import_module("loomgrad.nn.onnx")


def test_a_damaged_file_loads_or_is_named(tmp_path, mutants):
    text = """(float[n, 2] x, bool c) => (float[n, 2] y) {
        k = Constant<value = float[2] {1.0, 2.0}>()
        h = mine.Leak<slope = 0.5>(x)
        y = If(c) <then_branch = t () => (float[n, 2] r) { r = Gemm<transB = 1>(h, w, k) },
                   else_branch = f () => (float[n, 2] r) { r = Cast<to = 1>(h) }> }
        <domain: "mine", opset_import: ["": 21]>
        Leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }"""
    model, path, refused = parse(text, w=np.eye(2, dtype=np.float32)), tmp_path / "m.onnx", 0
    for data in mutants(model.SerializeToString(), 600):
        path.write_bytes(data)
        try:
            OnnxRunner(path)
        except (FileFormatError, NotImplementedError) as error:
            assert "m.onnx" in str(error)
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(("levels", "cause"), [(30, "1,000,000 nodes"), (500, "64 deep")])
def test_functions_cannot_multiply_without_limit(levels, cause):
    functions = [
        f'<domain: "mine", opset_import: ["mine": 1]> F{at} (a) => (c)'
        f" {{ b = mine.F{at + 1}(a) c = mine.F{at + 1}(b) }}"
        for at in range(levels)
    ]
    with pytest.raises(FileFormatError, match=cause):
        OnnxRunner(parse("(float x) => (float y) { y = mine.F0(x) }" + " ".join(functions)))


@pytest.mark.parametrize("sizes", [(1 << 40, 1 << 40), (-1, 100)])
def test_a_tensor_cannot_claim_another_size(sizes):
    model = linear()
    model.graph.initializer[0].dims[:] = sizes
    with pytest.raises(FileFormatError, match="tensor 'w'"):
        OnnxRunner(model)


@pytest.mark.parametrize("name", ["linear.onnx", "weights.bin"])
def test_a_git_lfs_pointer_is_named(external, lfs_pointer, name):
    (external.parent / name).write_bytes(lfs_pointer)
    with pytest.raises(FileFormatError, match=f"{name} is a Git LFS pointer"):
        OnnxRunner(external)

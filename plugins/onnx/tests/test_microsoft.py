"""The operators of the domain com.microsoft, against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from loomgrad.backend import Contraction
from loomgrad.extend import Built, FileFormatError, clear_caches, collect_events
from loomgrad_onnx import OnnxRunner

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def octets(*shape):
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def weights(*shape):
    """Of 7 bits, since ONNX Runtime's sums saturate on processors without VNNI."""
    return RANDOM.integers(-64, 64, shape).astype(np.int8)


def ints(*values):
    return np.int32(values)


X, ROW, W, IMAGE = floats(2, 3, 16), floats(16), floats(16, 48) / 4, floats(1, 2, 4, 4)
PAST, HALF = floats(2, 2, 2, 4, 8), floats(2, 3, 8)
MASK, IDS = ints([1, 1, 0], [1, 1, 1]), ints([4, 0, 2], [1, 1, 3])
S, Z = np.float32(0.0213), np.uint8(121)
ONE_STEP = np.float32(1 / 256)
COS, SIN = np.cos(angles := floats(9, 8)), np.sin(angles)
WIDE = [floats(2, 3, 64), floats(2, 3, 32), floats(2, 3, 32)]
STEP, CACHE = [x[:, :1] for x in WIDE], [floats(2, 2, 6, 16), floats(2, 2, 6, 16)]
GROUPED = "y, k, v = GroupQueryAttention <num_heads = 4, kv_num_heads = 2"
NBITS = "y = MatMulNBits <K = 40, N = 5, block_size = 16"

CASES = [
    ("y = Gelu", [X]),
    ("y = BiasGelu", [X, ROW]),
    ("y = FastGelu", [X, ROW]),
    ("y = QuickGelu <alpha = 1.0>", [X]),
    ("y, f = SimplifiedLayerNormalization <epsilon = 0.1>", [X, ROW]),
    ('y, "", "", s = SkipLayerNormalization', [X, floats(3, 16), ROW, -ROW, floats(16)]),
    ('y, "", "", s = SkipSimplifiedLayerNormalization <epsilon = 0.1>', [X, X * X, ROW, -ROW]),
    ("y, n, s = EmbedLayerNormalization", [IDS, MASK, W.T, X[0], X[1], ROW, -ROW, MASK]),
    ("y, n = EmbedLayerNormalization", [IDS, None, W.T, W.T, None, ROW, ROW, None, IDS[:1]]),
    (
        "y, n = QEmbedLayerNormalization",
        [IDS, MASK, *octets(3, 5, 16), *octets(2, 16), MASK, *abs(floats(5)) / 99, *octets(5)],
    ),
    ("y = FusedMatMul <alpha = 0.5, transA = 1, transB = 1>", [X, floats(5, 3)]),
    ("y = FusedMatMul <transBatchA = 1, transBatchB = 1, transB = 1>", [X, floats(4, 3, 16)]),
    (
        'y = FusedGemm <activation = "LeakyRelu", activation_alpha = 0.3, transB = 1>',
        [X[0], X[1], floats(3)],
    ),
    (
        'y = FusedConv <activation = "Clip", activation_params = [0.0, 2.0], pads = [1, 1, 1, 1]>',
        [IMAGE, floats(2, 2, 3, 3), floats(2), IMAGE],
    ),
    ("y = Attention <num_heads = 2>", [X, W, floats(48), ints(2, 3)]),
    ("y = Attention <num_heads = 2, scale = 0.2>", [X, W, floats(48), ints(3, 2, 1, 0)]),
    (
        "y = Attention <num_heads = 2, qkv_hidden_sizes = [12, 12, 24], mask_filter_value = -1.0>",
        [X, W, floats(48), RANDOM.integers(0, 2, (2, 3, 3), np.int32), None, floats(1, 2, 3, 3)],
    ),
    (
        "y, p = Attention <num_heads = 2, unidirectional = 1>",
        [X, W, floats(48), np.pad(MASK, [(0, 0), (4, 0)], "reflect"), PAST],
    ),
    (
        "y = QAttention <num_heads = 2>",
        [octets(2, 3, 16), weights(16, 48), W[0], S, abs(W[1]) / 20, MASK, Z, weights(48) // 8],
    ),
    ("y = MultiHeadAttention <num_heads = 2>", [X, -X, HALF, floats(40), MASK, floats(2, 1, 3, 3)]),
    ("y = MultiHeadAttention <num_heads = 2>", [X, *PAST, floats(48)]),
    (
        "y, k, v = MultiHeadAttention <num_heads = 2, unidirectional = 1>",
        [X, -X, X * X, None, None, None, *PAST],
    ),
    ("y = RotaryEmbedding", [WIDE[0], np.int64([2]), COS, SIN]),
    (
        "y = RotaryEmbedding <interleaved = 1, num_heads = 2, rotary_embedding_dim = 8>",
        [floats(2, 2, 3, 16), np.int64(IDS), COS[:, :4], SIN[:, :4]],
    ),
    (f"{GROUPED}, local_window_size = 2>", [*WIDE, None, None, ints(2, 2), ints(3)]),
    (
        f"{GROUPED}, do_rotary = 1, scale = 0.1>",
        [np.concatenate(STEP, 2), None, None, *CACHE, ints(6, 3), ints(7), COS, SIN],
    ),
    (
        f"{GROUPED}, do_rotary = 1, rotary_interleaved = 1>",
        [*(x[:1] for x in WIDE + CACHE), ints(4), ints(5), COS, SIN, np.int64(IDS[:1])],
    ),
    (
        f"{GROUPED}, softcap = 1.5>",
        [*STEP, *CACHE, ints(6, 6), ints(7), None, None, None, floats(2, 1, 1, 7), floats(4)],
    ),
    (f"{GROUPED}, smooth_softmax = 1>", [*WIDE, None, None, ints(2, 2), ints(3)]),
    (f"{GROUPED}, do_rotary = 1>", [*WIDE, *CACHE, ints(2, 1), ints(3), COS, SIN]),
    (f"{GROUPED}, do_rotary = 1>", [*WIDE, *CACHE, ints(2, 2), ints(3), COS, SIN, np.int64(IDS)]),
    (f"{NBITS}>", [floats(2, 3, 40), octets(5, 3, 8), floats(15)]),
    (f"{NBITS}>", [floats(1, 40), octets(5, 3, 8), floats(5, 3), octets(5, 2), None, floats(5)]),
    (f"{NBITS}>", [floats(2, 40), octets(5, 3, 8), floats(15), floats(15)]),
    (f"{NBITS}, bits = 8>", [floats(2, 40), octets(5, 3, 16), floats(15) / 16, octets(15)]),
    (f"{NBITS}, bits = 2>", [floats(2, 40), octets(5, 3, 4), floats(15), octets(5)]),
    ("y = GatherBlockQuantized <block_size = 16>", [octets(5, 24), IDS, floats(5, 3)]),
    (
        "y = GatherBlockQuantized <block_size = 16>",
        [octets(5, 24), IDS, floats(5, 3), octets(5, 2)],
    ),
    ("y = DynamicQuantizeMatMul", [X, weights(16, 48), W[0] / 9, weights(48), W[1]]),
    ("y = DynamicQuantizeMatMul", [0 * X, octets(16, 48), S, None, W[1]]),
    ("y = MatMulIntegerToFloat", [octets(2, 3, 16), octets(16, 48), S, W[0], Z, octets(48), W[1]]),
    ("y = QGemm <transB = 1>", [octets(2, 16), S, Z, weights(3, 16), S, np.int8(3), IDS[0]]),
    ("y = QGemm <alpha = 0.5>", [octets(2, 16), S, Z, octets(16, 3), S, Z, None, 9 * S, Z]),
    ("y = QLinearAdd", [octets(2, 9), S, Z, octets(9), S / 3, Z - 9, S * 1.7, Z]),
    ("y = QLinearMul", [weights(2, 9), S, np.int8(0), weights(9), S, np.int8(4), S, np.int8(-3)]),
    ("y = QLinearSigmoid", [octets(9), S, Z, S / 4, None]),
    ("y = QLinearLeakyRelu <alpha = 0.3>", [octets(9), S, Z, S * 1.3, Z]),
    ("y = QLinearSoftmax <axis = 1, opset = 13>", [octets(2, 5, 2), S, Z, ONE_STEP, Z - Z]),
    ("y = QLinearGlobalAveragePool <channels_last = 1>", [octets(1, 3, 3, 4), S, Z, S / 2, Z]),
    ("y = QLinearConcat <axis = 1>", [S, Z, octets(2, 3), S / 3, Z, octets(2, 2), S, Z - 9]),
    ("y = QuantizeLinear", [X, S, np.int16(5)]),
    ("y = DequantizeLinear <axis = 0>", [octets(16, 2), ROW, octets(16)]),
]


def model_of(text, inputs):
    given = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    node = onnx.parser.parse_node(text + " ()")
    node.input.extend("" if x is None else f"x{at}" for at, x in enumerate(inputs))
    node.domain = "" if node.op_type == "SimplifiedLayerNormalization" else "com.microsoft"
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph([node], "case", declared, outputs)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), given


@pytest.mark.extended
@pytest.mark.parametrize(("text", "inputs"), CASES, ids=[case[0] for case in CASES])
def test_a_node_matches_onnx_runtime(text, inputs):
    model, given = model_of(text, inputs)
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    for got, want in zip(OnnxRunner(model)(given).values(), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize("kind", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_a_stored_table_of_four_bits_is_gathered(kind):
    inputs = [octets(5, 32) % 16, IDS, floats(5, 2)]
    model, given = model_of("y = GatherBlockQuantized <block_size = 16>", inputs)
    table = given.pop("x0").astype(helper.tensor_dtype_to_np_dtype(kind))
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "x0"))
    del model.graph.input[0]
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    np.testing.assert_allclose(OnnxRunner(model)(given)["y"].numpy(), expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "inputs", "error", "cause"),
    [
        (
            "y = Attention <num_heads = 2, do_rotary = 1>",
            [X, W],
            NotImplementedError,
            "do_rotary=1",
        ),
        (f"{NBITS}>", [X, X, X, None, IDS], NotImplementedError, "the input g_idx"),
        (f"{GROUPED}, kv_cache_bit_width = 4>", [X] * 7, NotImplementedError, "kv_cache_bit_width"),
        ("y = RotaryEmbedding <interleaved = 2>", [X] * 4, NotImplementedError, "interleaved=2"),
        ("y = MoE", [X], NotImplementedError, "com.microsoft.MoE"),
        ("y = Attention", [X, W], FileFormatError, "num_heads"),
        ("y = Attention <num_heads = 2.0>", [X, W], FileFormatError, "num_heads .* must be INT"),
        ("y = FusedConv <pads = 3>", [X, W], FileFormatError, "pads .* must be INTS"),
        ("y = FusedMatMul", [None, W], FileFormatError, "lacks the input a"),
        ("y = BiasGelu", [X, X, X], FileFormatError, "too many"),
    ],
)
def test_what_cannot_be_applied_is_named_at_loading(text, inputs, error, cause):
    with pytest.raises(error, match=cause):
        OnnxRunner(model_of(text, inputs)[0])


@pytest.mark.parametrize(
    ("text", "inputs", "cause"),
    [
        (f"{GROUPED}>", [*STEP, *CACHE, ints(7, 3), ints(7)], "seqlens_k"),
        ("y = RotaryEmbedding <rotary_embedding_dim = -1>", [X, ints(2), COS, SIN], "dim of -1"),
        ("y = MatMulNBits <K = 16, N = 5, block_size = 0>", [X, octets(5, 8), ROW], "positive"),
        (f"{GROUPED}, softcap = -1.0>", [*STEP, *CACHE, ints(6, 3), ints(7)], "softcap"),
        (f"{GROUPED}>", [*STEP[:2], None, *CACHE, ints(6, 3), ints(7)], "key and value"),
        (f"{GROUPED}>", [*STEP, CACHE[0], None, ints(6, 3), ints(7)], "past_key and past_value"),
        ("y = MultiHeadAttention <num_heads = 2>", [X, X, X, *[None] * 3, PAST[0]], "past_value"),
        ("y = RotaryEmbedding <rotary_embedding_dim = 8>", [X, ints(2), COS, SIN], "8 columns"),
        (f"{NBITS}>", [floats(2, 40), octets(5, 3, 8), floats(15), octets(15)], "zero_points"),
        ("y = GatherBlockQuantized", [octets(5, 24), IDS, floats(5, 3)], "block_size of 128"),
        ("y = QGemm", [octets(2, 2), S, Z, octets(2, 2), S, Z, None, S], "y_zero_point"),
    ],
)
def test_impossible_sizes_are_an_error(text, inputs, cause):
    model, given = model_of(text, inputs)
    with pytest.raises(ValueError, match=cause):
        OnnxRunner(model)(given)["y"].numpy()


def test_a_causal_mask_with_no_one_meaning_is_refused():
    text = "y = MultiHeadAttention <num_heads = 2, unidirectional = 1>"
    model, given = model_of(text, [X[:, :2], X, X])
    with pytest.raises(NotImplementedError, match="more new keys than queries"):
        OnnxRunner(model)(given)


def test_packed_queries_keys_and_values():
    """ONNX Runtime runs them only on a GPU, so it gets them apart."""
    text, packed = "y = MultiHeadAttention <num_heads = 2>", floats(2, 3, 2, 3, 8)
    apart = [packed[:, :, :, at].reshape(2, 3, 16) for at in range(3)]
    model, given = model_of(text, apart)
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    for inputs in [packed], [apart[0], packed[:, :, :, 1:].copy()]:
        model, given = model_of(text, inputs)
        np.testing.assert_allclose(OnnxRunner(model)(given)["y"].numpy(), expected, atol=1e-5)


@pytest.mark.parametrize("bounds", [(-64, 64), (-128, 127)])
def test_a_quantised_product_multiplies_bytes(bounds):
    """Which is what lets a backend use its dot instructions."""
    inputs = [floats(40, 64), weights(64, 48), W[0], weights(48)]
    inputs[1][:2, 0] = bounds[0], 0  # beside a zero, it saturates no sum in ONNX Runtime
    model, given = model_of("y = DynamicQuantizeMatMul", inputs)
    model.graph.initializer.append(onnx.numpy_helper.from_array(given.pop("x1"), "x1"))
    del model.graph.input[1]
    clear_caches()
    with collect_events() as events:
        actual = OnnxRunner(model)(given)["y"].numpy()
    kernels = [event.kernel for event in events if isinstance(event, Built)]
    [product] = [each for each in kernels if isinstance(each, Contraction)]
    assert {(x.vmin, x.vmax) for x in (product.a, product.b)} == {(0, 255), bounds}
    [expected] = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.extended
def test_a_growing_cache_compiles_nothing_new():
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        step (float[2, 1, 128] x, float[2, 2, n, 16] k, float[2, 2, n, 16] v, int32[2, t] mask,
              float[9, 8] cos, float[9, 8] sin) => (y, keys, values) {
            one = Constant <value = int32 {1}> ()
            lengths = ReduceSum <keepdims = 0> (mask, axes)
            last = Sub (lengths, one)
            size = Shape <start = 1> (mask)
            total = Cast <to = 6> (size)
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (x, , , k, v, last, total, cos, sin)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.int64([1]), "axes"))
    runner, session = OnnxRunner(model), onnxruntime.InferenceSession(model.SerializeToString())
    k, v = floats(2, 2, 2, 2, 16)
    for total in range(3, 8):
        mask = np.int32(np.arange(total) < [[total], [total - 1]])
        given = {"x": floats(2, 1, 128), "k": k, "v": v, "mask": mask, "cos": COS, "sin": SIN}
        with collect_events() as events:
            actual = [each.numpy() for each in runner(given).values()]
        _, k, v = expected = session.run(None, given)
        for got, want in zip(actual, expected, strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
    assert not any(isinstance(event, Built) for event in events)

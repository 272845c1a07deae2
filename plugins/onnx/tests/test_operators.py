"""What onnx's node tests leave out (old opsets, rare attributes), against ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from loomgrad import Tensor
from loomgrad_onnx import backend

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape).astype(np.float32)


def scales(*values):
    return np.float32(values)


def ints(*values):
    return np.int64(values)


def octets(*shape):
    return RANDOM.integers(0, 256, shape).astype(np.uint8)


def recurrent(gates, ways):
    """X, W, R, B, the sequences' lengths and the first hidden state."""
    weights = [floats(ways, gates * 3, 2), floats(ways, gates * 3, 3), floats(ways, gates * 6)]
    return [floats(4, 3, 2), *weights, np.int32([4, 1, 3]), floats(ways, 3, 3)]


IMAGE = floats(2, 2, 5, 6)
ONE = np.float32(0.05)
BOTH = 'direction = "bidirectional", hidden_size = 3'

# The opset, the node's outputs, operator and attributes, and its inputs.
CASES = [
    (11, "y = Softmax", [floats(2, 3, 4)]),
    (11, "y = LogSoftmax <axis = 0>", [floats(2, 3)]),
    (13, "y = LogSoftmax", [np.float32([[1, 1, 0], [-np.inf, 2, 3]])]),
    (11, "y = Hardmax", [floats(2, 3, 4)]),
    (6, "y = Clip <min = -0.5>", [floats(9)]),
    (9, "y = Slice <starts = [1], ends = [-1], axes = [1]>", [floats(2, 5)]),
    (13, "y = Slice", [floats(5), ints(-9), ints(-99), ints(0), ints(-1)]),
    (10, "y = Pad <pads = [1, 0, 0, 2], value = 1.5>", [floats(2, 3)]),
    (19, 'y = Pad <mode = "edge">', [floats(3, 4), ints(-1, 2, 2, -1)]),
    (19, 'y = Pad <mode = "wrap">', [floats(3), ints(7, 5)]),
    (11, "y, z = Split <split = [1, 3], axis = -1>", [floats(2, 4)]),
    (11, "y = Squeeze <axes = [-1]>", [floats(1, 3, 1)]),
    (11, "y = Unsqueeze <axes = [-1, 0]>", [floats(2, 3)]),
    (11, "y = ReduceSum <axes = [1], keepdims = 0>", [floats(2, 3)]),
    (13, "y = ReduceMean", [ints(2**40, 5, -1)]),
    (9, "y, z = TopK <k = 2>", [floats(2, 5)]),
    (13, "y = Pow", [ints(2, 3, 10), scales(0.5, 1.5, 2)]),
    (13, "y = GatherND <batch_dims = 1>", [floats(2, 3, 4), ints(0, -1, 2, 1).reshape(2, 2, 1)]),
    (16, 'y = ScatterND <reduction = "add">', [floats(3, 2), ints([-1, 0], [2, 0]), floats(2)]),
    (11, "y, a, b, c = Unique <axis = 0, sorted = 0>", [ints([2, 1], [1, 3], [2, 1], [1, 2])]),
    (13, "y = Det", [floats(2, 4, 4)]),
    (9, 'y = Upsample <mode = "linear">', [IMAGE, scales(1, 1, 2, 1.5)]),
    (10, "y = Resize", [IMAGE, scales(1, 1, 2, 3)]),
    (13, "y = Resize", [floats(10), None, scales(0.7)]),
    (13, 'y = Resize <mode = "linear">', [IMAGE, None, None, ints(2, 2, 3, 11)]),
    (
        13,
        'y = Conv <auto_pad = "SAME_UPPER", strides = [2, 3], group = 2>',
        [IMAGE, floats(4, 1, 2, 4)],
    ),
    (
        13,
        "y = Conv <pads = [0, 1, 2, 0], dilations = [2, 1]>",
        [IMAGE, floats(3, 2, 2, 2), floats(3)],
    ),
    (
        13,
        'y = ConvTranspose <auto_pad = "SAME_LOWER", strides = [2, 2]>',
        [IMAGE, floats(2, 1, 3, 3)],
    ),
    (
        13,
        "y = ConvTranspose <output_shape = [10, 11], strides = [2, 2]>",
        [IMAGE, floats(2, 1, 3, 4), floats(1)],
    ),
    (13, "y, z = MaxPool <kernel_shape = [2, 3], pads = [1, 0, 0, 1]>", [IMAGE]),
    (13, "y, z = MaxPool <kernel_shape = [2, 2], storage_order = 1>", [IMAGE]),
    (
        19,
        "y = AveragePool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1],"
        " ceil_mode = 1, count_include_pad = 1>",
        [IMAGE],
    ),
    (18, "y = LpPool <kernel_shape = [2, 3], strides = [2, 2], ceil_mode = 1, p = 3>", [IMAGE]),
    (13, "y = LRN <size = 3, alpha = 0.5>", [floats(1, 5, 2, 2)]),
    (17, "y = LayerNormalization", [floats(2, 8) + 30, floats(8)]),
    (
        16,
        'y = GridSample <padding_mode = "reflection", mode = "bicubic">',
        [IMAGE, floats(2, 3, 2, 2)],
    ),
    (
        16,
        "y = RoiAlign <output_height = 2, output_width = 3>",
        [IMAGE, scales([0, 1, 5, 4.5], [-2, 0, 8, 2]), ints(1, 0)],
    ),
    (10, "y = RoiAlign <sampling_ratio = 2>", [IMAGE, scales([1, 1, 1.5, 4]), ints(1)]),
    (13, "y = MatMulInteger", [octets(2, 3, 5), octets(5, 4), np.uint8(7), octets(4)]),
    (
        13,
        "y = QLinearConv <pads = [1, 1, 1, 1]>",
        [
            octets(1, 2, 4, 4),
            ONE,
            np.uint8(99),
            octets(3, 2, 2, 2),
            scales(1e-3, 2e-3, 3e-3),
            np.uint8([128] * 3),
            ONE,
            np.uint8(120),
            np.int32([900, -700, 5]),
        ],
    ),
    (21, "y = DequantizeLinear <block_size = 2>", [octets(2, 5), floats(2, 3), octets(2, 3)]),
    (14, f'y, h = RNN <{BOTH}, activations = ["Relu", "Tanh"]>', recurrent(1, 2)),
    (14, f"y, h = GRU <{BOTH}, linear_before_reset = 1>", recurrent(3, 2)),
    (14, 'y, h = GRU <direction = "reverse", hidden_size = 3, clip = 0.5>', recurrent(3, 1)),
    (14, f"y, h, c = LSTM <{BOTH}>", [*recurrent(4, 2), floats(2, 3, 3), floats(2, 9)]),
    (14, "y, h, c = LSTM <hidden_size = 3, clip = 0.5, input_forget = 1>", recurrent(4, 1)),
    (17, "y = DFT <onesided = 1>", [floats(2, 5, 1), np.int64(8)]),
    (17, "y = STFT", [floats(1, 20, 1), np.int64(3), floats(8)]),
]


@pytest.mark.parametrize(("opset", "text", "inputs"), CASES, ids=[case[1] for case in CASES])
def test_a_node_matches_onnx_runtime(opset, text, inputs):
    given = {f"x{at}": np.asarray(x) for at, x in enumerate(inputs) if x is not None}
    node = onnx.parser.parse_node(text + " ()")
    node.input.extend("" if x is None else f"x{at}" for at, x in enumerate(inputs))
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in given.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    model = helper.make_model(
        helper.make_graph([node], "case", declared, outputs),
        opset_imports=[helper.make_opsetid("", opset)],
        ir_version=10,
    )
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, given)
    actual = backend.run_node(node, given.values(), opset_version=opset)
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)


@pytest.mark.parametrize(
    ("text", "mean", "deviation"),
    [
        ("y = Bernoulli (x)", 0.25, 0.433),
        ("y = RandomUniformLike <low = 1.0, high = 3.0> (x)", 2, 0.577),
        ("y = RandomNormalLike <mean = -1.0, scale = 0.5> (x)", -1, 0.5),
        ("y = Dropout (x, ratio, training)", 0.25, 0.144),
    ],
)
def test_random_operators_have_their_distributions(text, mean, deviation):
    Tensor.manual_seed(0)
    node = onnx.parser.parse_node(text)
    inputs = [np.full(20_000, 0.25, np.float32), np.float32(0.25), np.True_]
    [y] = backend.run_node(node, inputs[: len(node.input)])
    np.testing.assert_allclose([y.mean(), y.std()], [mean, deviation], atol=0.015)

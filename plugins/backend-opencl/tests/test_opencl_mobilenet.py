"""MobileNetV2 from ONNX, with random weights. `MOBILENET=full` gives it its real size."""

import os

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from loomgrad import Context
from loomgrad.extend import Built, clear_caches, collect_events
from loomgrad.nn.onnx import OnnxRunner

# The side of the picture; the channels of the stem, of the head and of the classes; and each
# stage's expansion, channels, blocks and stride.
SIZES = {
    "small": (32, 8, 32, 10, [(1, 4, 1, 1), (6, 6, 2, 2)]),
    "full": (
        224, 32, 1280, 1000,
        [(1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
         (6, 320, 1, 1)],
    ),
}  # fmt: skip


def mobilenet(side, stem, head, classes, stages):
    random, nodes, weights = np.random.default_rng(0), [], []

    def constant(values):
        weights.append(numpy_helper.from_array(np.float32(values), f"weight{len(weights)}"))
        return weights[-1].name

    def node(op, *inputs, **attributes):
        nodes.append(helper.make_node(op, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(*shape):
        weight = random.normal(size=shape) * np.sqrt(2 / np.prod(shape[1:]))
        return constant(weight), constant(random.normal(size=shape[0]) / 10)

    def convolution(x, inputs, outputs, size=1, stride=1, groups=1, is_linear=False):
        parameters, pads = layer(outputs, inputs // groups, size, size), [size // 2] * 4
        x = node("Conv", x, *parameters, strides=[stride] * 2, pads=pads, group=groups)
        return x if is_linear else node("Clip", x, constant(0), constant(6))

    x, channels = convolution("picture", 3, stem, 3, 2), stem
    for expansion, outputs, blocks, stride in stages:
        for block in range(blocks):
            wide = channels * expansion
            y = convolution(x, channels, wide) if expansion > 1 else x
            y = convolution(y, wide, wide, 3, 1 if block else stride, groups=wide)
            y = convolution(y, wide, outputs, is_linear=True)
            x, channels = node("Add", x, y) if block else y, outputs
    x = node("Flatten", node("GlobalAveragePool", convolution(x, channels, head)))
    logits = node("Gemm", x, *layer(classes, head), transB=1)
    picture = helper.make_tensor_value_info("picture", TensorProto.FLOAT, [1, 3, side, side])
    output = helper.make_tensor_value_info(logits, TensorProto.FLOAT, [1, classes])
    return helper.make_model(helper.make_graph(nodes, "mobilenet", [picture], [output], weights))


@pytest.mark.extended
def test_mobilenet_through_images_matches_the_cpu(opencl):
    side, *others = SIZES[os.environ.get("MOBILENET", "small")]
    model = mobilenet(side, *others)
    pictures = np.random.default_rng(1).normal(size=(3, 1, 3, side, side)).astype(np.float32)

    def logits():
        run = OnnxRunner(model)  # which runs the nodes, records them, and then replays
        return [run({"picture": each})[run.graph_outputs[0]].numpy() for each in pictures]

    with Context(DEVICE="CPU"):
        expected = np.array(logits())
    clear_caches()
    with Context(IMAGE=1), collect_events() as events:
        got = np.array(logits())
    assert expected.std(axis=0).mean() > 1e-3 * np.abs(expected).max()  # the picture matters
    np.testing.assert_allclose(got, expected, rtol=0, atol=2e-5 * np.abs(expected).max())
    kernels = {event.sources for event in events if isinstance(event, Built)}
    plain = [each[0].signature.name for each in kernels if "read_imageui" not in each[0].text]
    assert len(plain) <= 1 < len(kernels)  # all but the pool

"""A published model, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from onnxruntime.transformers.optimizer import optimize_model
from tokenizers import Tokenizer

from loomgrad import Tensor, TinyJit
from loomgrad.nn.onnx import OnnxRunner

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PAIRS = [
    ["The cat sat on the mat.", "A compiler fuses kernels."],
    ["The dog lay on the rug.", "Rain is likely."],
    ["Good morning.", "A bird sang in the tree."],
]


def encode(sentences):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()
    encoded = tokenizer.encode_batch(sentences)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    return {
        name: np.array([getattr(each, field) for each in encoded], np.int64)
        for name, field in fields.items()
    }


@pytest.fixture(scope="module")
def models():
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    return OnnxRunner(path), onnxruntime.InferenceSession(path)


def check(outputs, session, inputs, atol=2e-5):
    [expected] = session.run(None, inputs)
    actual = outputs["last_hidden_state"].numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=atol, strict=True)


@pytest.mark.parametrize(
    "sentences", [PAIRS[0], ["One sentence, of quite another length than those."]]
)
def test_it_matches_at_any_batch_size_and_length(models, sentences):
    runner, session = models
    inputs = encode(sentences)
    check(runner(inputs), session, inputs)


def test_it_replays_under_the_jit(models):
    runner, session = models
    embed, recordings = TinyJit(lambda **inputs: runner(inputs)), []
    for sentences in PAIRS:
        inputs = encode(sentences)
        check(embed(**{name: Tensor(x) for name, x in inputs.items()}), session, inputs)
        recordings.append(embed.jit_cache)
    assert recordings[1]
    assert recordings[-1] is recordings[1]


@pytest.fixture(scope="module")
def optimised(tmp_path_factory):
    path = str(tmp_path_factory.mktemp("minilm") / "optimised.onnx")
    published = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    optimize_model(published, "bert", opt_level=0).save_model_to_file(path)
    return path


@pytest.mark.extended
def test_it_matches_when_optimised_and_in_four_bits(optimised, tmp_path):
    quantizer = MatMulNBitsQuantizer(optimised, block_size=32)
    quantizer.process()
    quantizer.model.save_model_to_file(path := str(tmp_path / "4-bit.onnx"))
    kinds = {node.op_type for node in quantizer.model.nodes()}
    assert kinds >= {"MatMulNBits", "Attention", "SkipLayerNormalization", "BiasGelu"}
    runner, session = OnnxRunner(path), onnxruntime.InferenceSession(path)
    for inputs in map(encode, PAIRS):
        # From a run in float64, ONNX Runtime is off by up to 1e-5 here, and loomgrad by 2e-5.
        check(runner(inputs), session, inputs, atol=5e-5)


@pytest.mark.extended
def test_it_matches_in_dynamic_int8(optimised, tmp_path):
    """An activation that rounds the other way moves all later ones, so the scale of the comparison
    is what quantising does to the result."""
    path, inputs = tmp_path / "int8.onnx", encode(PAIRS[0])
    options = {"DefaultTensorType": 1}
    quantize_dynamic(optimised, path, per_channel=True, reduce_range=True, extra_options=options)
    [exact], [expected] = (
        onnxruntime.InferenceSession(each).run(None, inputs) for each in (optimised, path)
    )
    actual = OnnxRunner(path)(inputs)["last_hidden_state"].numpy()
    assert np.linalg.norm(actual - expected) < 0.6 * np.linalg.norm(exact - expected)

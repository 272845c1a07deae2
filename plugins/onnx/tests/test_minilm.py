"""A published model, against ONNX Runtime."""

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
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


def check(outputs, session, inputs):
    [expected] = session.run(None, inputs)
    actual = outputs["last_hidden_state"].numpy()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=2e-5, strict=True)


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

"""Image, text and speech models against transformers on the same random weights."""

import pytest
import torch
import transformers

from loomgrad import Tensor, dtypes
from loomgrad_models.bert import Bert
from loomgrad_models.clip import Clip
from loomgrad_models.errors import ModelError
from loomgrad_models.speech import Whisper
from loomgrad_models.vision import EfficientNet, ResNet

TOWER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
TOKENS = torch.tensor([[1, 7, 30, 12, 49], [1, 9, 49, 0, 0]], dtype=torch.int32)


@pytest.fixture
def pair(randomized, tmp_path):
    def make(kind, reference):
        randomized(reference).save_pretrained(tmp_path)
        return kind.from_pretrained(tmp_path), reference

    return make


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(1))


def test_resnet_with_bottlenecks(pair, close, tmp_path):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2], id2label=dict(enumerate("abc"))
    )
    model, reference = pair(ResNet, transformers.ResNetForImageClassification(config))
    images = normal(2, 3, 30, 34)
    close(model(Tensor(images.numpy())), reference(images).logits)
    assert model.labels == ["a", "b", "c"]
    narrow = ResNet.from_pretrained(tmp_path, "bfloat16")
    assert narrow.stem.normalization.running_var.dtype is dtypes.float32
    assert narrow(Tensor(images.numpy()).bfloat16()).dtype is dtypes.bfloat16


def test_efficientnet(pair, close):
    config = transformers.EfficientNetConfig(
        width_coefficient=0.5,
        depth_coefficient=1.2,
        hidden_dim=640,
        kernel_sizes=[3, 5, 3],
        in_channels=[32, 16, 40],
        out_channels=[16, 40, 56],
        strides=[1, 2, 2],
        num_block_repeats=[1, 1, 1],
        expand_ratios=[1, 6, 6],
        depthwise_padding=[4],
        num_labels=5,
    )
    model, reference = pair(EfficientNet, transformers.EfficientNetForImageClassification(config))
    images = normal(2, 3, 36, 36)
    close(model(Tensor(images.numpy())), reference(images).logits)
    ends = [block.projection for block in reference.efficientnet.encoder.blocks]
    found = [(block.dropout, block.narrow.normalization.momentum) for block in model.blocks]
    assert found == [(each.dropout.p, each.project_bn.momentum) for each in ends]


def test_bert_with_padding_and_token_types(pair, close):
    config = transformers.BertConfig(vocab_size=50, max_position_embeddings=8, **TOWER)
    model, reference = pair(Bert, transformers.BertModel(config))
    inputs = TOKENS, (TOKENS != 0).int(), TOKENS % 2
    close(model(*(Tensor(each.numpy()) for each in inputs)), reference(*inputs).last_hidden_state)
    with pytest.raises(ModelError, match="9 tokens, past the context length of 8"):
        model(Tensor([[1] * 9]))


@pytest.mark.parametrize(
    "text",
    [{"hidden_act": "quick_gelu", "eos_token_id": 2}, {"hidden_act": "gelu", "eos_token_id": 49}],
    ids=["CLIP", "OpenCLIP"],
)
def test_clip(pair, close, text):
    config = transformers.CLIPConfig(
        text_config=TOWER | text | {"vocab_size": 50, "bos_token_id": 1},
        vision_config=TOWER | {"image_size": 16, "patch_size": 8, "hidden_act": text["hidden_act"]},
        projection_dim=16,
    )
    model, reference = pair(Clip, transformers.CLIPModel(config))
    images = normal(3, 3, 16, 16)
    expected = reference(TOKENS, images).logits_per_image
    close(model(Tensor(images.numpy()), Tensor(TOKENS.numpy())), expected)


def test_whisper(pair, close):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    config = transformers.WhisperConfig(
        vocab_size=50,
        pad_token_id=0,
        num_mel_bins=8,
        d_model=32,
        max_source_positions=10,
        **{f"{part}_{name}": sizes[name] for part in ("encoder", "decoder") for name in sizes},
    )
    model, reference = pair(Whisper, transformers.WhisperForConditionalGeneration(config))
    sound = normal(2, 8, 20)
    expected = reference(sound, decoder_input_ids=TOKENS).logits
    close(model(Tensor(sound.numpy()), Tensor(TOKENS.numpy())), expected)

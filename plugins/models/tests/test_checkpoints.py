"""Every tensor of a checkpoint is applied, known to be harmless, or refused by name."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from loomgrad import Tensor
from loomgrad_models.bert import Bert, MaskedBert
from loomgrad_models.errors import ModelError
from loomgrad_models.language import load

TOKENS = [[5, 80, 17, 200, 33, 9, 141]]
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def llama(small):
    return small("llama", num_hidden_layers=1)


@pytest.fixture
def saved(llama, tmp_path, update_json):
    """The Llama's folder with some tensors added, changed or (by None) removed, and settings."""

    def save(changes, **settings):
        for name in ("config.json", "tokenizer.json"):
            shutil.copy(llama[0] / name, tmp_path)
        tensors = llama[1].state_dict() | changes
        kept = {name: each.clone() for name, each in tensors.items() if each is not None}
        save_file(kept, tmp_path / "model.safetensors")
        update_json(tmp_path / "config.json", **settings)
        return tmp_path

    return save


@pytest.fixture
def agrees(llama, close):
    """Compares a folder's logits with those of the Llama, when that has some other weights."""

    def compare(folder, weights):
        reference = copy.deepcopy(llama[1])
        reference.load_state_dict(weights, strict=False)
        close(load(folder)[0](Tensor(TOKENS)), reference(torch.tensor(TOKENS)).logits)

    return compare


def quantized(weights, block, suffix):
    """The tensors to store, with one scale for each block, and the weights that they stand for."""
    stored, meant = {}, {}
    for name, weight in weights.items():
        if "_proj" in name:
            height, width = (size or whole for size, whole in zip(block, weight.shape, strict=True))
            scale = torch.max_pool2d(weight.abs()[None], (height, width), ceil_mode=True)[0] / 448
            spread = torch.kron(scale, torch.ones(height, width))[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name + suffix] = scale.squeeze() if scale.numel() == 1 else scale
            stored[name.replace("weight", "input_scale")] = torch.tensor(0.1)
            meant[name] = stored[name].float() * spread
    return stored, meant


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8} | weights}
    settings = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return settings | {"config_groups": {"group_0": group}, "ignore": ["lm_head"]}


@pytest.mark.parametrize(
    ("block", "suffix", "method"),
    [
        ((None, None), "_scale", {"quant_method": "fp8", "activation_scheme": "static"}),
        ((1, None), "_scale", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ((12, 20), "_scale_inv", {"quant_method": "fp8", "weight_block_size": [12, 20]}),
        ((12, 20), "_scale", compressed(strategy="block", block_structure=[12, 20])),
        ((1, 16), "_scale", compressed(strategy="group", group_size=16)),
    ],
)
def test_fp8_scales_are_applied(llama, saved, agrees, block, suffix, method):
    stored, meant = quantized(llama[1].state_dict(), block, suffix)
    agrees(saved(stored, quantization_config=method), meant)


@pytest.mark.parametrize(
    ("changes", "method", "cause"),
    [
        ({}, None, "tensor .*_scale, which this model cannot apply"),
        ({}, {"quant_method": "gptq", "bits": 4}, "'gptq'.*quantization_config"),
        ({}, compressed(type="int"), "'int'.*quantization_config"),
        ({}, compressed() | {"transform_config": {"u": 1}}, "quantization_config.transform_config"),
        ({QUERY + "_scale": None}, compressed(), f"lacks the tensor {QUERY}_scale"),
        ({QUERY + "_scale": torch.ones(2, 2)}, compressed(), f"how to apply {QUERY}_scale"),
        ({QUERY + "_zero_point": torch.ones(32, 1)}, compressed(), f"{QUERY}_zero_point"),
    ],
)
def test_other_quantization_is_refused(llama, saved, changes, method, cause):
    stored = quantized(llama[1].state_dict(), (1, None), "_scale")[0]
    with pytest.raises(ModelError, match=cause):
        load(saved(stored | changes, quantization_config=method))


@pytest.mark.parametrize(
    "name", ["lm_head.bias", "model.layers.0.self_attn.q_norm.weight", f"{QUERY[:-6]}bias"]
)
def test_a_tensor_that_nothing_takes_is_refused(saved, name):
    with pytest.raises(ModelError, match=f"has the tensor {name}"):
        load(saved({name: torch.ones(32)}))


def test_buffers_and_other_heads_are_harmless(saved, agrees):
    names = "model.layers.0.self_attn.rotary_emb.inv_freq", "v_head.summary.weight"
    agrees(saved(dict.fromkeys(names, torch.ones(4))), {})


def test_a_tensor_that_the_index_omits_is_seen(llama, tmp_path):
    folder = shutil.copytree(llama[0], tmp_path / "a")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    shard = folder / index["weight_map"][QUERY]
    save_file(load_file(shard) | {"lm_head.bias": torch.ones(257)}, folder / "new")
    (folder / "new").replace(shard)
    with pytest.raises(ModelError, match=r"lm_head\.bias"):
        load(folder)


def test_a_stored_head_overrules_the_tie(saved, agrees):
    agrees(saved({}, tie_word_embeddings=True), {})


@pytest.mark.parametrize("changes", [{}, {"model.embed_tokens.weight": None}])
def test_a_tied_head_may_be_stored(llama, saved, agrees, changes):
    head = {"lm_head.weight": llama[1].model.embed_tokens.weight}
    agrees(folder := saved(head | changes, tie_word_embeddings=True), head)
    assert load(folder)[0].lm_head is None


def test_an_adapter_is_refused(saved, update_json):
    update_json((folder := saved({})) / "adapter_config.json", peft_type="LORA")
    with pytest.raises(ModelError, match="adapter_config"):
        load(folder)


def test_bert_accounts_for_its_heads(tmp_path):
    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8, "vocab_size": 9}
    reference = transformers.BertForPreTraining(
        transformers.BertConfig(num_hidden_layers=1, **sizes)
    )
    reference.config.save_pretrained(tmp_path)

    def save(changes):
        tensors = {name: each.clone() for name, each in (reference.state_dict() | changes).items()}
        save_file(tensors, tmp_path / "model.safetensors")

    save({"bert.embeddings.position_ids": torch.arange(512)[None]})
    assert MaskedBert.from_pretrained(tmp_path).head_bias.tolist() == [0] * 9
    save({"cls.predictions.decoder.weight": torch.ones(9, 8)})
    assert len(Bert.from_pretrained(tmp_path).blocks) == 1
    with pytest.raises(ModelError, match=r"cls\.predictions\.decoder\.weight"):
        MaskedBert.from_pretrained(tmp_path)
    save({"embeddings.LayerNorm.gamma": torch.ones(8)})
    with pytest.raises(ModelError, match=r"embeddings\.LayerNorm\.weight under two names"):
        Bert.from_pretrained(tmp_path)

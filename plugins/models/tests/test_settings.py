"""Every setting that changes the maths is applied, or refused by name."""

import inspect
import json

import diffusers
import pytest
import torch
import transformers

from loomgrad import Tensor, nn
from loomgrad.helpers import get_child
from loomgrad_models import bert, clip, diffusion, language, speech, vision
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder

TOKENS = torch.tensor([[1, 7, 30, 12, 0]], dtype=torch.int32)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "vocab_size": 50, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def read(tmp_path):
    def parse(kind, settings):
        (tmp_path / "config.json").write_text(json.dumps(settings))
        return Folder(tmp_path).json("config.json", kind)

    return parse


def defaults_of(reference):
    if issubclass(reference, transformers.PreTrainedConfig):
        return reference().to_dict()
    parameters = list(inspect.signature(reference.__init__).parameters.values())[1:]
    return {each.name: each.default for each in parameters} | {"_class_name": reference.__name__}


@pytest.mark.parametrize(
    ("kind", "reference"),
    [
        (language.GPT2Config, transformers.GPT2Config),
        (language.LlamaConfig, transformers.LlamaConfig),
        (language.LlamaConfig, transformers.Qwen2Config),
        (bert.BertConfig, transformers.BertConfig),
        (clip.ClipConfig, transformers.CLIPConfig),
        (speech.WhisperConfig, transformers.WhisperConfig),
        (vision.ResNetConfig, transformers.ResNetConfig),
        (vision.EfficientNetConfig, transformers.EfficientNetConfig),
        *(
            (diffusion.NoiseSchedule, getattr(diffusers, f"{name}Scheduler"))
            for name in ["PNDM", "DDIM", "DDPM", "DPMSolverMultistep", "UniPCMultistep"]
        ),
    ],
)
def test_what_the_reference_writes_is_read(read, kind, reference):
    settings = defaults_of(reference)
    config = read(kind, settings)
    numbers = [key for key in kind.__struct_fields__ if isinstance(settings.get(key), int | float)]
    assert {key: getattr(config, key) for key in numbers} == {key: settings[key] for key in numbers}


@pytest.mark.parametrize(
    ("kind", "settings", "name"),
    [
        (language.GPT2Config, {"is_causal": False}, "is_causal"),
        (language.LlamaConfig, {"is_causal": False}, "is_causal"),
        (language.LlamaConfig, {"sliding_window": 16}, "sliding_window"),
        (language.LlamaConfig, {"layer_types": ["sliding_attention"]}, "layer_types"),
        (language.LlamaConfig, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (language.LlamaConfig, {"rope_interleaved": True}, "rope_interleaved"),
        (language.LlamaConfig, {"final_logit_softcapping": 30}, "final_logit_softcapping"),
        (language.LlamaConfig, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        (language.LlamaConfig, {"rope_scaling": {"alpha": 2}}, "rope_scaling.alpha"),
        (bert.BertConfig, {"is_causal": True}, "is_causal"),
        (bert.BertConfig, {"pruned_heads": {"0": [1]}}, "pruned_heads"),
        (clip.ClipConfig, {"text_config": {"use_attention_mask": True}}, "text_config.use_att"),
        (clip.ClipTextConfig, {"model_type": "siglip_text_model"}, "model_type"),
        (vision.resnet.TimmConfig, {"architecture": "resnet18", "global_pool": "max"}, "global_p"),
        (
            vision.resnet.TimmConfig,
            {"architecture": "resnet18", "model_args": {"act_layer": "silu"}},
            "model_args.act_layer",
        ),
        (diffusion.UNetConfig, {"mid_block_scale_factor": 2}, "mid_block_scale_factor"),
        (diffusion.UNetConfig, {"mid_block_type": None}, "mid_block_type"),
        (diffusion.UNetConfig, {"timestep_post_act": "silu"}, "timestep_post_act"),
        (diffusion.UNetConfig, {"only_cross_attention": [False, True]}, "only_cross_attention"),
        (diffusion.AutoencoderConfig, {"latents_std": [2.0]}, "latents_std"),
        (diffusion.NoiseSchedule, {"use_beta_sigmas": True}, "use_beta_sigmas"),
        (diffusion.NoiseSchedule, {"thresholding": True}, "thresholding"),
        (diffusion.NoiseSchedule, {"_class_name": "LCMScheduler"}, "LCMScheduler"),
    ],
)
def test_what_cannot_be_applied_is_named(read, kind, settings, name):
    with pytest.raises(ModelError, match=name):
        read(kind, settings)


def test_notes_and_options_that_are_off_are_harmless(read):
    notes = {"trainer_version": "1.2", "use_mrope": False, "_attn_implementation_autoset": True}
    window = {"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False}
    assert read(language.LlamaConfig, notes | window).sliding_window is None


def test_older_names_are_followed(read):
    assert read(language.GPT2Config, {"n_head": 12, "num_attention_heads": 4}).n_head == 4
    twice = {"text_config": {"hidden_act": "relu"}, "text_config_dict": {"hidden_act": "gelu"}}
    assert read(clip.ClipConfig, twice).text_config.hidden_act == "gelu"
    assert read(clip.ClipTextConfig, twice | {"model_type": "clip"}).hidden_act == "gelu"
    rope = {"max_position_embeddings": 64, "rope_scaling": {"rope_type": "llama3"}}
    assert read(language.LlamaConfig, rope).rope_scaling.original_max_position_embeddings == 64


def all_or_nothing(dropped, *others):
    """Dropout with a probability of 0 or 1 is not random, so it can be compared."""
    return dict.fromkeys(others, 0.0) | {dropped: 1.0}


GPT2_RATES = "embd_pdrop", "attn_pdrop", "resid_pdrop"


@pytest.mark.parametrize(
    ("kind", "reference", "rates"),
    [
        *((language.GPT2, "GPT2LMHeadModel", all_or_nothing(x, *GPT2_RATES)) for x in GPT2_RATES),
        (language.Llama, "LlamaForCausalLM", all_or_nothing("attention_dropout")),
        (clip.ClipText, "CLIPTextModel", all_or_nothing("attention_dropout")),
        (
            bert.Bert,
            "BertModel",
            all_or_nothing("attention_probs_dropout_prob", "hidden_dropout_prob"),
        ),
    ],
)
def test_dropout_applies_in_training(tmp_path, randomized, close, kind, reference, rates):
    reference = getattr(transformers, reference)
    reference = randomized(reference(reference.config_class(**TOWER, **rates)))
    reference.save_pretrained(tmp_path)
    reference.set_attn_implementation("eager")
    with Tensor.train():
        found = kind.from_pretrained(tmp_path)(Tensor(TOKENS.numpy()))
    close(found, reference.train()(TOKENS)[0])


def test_the_padding_token_gets_no_gradient():
    sizes = {key: value for key, value in TOWER.items() if "token" not in key}
    model = language.Llama(language.LlamaConfig(**sizes, pad_token_id=7))
    for weight in nn.state.get_parameters(model):
        weight.requires_grad = True
    model.embed(Tensor(TOKENS.numpy()), Tensor.arange(5)).sum().backward()
    assert model.embed_tokens.weight.grad.numpy().any(1).nonzero()[0].tolist() == [0, 1, 12, 30]


def test_the_unet_has_dropout_where_diffusers_has(tmp_path):
    blocks = {
        "down_block_types": ["CrossAttnDownBlock2D"],
        "up_block_types": ["CrossAttnUpBlock2D"],
    }
    sizes = {"sample_size": 4, "block_out_channels": [32], "cross_attention_dim": 8}
    reference = diffusers.UNet2DConditionModel(**blocks, **sizes, layers_per_block=1, dropout=0.25)
    reference.save_config(tmp_path)
    model = diffusion.UNet(Folder(tmp_path).json("config.json", diffusion.UNetConfig))
    rates = {name: each.p for name, each in reference.named_modules() if getattr(each, "p", 0)}
    assert len(rates) == 5
    assert {name: get_child(model, name) for name in rates} == rates

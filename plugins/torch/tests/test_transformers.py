"""Unchanged `transformers` architectures, small and random, against eager PyTorch."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

import loomgrad_torch  # noqa: F401

WIDTH, VOCABULARY = 32, 64
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim": WIDTH,
    "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim": 48,
    "moe_intermediate_size shared_expert_intermediate_size": 16,
    "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers": 1,
    "num_attention_heads num_heads encoder_attention_heads decoder_attention_heads": 4,
    "num_key_value_heads num_experts_per_tok": 2,
    "num_experts num_local_experts n_routed_experts": 4,
    "head_dim d_kv": 8,
    "max_position_embeddings": 64,
    "pad_token_id decoder_start_token_id": 0,
    "bos_token_id eos_token_id": 1,
    "image_size": 32,
    "patch_size": 8,
}


def configuration(kind, **options):
    """Whichever of the sizes above it has are small."""
    plain = transformers.AutoConfig.for_model(kind)
    names = {plain.attribute_map.get(x, x): size for xs, size in SMALL.items() for x in xs.split()}
    small = {name: size for name, size in names.items() if name in vars(plain)}
    return transformers.AutoConfig.for_model(kind, **small | options)


def padding(length):
    return (torch.arange(length) < torch.tensor([[length], [length - 3], [length // 2]])).long()


def text(length):
    mask = padding(length)
    tokens = torch.randint(3, VOCABULARY, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}


def translation(length):
    return text(length) | {"labels": text(length - 2)["labels"]}


def images(length):
    count = length // 4
    return {"pixel_values": torch.randn(count, 3, 32, 32), "labels": torch.arange(count) % 2}


def captions(length):
    batch = text(length) | {"pixel_values": torch.randn(3, 3, 32, 32), "return_loss": True}
    del batch["labels"]
    return batch


def spectrograms(length):
    return {"input_features": torch.randn(3, 8, 24), "labels": text(length)["labels"]}


def waves(length):
    mask = padding(length * 20)
    sound = torch.randn(mask.shape) * mask
    return {"input_values": sound, "attention_mask": mask, "labels": torch.tensor([0, 1, 1])}


MASKED = transformers.AutoModelForMaskedLM, text
CAUSAL = transformers.AutoModelForCausalLM, text
SEQ2SEQ = transformers.AutoModelForSeq2SeqLM, translation
VISION = transformers.AutoModelForImageClassification, images
AUDIO = transformers.AutoModelForAudioClassification, waves
TOWER = {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 4}
TOWERS = {
    "text_config": TOWER | {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2},
    "vision_config": TOWER | {"image_size": 32, "patch_size": 8},
}
WAVES = {"conv_dim": (8, 8), "conv_stride": (5, 2), "conv_kernel": (10, 3)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
LATENT |= {"v_head_dim": 6, "head_dim": 4, "num_key_value_heads": 4}

ARCHITECTURES = {
    # Encoders
    "bert": (*MASKED, {}),
    "roberta": (*MASKED, {}),
    "distilbert": (*MASKED, {}),
    "albert": (*MASKED, {}),
    "deberta-v2": (*MASKED, {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "modernbert": (*MASKED, {"num_hidden_layers": 2, "local_attention": 4}),
    "mpnet": (*MASKED, {}),
    # Decoders
    "gpt2": (*CAUSAL, {}),
    "llama": (*CAUSAL, {}),
    "mistral": (*CAUSAL, {"sliding_window": 4}),
    "qwen3": (*CAUSAL, {}),
    "gemma2": (*CAUSAL, {}),
    "phi3": (*CAUSAL, {}),
    "gpt_neox": (*CAUSAL, {}),
    "opt": (*CAUSAL, {}),
    "bloom": (*CAUSAL, {}),
    "falcon": (*CAUSAL, {}),
    # Encoder-decoders
    "t5": (*SEQ2SEQ, {"decoder_start_token_id": 0}),
    "bart": (*SEQ2SEQ, {}),
    "m2m_100": (*SEQ2SEQ, {}),
    # Mixtures of experts
    "mixtral": (*CAUSAL, {"output_router_logits": True}),
    "qwen3_moe": (*CAUSAL, {}),
    "llama4_text": (*CAUSAL, {"intermediate_size_mlp": 48}),
    "gpt_oss": (*CAUSAL, {}),
    "deepseek_v3": (*CAUSAL, LATENT | {"first_k_dense_replace": 0, "n_group": 2, "topk_group": 1}),
    # State spaces
    "mamba": (*CAUSAL, {"state_size": 4}),
    "mamba2": (*CAUSAL, {"state_size": 4, "head_dim": 16, "n_groups": 2, "chunk_size": 4}),
    # Vision
    "vit": (*VISION, {}),
    "resnet": (*VISION, {"embedding_size": 8, "hidden_sizes": [16], "depths": [1]}),
    "convnext": (*VISION, {"num_stages": 1, "hidden_sizes": [16], "depths": [1]}),
    "swin": (
        *VISION,
        {"embed_dim": 16, "depths": [2], "num_heads": [2], "window_size": 2},
    ),
    "clip": (transformers.AutoModel, captions, TOWERS),
    # Speech
    "whisper": (
        transformers.AutoModelForSpeechSeq2Seq,
        spectrograms,
        {"num_mel_bins": 8, "max_source_positions": 12},
    ),
    "wav2vec2": (*AUDIO, WAVES),
}
QUICK = "llama", "t5", "mixtral"
RESIZED = "llama", "qwen3_moe", "vit"


def outcome(model, batch):
    """The loss, the logits and every gradient."""
    model.zero_grad()
    output = model(**batch)
    output.loss.backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return found | {x: output[x] for x in output if "logits" in x or x == "loss"}


def check(door, kind, task, inputs, options, lengths):
    model = task.from_config(configuration(kind, **options)).eval()
    with torch.no_grad():
        for each in model.parameters():  # so that no bias or scale can go unnoticed
            each += torch.randn_like(each) * 0.1
    ours, device = copy.deepcopy(model), "cpu" if door == "compile" else "loom"
    if door == "compile":
        ours.compile(backend="loomgrad")
    ours.to(device)
    for length in lengths:
        batch = inputs(length)
        moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in batch.items()}
        found, expected = outcome(ours, moved), outcome(model, batch)
        assert_close(found, expected, rtol=1e-4, atol=2e-5, check_device=False)


@pytest.mark.parametrize("door", ["compile", "device"])
@pytest.mark.parametrize(
    "kind",
    [pytest.param(x, marks=[] if x in QUICK else pytest.mark.extended) for x in ARCHITECTURES],
)
def test_outputs_and_gradients(door, kind):
    check(door, kind, *ARCHITECTURES[kind], lengths=[9])


@pytest.mark.extended
@pytest.mark.parametrize("door", ["compile", "device"])
@pytest.mark.parametrize("kind", RESIZED)
def test_changing_lengths(door, kind):
    check(door, kind, *ARCHITECTURES[kind], lengths=[9, 14, 19])

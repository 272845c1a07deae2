"""Each family of decoders against transformers, on the same random weights and past its window."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from loomgrad import Tensor, nn
from loomgrad_models.errors import ModelError
from loomgrad_models.language import Generator, Llama, LlamaConfig, load
from loomgrad_models.lora import LoraConfig, add_lora

PROMPT = np.random.default_rng(0).integers(1, 256, 18).tolist()
BATCH = np.array([PROMPT, PROMPT[::-1]], np.int32)
WINDOW = {"sliding_window": 5}
MIXED = WINDOW | {"head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 4.0, "beta_fast": 1.5, "beta_slow": 0.5}
YARN["original_max_position_embeddings"] = 12
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LINEAR = {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
LINEAR |= {"linear_key_head_dim": 8, "linear_value_head_dim": 4}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}
GRANITE["attention_multiplier"] = 0.2
GRANITE_4 = GRANITE | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
GRANITE_4 |= {"mamba_n_heads": 4, "num_local_experts": 0, "shared_intermediate_size": 64}
LONG = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 7.0]}
FAMILIES = {
    "qwen3": MIXED | {"use_sliding_window": True, "rope_parameters": YARN},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "mlp_only_layers": [0]},
    "qwen3_5_text": LINEAR,
    "qwen3_5_moe_text": LINEAR | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 8},
    "gemma2": MIXED | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 24},
    "gemma3_text": MIXED | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    "mistral": WINDOW,
    "mixtral": WINDOW | {"num_local_experts": 4},
    "phi3": WINDOW
    | {"rope_parameters": LONG, "partial_rotary_factor": 0.5}
    | {"original_max_position_embeddings": 30},
    "granite": GRANITE,
    "gpt_oss": MIXED
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 0.2}
    | {"rope_parameters": YARN | {"truncate": False}},
    "deepseek_v3": EXPERTS
    | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
    | {"kv_lora_rank": 16, "q_lora_rank": 24, "num_key_value_heads": 4, "v_head_dim": 12}
    | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 4}
    | {"rope_parameters": YARN | {"mscale": 0.5, "mscale_all_dim": 1.0}},
}


@pytest.fixture
def tiny(small):
    def make(family, **changes):
        # Only transformers' eager attention applies every soft cap. With tied weights, random
        # models would repeat one token.
        usual = {"pad_token_id": None, "attn_implementation": "eager", "tie_word_embeddings": False}
        return small(family, **usual | json.loads(json.dumps(FAMILIES.get(family, {}))) | changes)

    return make


def logits_of(reference, tokens=BATCH, **options):
    return reference(torch.tensor(tokens).long(), **options).logits


def mostly_extended(names, usual):
    return [pytest.param(x, marks=() if x == usual else pytest.mark.extended) for x in names]


@pytest.mark.parametrize("family", mostly_extended(FAMILIES, "gpt_oss"))
def test_logits_greedy_tokens_and_saving(tiny, close, greedy, tmp_path, monkeypatch, family):
    monkeypatch.setattr("loomgrad_models.language.generation._LONGEST_PIECE", 11)
    folder, reference = tiny(family)
    model, vocabulary = load(folder)
    close(model(Tensor(BATCH)), logits_of(reference))
    assert list(Generator(model).generate(PROMPT, 8, vocabulary.stop)) == greedy(
        reference, PROMPT, 8
    )
    made = Llama(model.config)
    nn.state.load_state_dict(made, nn.state.get_state_dict(model), verbose=False)
    for at, each in enumerate([model, made]):
        each.save_pretrained(tmp_path / str(at))
        saved = type(reference).from_pretrained(tmp_path / str(at), attn_implementation="eager")
        close(logits_of(saved).detach(), logits_of(reference))


def rewritten(folder, update_json, change, **settings):
    """Lets `change` edit the folder's tensors."""
    tensors = {k: x for path in folder.glob("*.safetensors") for k, x in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    update_json(folder / "config.json", **settings)
    return folder


@pytest.mark.extended
def test_mxfp4_experts_stay_packed(tiny, close, update_json):
    folder, reference = tiny("gpt_oss")

    def pack(tensors):
        for name in [x for x in tensors if x.endswith("_proj")]:
            (count, inputs, outputs), random = tensors.pop(name).shape, torch.manual_seed(0)
            shape, options = (count, outputs, inputs // 32), {"dtype": torch.uint8}
            blocks = torch.randint(256, (*shape, 16), generator=random, **options)
            scales = torch.randint(121, 124, shape, generator=random, **options)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            reference.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))

    rewritten(folder, update_json, pack, quantization_config={"quant_method": "mxfp4"})
    close(load(folder)[0](Tensor(BATCH)), logits_of(reference))
    model = load(folder, frozen=True)[0]
    assert model.blocks[0].mlp.experts.up_proj.packed.format.name == "MXFP4"
    close(model(Tensor(BATCH[:1, :1])), logits_of(reference, BATCH[:1, :1]))


@pytest.mark.extended
def test_deepseek_in_fp8_with_a_layer_that_guesses(tiny, close, update_json):
    folder, reference = tiny("deepseek_v3")

    def quantise(tensors):
        for name in [x for x in tensors if "_proj" in x]:
            (rows, columns), weight = tensors[name].shape, tensors[name]
            scale = torch.rand(-(-rows // 16), -(-columns // 16)) / 100 + 0.01
            spread = scale.repeat_interleave(16, 0).repeat_interleave(16, 1)[:rows, :columns]
            tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"], exact[name] = scale, tensors[name].float() * spread
        tensors["model.layers.2.eh_proj.weight"] = torch.ones(2, 2)

    exact, method = {}, {"quant_method": "fp8", "weight_block_size": [16, 16]}
    rewritten(folder, update_json, quantise, quantization_config=method, num_nextn_predict_layers=1)
    model = load(folder)[0]
    rewritten(folder, update_json, lambda tensors: tensors.update(exact), quantization_config=None)
    settings = json.loads((folder / "config.json").read_text())
    del settings["quantization_config"]
    (folder / "config.json").write_text(json.dumps(settings))
    close(model(Tensor(BATCH)), logits_of(type(reference).from_pretrained(folder)).detach())


@pytest.mark.extended
@pytest.mark.parametrize("kind", ["gemma3", "qwen3_5_moe"])
def test_the_text_of_a_model_that_also_sees(tiny, close, randomized, tmp_path, kind):
    vision = {"hidden_size": 8, "intermediate_size": 8}
    if kind == "gemma3":
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 1}
    else:
        vision |= {"depth": 1, "num_heads": 1, "out_hidden_size": 32}
    text = tiny(f"{kind}_text")[1].config.to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    reference = randomized(transformers.AutoModelForImageTextToText.from_config(config))
    reference.save_pretrained(tmp_path, save_original_format=kind == "gemma3")  # joined experts
    model = Llama.from_pretrained(tmp_path)
    close(model(Tensor(BATCH)), logits_of(reference))
    model.save_pretrained(tmp_path / "text")
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "text")
    close(logits_of(saved).detach(), logits_of(reference))


@pytest.mark.extended
def test_granite_4_without_mamba(small, close):
    folder, reference = small("granitemoehybrid", **GRANITE_4)
    close(load(folder)[0](Tensor(BATCH)), logits_of(reference, use_cache=False))


@pytest.mark.extended
def test_long_rope_follows_the_length_of_the_text(tiny, close):
    folder, reference = tiny("phi3", original_max_position_embeddings=17)
    model = load(folder)[0]
    close(model(Tensor(BATCH)), logits_of(reference))
    assert Generator(model).capacity == 17


@pytest.mark.extended
def test_a_recurrent_state_is_reused_only_whole(tiny, greedy):
    folder, reference = tiny("qwen3_5_text")
    generator = Generator(load(folder)[0])
    longer = PROMPT + list(generator.generate(PROMPT, 4)) + [7, 8]
    for prompt in [longer, longer, [*PROMPT[:3], 99], [1]]:
        assert list(generator.generate(prompt, 4)) == greedy(reference, prompt, 4)


@pytest.mark.extended
@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_5_text"])
def test_gradients_of_a_padded_batch(tiny, close, family):
    folder, reference = tiny(family)
    mask = np.arange(18) >= np.array([[0], [4]])
    places = (mask.cumsum(1) - 1).clip(0).astype(np.int32)
    given = {"attention_mask": torch.tensor(mask), "position_ids": torch.tensor(places).long()}
    logits = logits_of(reference.requires_grad_(), **given)
    (logits.square() * torch.tensor(mask)[..., None]).sum().backward()
    model = load(folder)[0]
    name = "self_attn.sinks" if family == "gpt_oss" else "linear_attn.A_log"
    weight = nn.state.get_state_dict(model.blocks[0])[name].requires_grad_(True)
    logits = model(Tensor(BATCH), Tensor(mask), Tensor(places))
    (found,) = (logits.square() * Tensor(mask)[..., None]).sum().gradient(weight)
    close(found, reference.model.layers[0].get_parameter(name).grad)


def test_lora_refuses_linear_heads_in_the_order_of_a_gguf_file(tiny):
    model = load(tiny("qwen3_5_text")[0])[0]
    model.blocks[0].linear_attn.is_tiled = True
    with pytest.raises(ModelError, match="in_proj_qkv cannot have an adapter"):
        add_lora(model, LoraConfig(target_modules="all-linear"))
    assert len(add_lora(model, LoraConfig())) == 4


def test_lora_leaves_experts_alone(tiny):
    model = load(tiny("mixtral", dtype="bfloat16")[0], frozen=True)[0]
    assert len(add_lora(model, LoraConfig(target_modules="all-linear"))) == 2 * 4 * 2
    with pytest.raises(ModelError, match="experts cannot be divided"):
        model.shard_(["CPU:0", "CPU:1"])


@pytest.mark.parametrize(
    ("family", "settings", "name"),
    [
        ("qwen3", {"num_experts": 4}, "num_local_experts"),
        ("qwen3", {"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma3_text", {"attn_logit_softcapping": 50}, "attn_logit_softcapping"),
        ("mistral", {"layer_types": ["sliding_attention"] * 32}, "layer_types"),
        ("mistral", {"layer_types": ["full_attention"] * 32}, "layer_types"),
        ("mistral", {"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ("mistral", {"rms_norm_eps": -1}, "rms_norm_eps"),
        ("gemma2", {"attn_logit_softcapping": float("inf")}, "attn_logit_softcapping"),
        ("granite", {"residual_multiplier": 1e300}, "residual_multiplier"),
        ("qwen3", {"rope_parameters": YARN | {"beta_fast": float("inf")}}, "beta_fast"),
        ("deepseek_v3", {"n_shared_experts": -1}, "n_shared_experts"),
        ("mixtral", {"router_jitter_noise": 0.1}, "router_jitter_noise"),
        ("mixtral", {"num_experts_per_tok": 9}, "num_experts_per_tok"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("granitemoehybrid", {"position_embedding_type": "nope"}, "position_embedding_type"),
        (
            "granitemoehybrid",
            {"position_embedding_type": "rope", "layer_types": ["mamba"]},
            "mamba",
        ),
    ],
)
def test_what_a_family_cannot_apply_is_named(family, settings, name):
    with pytest.raises(ValueError, match=name):
        LlamaConfig._parse({"model_type": family} | settings)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_file_that_says_nothing_gets_the_defaults_of_transformers(family):
    stated = transformers.AutoConfig.for_model(family).to_dict()
    full, bare = (LlamaConfig._parse(x).saved() for x in (stated, {"model_type": family}))
    for each in full, bare:  # these follow from others, or matter only in training
        each.setdefault("num_key_value_heads", each["num_attention_heads"])
        each.setdefault("head_dim", stated.get("head_dim"))
        del each["pad_token_id"]
    assert bare == full


GGUF_NAMES = {"qwen3_moe": "qwen3moe", "qwen3_5_text": "qwen35", "qwen3_5_moe_text": "qwen35moe"}
GGUF_NAMES |= {"gemma3_text": "gemma3", "gpt_oss": "gpt-oss", "deepseek_v3": "deepseek2"}
GGUF_NAMES |= {"mistral": "llama", "mixtral": "llama", "granitemoehybrid": "granite"}
GGUF_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "head_count": "num_attention_heads",
    "head_count_kv": "num_key_value_heads",
    "layer_norm_rms_eps": "rms_norm_eps",
    "key_length": "head_dim",
    "value_length": "head_dim",
    "sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention_scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "leading_dense_block_count": "first_k_dense_replace",
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "value_length_mla": "v_head_dim",
    "key_length_mla": "qk_head_dim",
    "ssm_conv_kernel": "linear_conv_kernel_dim",
    "ssm_state_size": "linear_key_head_dim",
    "ssm_group_count": "linear_num_key_heads",
    "ssm_time_step_rank": "linear_num_value_heads",
}


def add_settings(writer, config):
    """The keys that llama.cpp's converter writes."""
    family, ropes, stated = config.model_type, config.rope_parameters, config.to_dict()
    rope = ropes.get("full_attention", ropes)
    keys = {key: stated[name] for key, name in GGUF_KEYS.items() if stated.get(name)}
    if family != "gemma2":
        keys["rope_freq_base"] = rope["rope_theta"]
    if family not in ("qwen3", "qwen3_moe", "gemma2", "gemma3_text", "gpt_oss"):
        head = stated.get("head_dim") or 8
        keys["rope_dimension_count"] = int(head * rope.get("partial_rotary_factor", 1))
    if family in ("mistral", "mixtral", "granite", "granitemoehybrid", "deepseek_v3"):
        keys["vocab_size"] = 257
    if family == "gemma3_text":
        keys["rope_freq_base_swa"] = ropes["sliding_attention"]["rope_theta"]
        if "sliding_attention" not in config.layer_types:
            del keys["sliding_window"]
    elif family == "qwen3_moe":
        del keys["expert_weights_norm"]
    elif family == "gpt_oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    elif family == "deepseek_v3":
        keys |= {"head_count_kv": 1, "key_length": 24, "value_length": 16, "expert_count": 8}
        keys["expert_gating_func"] = gguf.ExpertGatingFuncType.SIGMOID
        keys["rope_scaling_yarn_log_mul"] = 0.1 * rope["mscale_all_dim"]
    elif family.startswith("qwen3_5"):
        keys |= {"full_attention_interval": 2, "ssm_inner_size": 16}
        keys["rope_dimension_sections"] = [11, 11, 10, 0]
        if family == "qwen3_5_moe_text":
            keys["expert_count"] = config.num_experts
    elif family == "granitemoehybrid":
        keys |= {"head_count_kv": [2, 2], "expert_count": 0, "expert_used_count": 0}
        keys |= {"ssm_conv_kernel": 4, "ssm_state_size": 256, "ssm_group_count": 1}
        keys |= {"ssm_inner_size": 64, "ssm_time_step_rank": 4, "rope_scaling_finetuned": True}
        keys["expert_shared_feed_forward_length"] = 64
    for key, value in keys.items():
        getattr(writer, f"add_{key}")(value)
    if "original_max_position_embeddings" in rope:
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors((1 + np.log(48 / 30) / np.log(30)) ** 0.5)
        for length in "long", "short":
            writer.add_tensor(f"rope_factors_{length}.weight", np.float32(rope[f"{length}_factor"]))
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_yarn_beta_fast(rope["beta_fast"])
        writer.add_rope_scaling_yarn_beta_slow(rope["beta_slow"])


def converted(name, x, family):
    """A tensor of transformers as llama.cpp's converter leaves it, but for the names."""

    def tiled(x, axis=0):
        return x.unflatten(axis, (2, 2, -1)).transpose(axis, axis + 1).flatten(axis, axis + 2)

    if ".experts." in name:
        part = "bias" if name.endswith("bias") else "weight"
        owner, x = name.rpartition(".")[0], x.transpose(1, -1) if family == "gpt_oss" else x
        if "down" in name:
            return {f"{owner}.down_proj.{part}": x}
        if family == "qwen3_5_moe_text":  # as under --fuse-gate-up-exps
            return {f"{name}.weight": x}
        gate, up = (x[:, ::2], x[:, 1::2]) if family == "gpt_oss" else x.chunk(2, 1)
        return {f"{owner}.gate_proj.{part}": gate, f"{owner}.up_proj.{part}": up}
    if "shared_mlp" in name:
        parts = ["down"] if "output" in name else ["gate", "up"]
        names = [f"{name.partition('shared_mlp')[0]}mlp.{part}_proj.weight" for part in parts]
        return dict(zip(names, x.chunk(len(parts)), strict=True))
    if "kv_b_proj" in name:
        keys, values = x.unflatten(0, (4, -1)).split([4, 12], 1)
        return {name.replace("kv_b", "k_b"): keys.mT, name.replace("kv_b", "v_b"): values}
    if "linear_attn" in name:
        if "qkv" in name or "conv1d" in name:
            x = torch.cat([x[:32], tiled(x[32:])]).squeeze()
        elif "norm" not in name:
            x = tiled(-x.exp() if "A_log" in name else x, int("out_proj" in name))
    elif "norm" in name and family.startswith(("gemma", "qwen3_5")):
        x = x + 1
    elif GGUF_NAMES.get(family, family) in ("llama", "granite") and (
        "q_proj" in name or "k_proj" in name
    ):
        x = x.unflatten(0, (-1, 2, 4)).transpose(1, 2).flatten(0, 2)
    for old, new in ("sinks", "sinks.weight"), ("dt_bias", "dt_proj.bias"), ("n_bias", "n.bias"):
        name = name.replace(old, new)
    return {name: x}


GGUF_CHANGES = {  # what the format has no key for
    "qwen3": {"use_sliding_window": False, "layer_types": None},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "gemma2": {"query_pre_attn_scalar": 16, "tie_word_embeddings": True},
    "gemma3_text": {"query_pre_attn_scalar": 16, "num_hidden_layers": 6, "layer_types": None},
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None},
    "gpt_oss": {"swiglu_limit": 7.0},
    "deepseek_v3": {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
}


GGUF_CASES = {family: (family, GGUF_CHANGES.get(family, {})) for family in FAMILIES}
GGUF_CASES["granite_4"] = "granitemoehybrid", GRANITE_4
GGUF_CASES["no_window"] = "gemma3_text", {"query_pre_attn_scalar": 16}
GGUF_CASES["no_window"][1]["layer_types"] = ["full_attention"] * 2


@pytest.mark.parametrize("case", mostly_extended(GGUF_CASES, "granite_4"))
def test_from_gguf_in_parts(tiny, close, byte_tokenizer, tmp_path, case):
    family, changes = GGUF_CASES[case]
    reference = tiny(family, **changes)[1]
    architecture = GGUF_NAMES.get(family, family)
    writer = gguf.GGUFWriter(tmp_path / "a.gguf", architecture, split_max_tensors=10)
    add_settings(writer, reference.config)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([byte_tokenizer.id_to_token(at) for at in range(257)])
    writer.add_sampling_temp(0.5)
    kind = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 6)
    tensors = reference.state_dict()
    if reference.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    for name, weight in tensors.items():
        for own, each in converted(name, weight, family).items():
            writer.add_tensor(names.get_name(own, (".weight", ".bias")), each.contiguous().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    first, second, *_ = sorted(tmp_path.iterdir())
    model = load(first)[0]
    close(model(Tensor(BATCH)), logits_of(reference, use_cache=False))
    assert model.generation_settings.sampler().temperature == 0.5
    second.unlink()
    with pytest.raises(ModelError, match=f"{second.name} is missing"):
        load(first)

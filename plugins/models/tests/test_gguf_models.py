"""Language models from GGUF files that the gguf library wrote."""

import json

import gguf
import numpy as np
import pytest
import torch
import transformers
from gguf import GGMLQuantizationType as Kind

from loomgrad import Context, GlobalCounters, Tensor
from loomgrad.extend import FileFormatError
from loomgrad_models.checkpoint import Checkpoint
from loomgrad_models.errors import ModelError
from loomgrad_models.language import Generator, load
from loomgrad_models.language.gguf_config import config_of
from loomgrad_models.language.gguf_vocabulary import vocabulary_of

PROMPT = [5, 80, 17, 200, 33, 9, 141]


def write(path, model, tokenizer, kind, leave_out=None, extra=None):
    """Converts as llama.cpp does, and rounds `model` to the weights that the file holds."""
    config, family = model.config, model.config.model_type
    writer = gguf.GGUFWriter(path, family)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list([tokenizer.id_to_token(at) for at in range(config.vocab_size)])
    writer.add_token_types([1] * 256 + [3])
    writer.add_eos_token_id(256)
    if extra:
        extra(writer)
    if config.rope_parameters["rope_type"] == "llama3":
        speeds = model.model.rotary_emb.inv_freq.numpy()
        plain = theta ** -np.linspace(0, 1, len(speeds), endpoint=False)
        writer.add_tensor("rope_freqs.weight", np.float32(plain / speeds))
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[family.upper()], config.num_hidden_layers)
    for name, weight in model.named_parameters():
        stored_as = kind if weight.ndim == 2 else Kind.F32
        data = gguf.quantize(weight.numpy(), stored_as)
        weight.copy_(torch.tensor(gguf.dequantize(data, stored_as)))
        if family == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if (name := names.get_name(name, (".weight", ".bias"))) != leave_out:
            writer.add_tensor(name, data, raw_dtype=stored_as)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def with_tensor(name):
    return lambda writer: writer.add_tensor(name, np.ones(8, np.float32))


LLAMA3 = {
    "tie_word_embeddings": True,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 100.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
}


@pytest.mark.parametrize(
    ("family", "options", "kind"),
    [("llama", LLAMA3, Kind.Q4_0), ("qwen2", {}, Kind.Q8_0), ("llama", {}, Kind.BF16)],
)
def test_generation(small, byte_tokenizer, tmp_path, close, greedy, command, family, options, kind):
    reference = small(family, **options)[1]
    path = write(tmp_path / "a.gguf", reference, byte_tokenizer, kind)
    close(load(path)[0](Tensor([PROMPT])), reference(torch.tensor([PROMPT])).logits)
    status, out, _ = command(
        "generate", "--model", path, "--prompt", "Hello", "--max-tokens", 8, "--temperature", 0
    )
    expected = greedy(reference, byte_tokenizer.encode("Hello").ids, 8)
    assert (status, out) == (0, byte_tokenizer.decode(expected))


def test_packed_weights_on_two_devices(small, byte_tokenizer, tmp_path, close):
    reference = small("llama", num_hidden_layers=1)[1]
    path = write(tmp_path / "a.gguf", reference, byte_tokenizer, Kind.Q4_0)
    model = load(path, devices=["CPU:0", "CPU:1"])[0]
    attention, mlp = model.blocks[0].self_attn, model.blocks[0].mlp
    layers = attention.q_proj, mlp.down_proj, attention.o_proj  # the last has rows of one block
    assert [each.packed.data.uop.axis for each in layers] == [0, 1, None]
    close(model(Tensor([PROMPT], model.device)), reference(torch.tensor([PROMPT])).logits)


def test_any_layer_may_have_a_bias(small, byte_tokenizer, tmp_path, close):
    reference = small("llama", attention_bias=True, mlp_bias=True)[1]
    first, second = reference.model.layers
    for layer in first.self_attn.o_proj, first.mlp.up_proj, second.self_attn.k_proj:
        layer.bias = None
    model = load(write(tmp_path / "a.gguf", reference, byte_tokenizer, Kind.F32))[0]
    close(model(Tensor([PROMPT])), reference(torch.tensor([PROMPT])).logits)


def test_weights_stay_packed(small, byte_tokenizer, tmp_path):
    reference = small("llama", hidden_size=512, intermediate_size=2048)[1]
    path = write(tmp_path / "a.gguf", reference, byte_tokenizer, Kind.Q4_0)
    before = GlobalCounters.mem_used
    with Context(DEVICE="NULL"):
        generator = Generator(load(path)[0])
        assert len(list(generator.generate(PROMPT, 4))) == 4
    assert GlobalCounters.mem_used - before < 1.15 * path.stat().st_size


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"leave_out": "blk.1.ffn_up.weight"}, "lacks the tensor blk.1.ffn_up.weight"),
        ({"extra": lambda writer: writer.add_key_length(16)}, "blk.0.attn_q.weight .* has shape"),
        ({"extra": lambda writer: writer.add_tokenizer_pre("falcon")}, "'falcon'"),
        ({"extra": lambda writer: writer.add_string("llama.rope.scaling.type", "ntk")}, "'ntk'"),
        ({"extra": lambda writer: writer.add_causal_attention(False)}, "attention.causal"),
        ({"extra": lambda writer: writer.add_attention_scale(0.5)}, "attention.scale = 0.5"),
        ({"extra": lambda writer: writer.add_sliding_window(8)}, "sliding_window of 8"),
        ({"extra": lambda writer: writer.add_remove_extra_whitespaces(True)}, "extra_whitespaces"),
        ({"extra": with_tensor("blk.0.attn_q_norm.weight")}, "tensor blk.0.attn_q_norm.weight"),
        ({"extra": lambda writer: writer.add_uint32("tokenizer.ggml.tokens", 1)}, "array"),
        ({"extra": lambda writer: writer.add_head_count_kv([2, 4])}, "head_count_kv"),
        ({"extra": with_tensor("output.bias")}, "tensor output.bias"),
    ],
)
def test_errors_name_the_cause(small, byte_tokenizer, tmp_path, damage, cause):
    path = write(tmp_path / "a.gguf", small("llama")[1], byte_tokenizer, Kind.F16, **damage)
    with pytest.raises(ModelError, match=cause):
        load(path)


@pytest.mark.parametrize(
    ("name", "pre"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("openai-community/gpt2", "gpt-2")],
)
def test_published_byte_pair_tokenizers(name, pre):
    reference = transformers.AutoTokenizer.from_pretrained(name)
    tokens = reference.convert_ids_to_tokens(range(len(reference)))
    merges = json.loads(reference.backend_tokenizer.to_str())["model"]["merges"]
    stored = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": [*map(" ".join, merges)]}
    stored["token_type"] = [3 if token in reference.all_special_tokens else 1 for token in tokens]
    vocabulary = vocabulary_of("", {f"tokenizer.ggml.{key}": stored[key] for key in stored})
    text = "It's 12345  o'clock,\n\n  naïve 日本 🙂<|endoftext|> x"
    assert vocabulary.encode(text) == reference.encode(text)


def test_sentence_piece_joins_by_score_and_falls_back_to_bytes():
    tokens = ["<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "▁a", "ab", "▁ab", "ba"]
    stored = {"model": "llama", "tokens": tokens, "bos_token_id": 0}
    stored |= {"token_type": [3, 6, 6] + [1] * 7, "scores": [0.0] * 6 + [-2.0, -3.0, -4.0, -1.0]}
    vocabulary = vocabulary_of("", {f"tokenizer.ggml.{key}": stored[key] for key in stored})
    ids = vocabulary.encode("aba abé")
    assert [tokens[at] for at in ids] == ["<s>", "▁a", "ba", "▁ab", "<0xC3>", "<0xA9>"]
    assert list(vocabulary.stream(ids[3:], after=ids[:3])) == [" ab", "é"]


@pytest.mark.parametrize(("architecture", "expected"), [("phi3", [0, 3]), ("llama", [0, 1, 1, 3])])
def test_only_the_markers_of_phi_3_swallow_white_space(architecture, expected):
    stored = {"model": "llama", "tokens": ["<|user|>", "▁", "a", "▁a"], "token_type": [3, 1, 1, 1]}
    metadata = {f"tokenizer.ggml.{key}": stored[key] for key in stored}
    vocabulary = vocabulary_of("", metadata | {"general.architecture": architecture})
    assert vocabulary.encode("<|user|>  a") == expected


def test_sentence_piece_without_scores_or_types():
    stored = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["▁", "a", "▁a"]}
    assert vocabulary_of("", stored).encode("aa") == [2, 1]


def test_phi_3_that_lost_its_rope_factors_is_refused():
    keys = {"embedding_length": 8, "block_count": 1, "attention.head_count": 2}
    keys |= {"attention.layer_norm_rms_epsilon": 1e-5, "context_length": 64}
    keys["rope.scaling.original_context_length"] = 16
    metadata = {"general.architecture": "phi3", "tokenizer.ggml.tokens": ["a"]}
    with pytest.raises(ValueError, match="rope_factors_long"):
        config_of(metadata | {f"phi3.{key}": keys[key] for key in keys}, Checkpoint("", []))


def test_the_older_key_for_linear_rope(small, byte_tokenizer, tmp_path, close):
    rope = {"rope_type": "linear", "rope_theta": 100.0, "factor": 4.0}
    reference = small("llama", num_hidden_layers=1, rope_parameters=rope)[1]
    older = {"extra": lambda writer: writer.add_float32("llama.rope.scale_linear", 4.0)}
    model = load(write(tmp_path / "a.gguf", reference, byte_tokenizer, Kind.BF16, **older))[0]
    close(model(Tensor([PROMPT])), reference(torch.tensor([PROMPT])).logits)


def test_a_fuzzed_header_loads_or_is_named(small, byte_tokenizer, tmp_path, mutants):
    model = small("llama", num_hidden_layers=1)[1]
    whole = write(tmp_path / "whole.gguf", model, byte_tokenizer, Kind.Q8_0).read_bytes()
    end, refused = whole.index(b"tokenizer.ggml.tokens"), 0
    for at, settings in enumerate(mutants(whole[:end], 60)):
        (path := tmp_path / f"{at}.gguf").write_bytes(settings + whole[end:])
        try:
            load(path)
        except (FileFormatError, ModelError) as error:
            assert path.name in str(error)
            refused += 1
    assert refused > 30

"""Masks, LoRA, saved folders, training files and the example, against transformers and peft."""

import json
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import load_file

from loomgrad import Tensor, TinyJit, nn
from loomgrad_models.bert import Bert, BertConfig, MaskedBert
from loomgrad_models.errors import ModelError
from loomgrad_models.folder import Folder
from loomgrad_models.language import Llama, LlamaConfig, Vocabulary, load, padded, read_examples
from loomgrad_models.language.examples import Example
from loomgrad_models.language.rotary import RopeConfig
from loomgrad_models.lora import LoraConfig, add_lora, load_adapter, merge_lora, save_adapter

TOKENS = torch.tensor([[5, 6, 7, 8, 9], [1, 1, 3, 200, 4]])
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 0, 1, 1, 1]])
POSITIONS = (MASK.cumsum(1) - 1).clamp(min=0) * 2
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 32, "vocab_size": 257}


def loaded_whole(kind, folder):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("llama", {"tie_word_embeddings": True}),
        pytest.param("gpt2", {"tie_word_embeddings": False}, marks=pytest.mark.extended),
        pytest.param("qwen2", {}, marks=pytest.mark.extended),
    ],
)
def test_adapters_and_saved_models_go_both_ways(small, close, tmp_path, model_type, options):
    folder, base = small(model_type, num_hidden_layers=1, **options)
    settings = {"target_modules": "all-linear", "fan_in_fan_out": model_type == "gpt2"}
    theirs = peft.get_peft_model(base, peft.LoraConfig(r=2, use_rslora=True, **settings)).eval()
    for name, each in theirs.named_parameters():
        if "lora_B" in name:
            each.data.normal_(std=0.1, generator=torch.Generator().manual_seed(0))
    theirs.save_pretrained(tmp_path / "theirs")

    def expected(model):
        return model(TOKENS, attention_mask=MASK, position_ids=POSITIONS).logits * MASK[..., None]

    def found(model):
        return model(*map(Tensor, (TOKENS, MASK, POSITIONS))) * Tensor(MASK)[..., None]

    ours = load(folder)[0]
    trained = load_adapter(ours, tmp_path / "theirs")
    assert {x for x in nn.state.get_parameters(ours) if x.is_param} == set(trained)
    close(found(ours), expected(theirs))
    save_adapter(ours, tmp_path / "ours")
    ours.save_pretrained(tmp_path / "merged")
    kind = transformers.AutoModelForCausalLM
    base = kind.from_pretrained(folder)
    tuned = peft.PeftModel.from_pretrained(base, tmp_path / "ours", torch_device="cpu")
    close(found(ours), expected(tuned))
    close(found(ours), expected(loaded_whole(kind, tmp_path / "merged")))
    merge_lora(ours)
    again = nn.state.get_state_dict(load(tmp_path / "merged")[0])
    for name, each in nn.state.get_state_dict(ours).items():
        np.testing.assert_array_equal(each.numpy(), again.pop(name).numpy())
    assert not again


def test_a_pattern_chooses_layers_unless_it_never_ends(tmp_path, update_json):
    model, other = Llama(LlamaConfig(**SIZES)), Llama(LlamaConfig(**SIZES))
    add_lora(other, LoraConfig(target_modules=r".*\.0\..*\.(k|up)_proj|v_proj"))
    save_adapter(other, tmp_path)
    assert json.loads((tmp_path / "adapter_config.json").read_text())["target_modules"] == [
        "model.layers.0.self_attn.k_proj",
        "model.layers.0.mlp.up_proj",
    ]
    update_json(tmp_path / "adapter_config.json", target_modules="((.*)*)*!")
    with pytest.raises(ModelError, match=r"target_modules .* takes over 3 s to match"):
        load_adapter(model, tmp_path)
    assert all(each.is_param for each in nn.state.get_parameters(model))


def test_adapters_start_at_random_if_their_setting_says_so():
    config = LoraConfig(r=4, init_lora_weights=False)
    for each, bound in zip(
        add_lora(Llama(LlamaConfig(**SIZES)), config), [0.25, 0.5] * 2, strict=True
    ):
        assert bound / 2 < abs(each.numpy()).max() <= bound


def test_half_a_character_in_a_token_is_refused(byte_tokenizer, tmp_path, update_json):
    byte_tokenizer.save(str(tmp_path / "tokenizer.json"))
    update_json(tmp_path / "tokenizer_config.json", eos_token="\ud800")
    with pytest.raises(ModelError, match="surrogates"):
        Vocabulary.from_folder(Folder(tmp_path))


def test_adapters_that_cannot_be_applied_change_nothing(tmp_path, update_json):
    model, other = Llama(LlamaConfig(**SIZES)), Llama(LlamaConfig(**SIZES))
    with pytest.raises(ModelError, match=r"no layer matches \['proj'\]: this model has down_proj"):
        add_lora(model, LoraConfig(target_modules=["proj"]))
    with pytest.raises(ModelError, match="mask has shape"):
        model(Tensor(TOKENS), Tensor(MASK[:, 1:]))
    add_lora(other, LoraConfig())
    save_adapter(other, tmp_path)
    with pytest.raises(ModelError, match="applied twice"):
        other.save_pretrained(tmp_path)
    changes = [({"r": 4}, "has shape"), ({"use_dora": True}, "use_dora")]
    changes += [({"target_modules": "("}, "not a regular expression")]
    changes += [({"lora_alpha": float("inf")}, "lora_alpha")]
    changes += [({"layers_to_transform": x}, "layers_to_transform") for x in (0, [0])]
    for change, error in changes:
        update_json(tmp_path / "adapter_config.json", **change)
        with pytest.raises(ModelError, match=error):
            load_adapter(model, tmp_path)
    assert all(each.is_param for each in nn.state.get_parameters(model))


@pytest.mark.extended
def test_models_made_from_a_configuration_are_saved(close, tmp_path):
    rope = RopeConfig("llama3", factor=4.0, original_max_position_embeddings=16)
    llama = Llama(LlamaConfig(**SIZES, rope_scaling=rope, rope_theta=50.0))
    llama.save_pretrained(tmp_path / "llama")
    theirs = loaded_whole(transformers.AutoModelForCausalLM, tmp_path / "llama")
    for each in (llama, Llama.from_pretrained(tmp_path / "llama")):
        close(each(Tensor(TOKENS)), theirs(TOKENS).logits)

    bert = MaskedBert(BertConfig(**SIZES))
    for each in add_lora(bert, LoraConfig()):
        each.assign(each.randn_like() * 0.3)
    bert.save_pretrained(tmp_path / "bert")
    theirs = loaded_whole(transformers.AutoModelForMaskedLM, tmp_path / "bert")
    given = {"mask": Tensor(MASK), "positions": Tensor(POSITIONS)}
    close(bert(Tensor(TOKENS), **given), theirs(TOKENS, MASK, position_ids=POSITIONS).logits)
    Bert.from_pretrained(tmp_path / "bert").save_pretrained(tmp_path / "encoder")
    theirs = transformers.AutoModel.from_pretrained(tmp_path / "encoder")
    ours = Bert.from_pretrained(tmp_path / "encoder")
    close(ours(Tensor(TOKENS)), theirs(TOKENS).last_hidden_state)


@pytest.mark.extended
def test_packed_weights_train_with_dropout_on_any_length_in_one_recording(small, tmp_path):
    folder, _ = small("llama", num_hidden_layers=1, attention_dropout=0.1, dtype="bfloat16")
    model = load(folder, frozen=True)[0]
    weights = add_lora(model, LoraConfig(lora_dropout=0.1))
    assert model.blocks[0].self_attn.q_proj.base_layer.packed.data.dtype.name == "bfloat16"
    optimizer = nn.optim.AdamW(weights, 0.05)

    @TinyJit
    @Tensor.train()
    def step(tokens, targets):
        optimizer.zero_grad()
        loss = model(tokens, targets >= 0).sparse_categorical_crossentropy(targets, -100)
        loss.backward()
        optimizer.step()
        return loss

    batches = [padded([Example([1] * n, [2] * n)], 2, 8) for n in [3, 1, 8, 5] * 3]
    step.expect(*batches[0])
    losses, recordings = zip(*[(step(*x).item(), step._latest) for x in batches], strict=True)
    assert losses[-1] < losses[0] - 1 and len(set(recordings)) == 1
    model.save_pretrained(tmp_path)
    tokens = Tensor(TOKENS)
    np.testing.assert_allclose(load(tmp_path)[0](tokens).numpy(), model(tokens).numpy(), atol=1e-4)


@pytest.fixture
def read(byte_tokenizer, tmp_path):
    template = "{% for each in messages %}{{ each.content }}:{% endfor %}"
    vocabulary = Vocabulary(byte_tokenizer, eos=256, chat_template=template)

    def read(contents, name="data.jsonl"):
        (tmp_path / name).write_bytes(contents)
        return read_examples(tmp_path / name, vocabulary, 4)

    return read


def test_only_completions_are_learned_and_long_examples_are_cut(read, byte_tokenizer):
    a, b, c, colon = byte_tokenizer.encode("abc:").ids
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    records = {"text": "abcabc"}, {"prompt": "ab", "completion": "c"}, {"messages": messages}
    assert read("\n".join(map(json.dumps, records)).encode()) == [
        ([a, b, c, a], [b, c, a, b]),
        ([a, b, c], [-100, c, 256]),
        ([a, colon, b], [-100, b, 256]),
    ]


@pytest.mark.parametrize("name", ["data.txt", "DATA.JSONL"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_users_save_them(read, name, encoding):
    lines = [x if name == "data.txt" else f'{{"text": "{x}"}}' for x in ("é", "a\u2028b")]
    clean = read("\n".join(lines).encode(), name)
    assert len(clean) == 2
    assert read("\r\n{} \r\n \r\n{}\r\n\r\n".format(*lines).encode(encoding), name) == clean


@pytest.mark.parametrize(
    ("line", "error"),
    [
        (b'{"text": "a",}', "Expecting property name .* at column 14"),
        (b'{"txt": "a"}', 'each line must be an object with "text"'),
        (b'{"text": null}', "each line must be"),
        (b'{"text": "\xe9"}', "this is not UTF-8"),
        (b'{"text": "\\ud800"}', "the text is not valid UTF-8"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "messages need"),
        (b'{"prompt": "abcdef", "completion": "g"}', "nothing .* its prompt has 6 tokens"),
    ],
)
def test_a_bad_line_is_named(read, line, error):
    with pytest.raises(ModelError, match=f"data.jsonl, line 3: {error}"):
        read(b'{"text": "a"}\r\n\r\n' + line)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.extended
def test_the_example_follows_peft_and_resumes_exactly(
    small, example, tmp_path, monkeypatch, capsys, dtype
):
    folder, _ = small("llama", num_hidden_layers=1)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    texts = ["abcdefg hij"[: 1 + 5 * number % 11] for number in range(11)]
    (data := tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"text": x}) for x in texts))
    shared = data, "--model", folder, "--dtype", dtype, "--steps", 8, "--lr", 0.02
    shared += "--batch", 2, "--accumulate", 2, "--held-out", 3

    def losses(output):
        return [float(each) for each in re.findall(r"loss (\S+)", output)]

    ours = losses(example("finetune", *shared, "--output", tmp_path / "straight"))
    Tensor.manual_seed(0)
    add_lora(first := load(folder)[0], LoraConfig(8, 16))
    save_adapter(first, tmp_path / "first")
    own = "--adapter", tmp_path / "first", "--device", "cpu", "--output", tmp_path / "peer"
    monkeypatch.setattr(sys, "argv", ["peer", *map(str, shared + own)])
    runpy.run_path(Path(__file__).parents[3] / "benchmarks/finetune/peer.py", run_name="__main__")
    tolerance = 3e-4 if dtype == "float32" else 5e-2
    np.testing.assert_allclose(ours, losses(capsys.readouterr().out), rtol=0, atol=tolerance)
    assert len(ours) == 9 and ours[-1] < ours[0] - 0.5
    if dtype == "bfloat16":
        return

    def save_and_stop(*args, save=nn.state.save_checkpoint, **notes):
        save(*args, **notes)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(nn.state, "save_checkpoint", save_and_stop)
        example("finetune", *shared, "--output", tmp_path / "resumed", "--every", 3)
    assert losses(example("finetune", *shared, "--output", tmp_path / "resumed")) == ours
    files = [tmp_path / each / "merged/model.safetensors" for each in ("straight", "resumed")]
    np.testing.assert_equal(*map(load_file, files))
    with pytest.raises(SystemExit, match="other options"):
        example("finetune", *shared, "--output", tmp_path / "resumed", "--lr", 1)

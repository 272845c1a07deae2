"""`loomgrad generate` and `loomgrad chat` on small folders. These need no network."""

import io
import json
import shutil
import subprocess
import sys
import types

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from safetensors.numpy import load_file, save_file

from loomgrad_models.language import Generator


@pytest.fixture
def folder(small_gpt2, tmp_path):
    return shutil.copytree(small_gpt2[0], tmp_path / "a model")


def test_only_the_continuation_goes_to_stdout(command, small_gpt2, greedy, byte_tokenizer):
    folder, reference = small_gpt2
    status, out, err = command(
        "generate", "--model", folder, "--prompt", "Héllo", "--max-tokens", 9, "--temperature", 0
    )
    expected = greedy(reference, byte_tokenizer.encode("Héllo").ids, 9)
    assert (status, out) == (0, byte_tokenizer.decode(expected))
    assert "9 tokens" in err
    assert "tokens/s" in err


def test_a_seed_repeats_the_text(command, small_gpt2):
    arguments = "generate", "--model", small_gpt2[0], "--prompt", "", "--max-tokens", 12
    first, again, other = (command(*arguments, "--seed", seed)[1] for seed in (1, 1, 2))
    assert first == again != other


def test_chat_follows_the_template(
    command, folder, small_gpt2, greedy, byte_tokenizer, monkeypatch
):
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}{% endfor %}a:"
    (folder / "chat_template.jinja").write_text(template)
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfhi\r\n\rmore\n"), "ascii")
    )
    status, out, _ = command(
        "chat", "--model", folder, "--system", "S", "--max-tokens", 3, "--temperature", 0
    )

    def reply(text):
        return byte_tokenizer.decode(greedy(small_gpt2[1], byte_tokenizer.encode(text).ids, 3))

    first = reply(opening := "s:S<end>u:hi<end>a:")
    assert (status, out) == (0, f"{first}\n{reply(f'{opening}{first}<end>u:more<end>a:')}\n")


def test_chat_at_a_terminal(command, folder, byte_tokenizer, monkeypatch):
    """A paste is one turn, Ctrl-C keeps what was said, and the oldest turns make room."""
    template = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"
    (folder / "chat_template.jinja").write_text(template)
    prompts, generate = [], Generator.generate

    def interrupted(self, prompt, *others):
        generate(self, prompt, *others)  # which checks the prompt
        prompts.append(byte_tokenizer.decode(prompt))

        def tokens():
            yield from byte_tokenizer.encode("ok").ids
            raise KeyboardInterrupt

        return tokens()

    monkeypatch.setattr(Generator, "generate", interrupted)
    monkeypatch.setattr(sys, "stdin", types.SimpleNamespace(isatty=lambda: True))
    with create_pipe_input() as keys, create_app_session(input=keys):
        keys.send_text(f"\x1b[200~a\rb\x1b[201~\rno\x03c\r{'d' * 50}\r{'e' * 15}\r\x04")
        status, out, err = command("chat", "--model", folder, "--system", "S")
    assert (status, out) == (0, "ok\n" * 3)
    assert prompts == ["s:S;u:a\nb;", "s:S;u:a\nb;a:ok;u:c;", f"s:S;u:c;a:ok;u:{'e' * 15};"]
    assert "dropped the oldest 1 of 2 turns" in err
    assert "this turn is left out: the prompt has 57 tokens" in err


def configure(**changes):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


def cut(name):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:-40])


def remove(name):
    return lambda folder: (folder / name).unlink()


def drop_a_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["transformer.h.1.mlp.c_fc.bias"]
    save_file(tensors, folder / "model.safetensors")


def assert_one_line(result, cause):
    status, out, err = result
    assert (status, out, err.count("\n")) == (1, "", 1)
    assert cause in err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (shutil.rmtree, "neither a model's folder nor a name"),
        (remove("config.json"), "has no config.json"),
        (remove("model.safetensors"), "has no model.safetensors"),
        (remove("tokenizer.json"), "has no tokenizer.json"),
        (cut("config.json"), "config.json"),
        (cut("model.safetensors"), "model.safetensors"),
        (cut("tokenizer.json"), "tokenizer.json"),
        (drop_a_tensor, "lacks the tensor h.1.mlp.c_fc.bias"),
        (configure(model_type="mamba", time_step_limit=[0, float("inf")]), "architecture 'mamba'"),
        (configure(n_positions=64), "wpe.weight"),
        (configure(n_head=5), "among 5 heads"),
        (configure(n_layer=0), "n_layer"),
        (configure(n_layer=1), "more layers"),
        (configure(activation_function="mish"), "activation_function"),
    ],
)
def test_a_bad_model_gets_one_line(command, folder, damage, cause):
    damage(folder)
    assert_one_line(command("generate", "--model", folder, "--prompt", "a"), cause)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "--prompt", "a" * 49], "49 tokens, past the context length of 48"),
        (["generate", "--prompt", "a\udcff"], "not valid UTF-8"),
        (["generate", "--prompt", "a", "--temperature", "nan"], "temperature"),
        (["generate", "--prompt", "a", "--top-k", 0], "top-k"),
        (["generate", "--prompt", "a", "--top-p", 1.5], "top-p"),
        (["generate", "--prompt", "a", "--max-tokens", -1], "--max-tokens"),
        (["generate", "--prompt", "a", "--devices", "CPU", "cpu:0"], "distinct"),
        (["generate", "--prompt", "a", "--devices", "CPU", "CPU:1"], "GPT2 cannot be divided"),
        (["chat"], "no chat template"),
    ],
)
def test_a_bad_request_gets_one_line(command, small_gpt2, arguments, cause):
    assert_one_line(command(*arguments, "--model", small_gpt2[0]), cause)


def test_a_name_that_cannot_be_fetched_gets_one_line(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    result = command("generate", "--model", "nobody/nothing", "--prompt", "a")
    assert_one_line(result, "nobody/nothing is not a folder, and its config.json could not be")


def test_a_file_that_is_not_gguf_gets_one_line(command, folder):
    for name, cause in [("model.safetensors", "as GGUF"), ("absent.gguf", "there is no file")]:
        assert_one_line(command("generate", "--model", folder / name, "--prompt", "a"), cause)


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, loomgrad_models.plugin; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "loomgrad_models.plugin" in loaded
    assert not {"gguf", "huggingface_hub", "jinja2", "msgspec", "tokenizers"} & set(loaded)


def test_the_model_s_generation_settings_are_the_defaults(small, command, update_json):
    folder, _ = small("gpt2", tie_word_embeddings=False)
    run = "generate", "--model", folder, "--prompt", "Hello", "--max-tokens", 8, "--seed", 1
    likeliest = command(*run, "--temperature", 0)[1]
    stated = {"do_sample": True, "temperature": 50, "top_k": 1, "min_p": 0.1}
    update_json(folder / "generation_config.json", **stated)
    _, out, err = command(*run)
    assert out == likeliest != command(*run, "--top-k", 200)[1]
    assert "min_p: not applied" in err
    update_json(folder / "generation_config.json", **stated, repetition_penalty=0.01)
    assert command(*run)[1] != likeliest

"""Small models with random weights, saved as transformers saves real ones."""

import json
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from loomgrad.cli import main

EXAMPLES = Path(__file__).parents[3] / "examples"


@pytest.fixture(scope="session")
def randomized():
    """Moves every weight off its initial value, so that no bias or scale can go unnoticed."""

    def randomize(model):
        generator = torch.Generator().manual_seed(0)
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                noise = torch.randn(tensor.shape, generator=generator)
                if tensor.ndim > 1:
                    tensor.copy_(noise / tensor[0].numel() ** 0.5)
                else:
                    tensor.copy_(noise * 0.1 + name.endswith(("weight", "running_var")))
        return model.eval().requires_grad_(False)

    return randomize


@pytest.fixture(scope="session")
def close():
    """Compares a Tensor with PyTorch's, allowing a share of the greatest value."""

    def compare(found, expected, tolerance=1e-4):
        expected = expected.detach().numpy()
        assert found.shape == expected.shape
        allowed = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(found.numpy(), expected, rtol=0, atol=allowed, equal_nan=False)

    return compare


@pytest.fixture(scope="session")
def byte_tokenizer():
    """One token for each byte, so that every character outside ASCII takes several."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({char: at for at, char in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<end>"])
    return tokenizer


@pytest.fixture(scope="session")
def small(tmp_path_factory, randomized, byte_tokenizer):
    """Makes a language model of 48 positions, and gives its folder and transformers' model."""

    def make(model_type, **options):
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
        sizes |= {"vocab_size": 257, "max_position_embeddings": 48}
        if model_type != "gpt2":
            sizes |= {"intermediate_size": 64, "num_key_value_heads": 2}
        config = transformers.AutoConfig.for_model(
            model_type, bos_token_id=256, eos_token_id=256, **sizes | options
        )
        model = randomized(transformers.AutoModelForCausalLM.from_config(config))
        folder = tmp_path_factory.mktemp(model_type)
        model.save_pretrained(folder, max_shard_size="1GB" if model_type == "gpt2" else "50KB")
        byte_tokenizer.save(str(folder / "tokenizer.json"))
        return folder, model

    return make


@pytest.fixture(scope="session")
def small_gpt2(small):
    return small("gpt2", tie_word_embeddings=False)


@pytest.fixture(scope="session")
def update_json():
    """Sets keys of a JSON file, which need not exist."""

    def update(path, **changes):
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )

    return update


@pytest.fixture(scope="session")
def greedy():
    """The tokens that transformers adds to a prompt, without the one that ends a text."""

    def generate(model, prompt, count, **options):
        ids = torch.tensor([prompt])
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=count,
            do_sample=False,
            **options,
        )
        end = model.generation_config.eos_token_id
        return [token for token in output[0, len(prompt) :].tolist() if token != end]

    return generate


@pytest.fixture
def command(capsys):
    """Runs `loomgrad`, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        return main([str(each) for each in arguments]), *capsys.readouterr()

    return run


@pytest.fixture
def example(monkeypatch, capsys):
    """Runs a program of examples/, and gives its stdout."""

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run

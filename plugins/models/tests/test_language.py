"""Language models against transformers on the same random weights. These need no network."""

import json

import numpy as np
import pytest
import torch

from loomgrad import GlobalCounters, Tensor, dtypes, nn
from loomgrad.extend import Built, Compiled, Scheduled, collect_events
from loomgrad_models.errors import ModelError
from loomgrad_models.language import Generator, Sampler, Vocabulary, load

PROMPT = [5, 80, 17, 200, 33, 9, 141]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 100.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 3.0}}),
        ("qwen2", {}),
    ],
)
def test_logits_and_greedy_tokens(small, close, greedy, model_type, options):
    folder, reference = small(model_type, **options)
    model, vocabulary = load(folder)
    batch = [PROMPT, PROMPT[::-1]]
    close(model(Tensor(batch)), reference(torch.tensor(batch)).logits)
    tokens = Generator(model).generate(PROMPT, 12, vocabulary.stop)
    assert list(tokens) == greedy(reference, PROMPT, 12)


def test_rope_settings_under_their_older_names(small, close):
    folder, reference = small("llama", rope_parameters=LLAMA3_ROPE)
    assert (folder / "model.safetensors.index.json").exists()
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    (folder / "config.json").write_text(json.dumps(config))
    batch = [PROMPT, PROMPT[::-1]]
    close(load(folder)[0](Tensor(batch)), reference(torch.tensor(batch)).logits)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 5e-2), ("float16", 5e-3)])
def test_narrow_floats(small, close, dtype, tolerance):
    folder, reference = small("llama")
    logits = load(folder, dtype)[0](Tensor([PROMPT]))
    assert logits.dtype is getattr(dtypes, dtype)
    close(logits, reference(torch.tensor([PROMPT])).logits, tolerance)


@pytest.mark.parametrize(
    ("kind", "stored", "devices"),
    [("gpt2", "float16", ()), ("llama", "bfloat16", ()), ("llama", "bfloat16", ("CPU", "CPU:1"))],
)
def test_a_frozen_model_keeps_narrow_matrices(small, close, greedy, kind, stored, devices):
    folder, reference = small(kind)
    for old in folder.glob("model*"):
        old.unlink()
    reference.to(getattr(torch, stored)).save_pretrained(folder)
    reference = type(reference).from_pretrained(folder, dtype=torch.float32)
    model = load(folder, devices=devices, frozen=True)[0]
    formats = {(each.ndim, each.dtype.name) for each in nn.state.get_parameters(model)}
    assert formats == {(2, stored), (1, "float32")}
    close(model(Tensor([PROMPT], model.device)), reference(torch.tensor([PROMPT])).logits)
    assert list(Generator(model).generate(PROMPT, 5)) == greedy(reference, PROMPT, 5)


def test_nothing_is_scheduled_or_compiled_per_token(small_gpt2):
    tokens = Generator(load(small_gpt2[0])[0]).generate(PROMPT, 30)
    for _ in range(2):
        next(tokens)
    with collect_events() as events:
        assert len(list(tokens)) == 28
    assert not [event for event in events if isinstance(event, Built | Compiled | Scheduled)]


def test_prompts_of_all_lengths_share_their_kernels(small_gpt2, greedy):
    folder, reference = small_gpt2
    model = load(folder)[0]
    list(Generator(model).generate(PROMPT, 3))
    for prompt in [5, 6], list(range(33)):
        with collect_events() as events:
            tokens = list(Generator(model).generate(prompt, 3))
        assert tokens == greedy(reference, prompt, 3)
        assert not [event for event in events if isinstance(event, Built | Scheduled)]


def test_generation_fills_the_context_and_stops(small_gpt2, greedy):
    folder, reference = small_gpt2
    prompt = list(range(40))
    assert list(Generator(load(folder)[0]).generate(prompt, 99)) == greedy(reference, prompt, 9)


def test_a_long_prompt_is_fed_in_pieces(small_gpt2, greedy, monkeypatch):
    monkeypatch.setattr("loomgrad_models.language.generation._LONGEST_PIECE", 16)
    folder, reference = small_gpt2
    prompt = list(range(43))
    assert list(Generator(load(folder)[0]).generate(prompt, 4)) == greedy(reference, prompt, 4)


def test_a_generator_reuses_only_what_prompts_share(small_gpt2, greedy):
    folder, reference = small_gpt2
    generator = Generator(load(folder)[0])
    longer = PROMPT + list(generator.generate(PROMPT, 5)) + [7, 8]
    for prompt in [longer, longer, [*PROMPT[:3], 99, 98], [1]]:
        assert list(generator.generate(prompt, 5)) == greedy(reference, prompt, 5)


@pytest.mark.parametrize("ahead", [1, 8])
def test_a_repetition_penalty_follows_each_stream_s_own_text(
    small_gpt2, greedy, monkeypatch, ahead
):
    monkeypatch.setattr("loomgrad_models.language.generation._steps_ahead", lambda _: ahead)
    folder, reference = small_gpt2
    generator = Generator(load(folder)[0], Sampler(repetition_penalty=3.0))
    prompts = PROMPT, [*PROMPT[:3], 99, 98]
    expected = [greedy(reference, each, 16, repetition_penalty=3.0) for each in prompts]
    assert expected[0] != greedy(reference, PROMPT, 16)
    assert list(generator.generate(PROMPT, 16)) == expected[0]
    in_turns = zip(*[generator.generate(each, 16) for each in prompts], strict=True)
    assert list(in_turns) == list(zip(*expected, strict=True))

    generator.sampler = Sampler()
    stream = generator.generate(PROMPT, 12)
    text = PROMPT + [next(stream) for _ in range(3)]
    generator.sampler = Sampler(repetition_penalty=3.0)
    assert list(stream) == greedy(reference, text, 9, repetition_penalty=3.0)


def test_generation_ends_before_a_stop_token(small_gpt2, greedy):
    folder, reference = small_gpt2
    expected = greedy(reference, PROMPT, 6)
    tokens = Generator(load(folder)[0]).generate(PROMPT, 6, stop={expected[3]})
    assert list(tokens) == expected[: expected.index(expected[3])]


def test_steps_that_run_ahead_change_no_token(small_gpt2, greedy, monkeypatch):
    monkeypatch.setattr("loomgrad_models.language.generation._steps_ahead", lambda _: 8)
    folder, reference = small_gpt2
    generator, expected = Generator(load(folder)[0]), greedy(reference, PROMPT, 49 - len(PROMPT))
    assert list(generator.generate(PROMPT, 99)) == expected
    unfinished = generator.generate(PROMPT, 99)
    longer = PROMPT + [next(unfinished) for _ in range(6)] + [7, 8]
    assert list(generator.generate(longer, 7)) == greedy(reference, longer, 7)


def test_a_llama_on_two_devices_gives_the_same_tokens(small, greedy, byte_tokenizer, command):
    folder, reference = small("llama", vocab_size=258, attention_bias=True, mlp_bias=True)
    model = load(folder, devices=["CPU:0", "CPU:1"])[0]
    matrices = [each for each in nn.state.get_parameters(model) if each.ndim == 2]
    assert all(each.uop.axis is not None for each in matrices)
    tokens = Generator(model).generate(PROMPT, 12)
    found = [next(tokens) for _ in range(11)]
    GlobalCounters.reset()
    assert [*found, next(tokens)] == greedy(reference, PROMPT, 12)
    # Its share of the logits, and a vector for the embedding and for each half of each block.
    assert GlobalCounters.devices["CPU:1"].bytes_sent <= 4 * (258 // 2 + 5 * 32)
    penalised = Generator(model, Sampler(repetition_penalty=3.0)).generate(PROMPT, 6)
    assert list(penalised) == greedy(reference, PROMPT, 6, repetition_penalty=3.0)
    sampled = "generate", "--model", folder, "--prompt", "Hello", "--max-tokens", 8, "--seed", 1
    assert command(*sampled, "--devices", "CPU:0", "CPU:1")[:2] == command(*sampled)[:2]
    with pytest.raises(ModelError, match=r"2 heads of keys and values .* 3 devices"):
        load(folder, devices=["CPU:0", "CPU:1", "CPU:2"])


def test_tokens_outside_the_vocabulary_are_refused(small_gpt2):
    with pytest.raises(ModelError, match="token 257"):
        Generator(load(small_gpt2[0])[0]).generate([1, 257], 1)


@pytest.mark.parametrize(
    ("sampler", "weights"),
    [
        (Sampler(1), [0.1, 0.4, 0.2, 0.3]),
        (Sampler(0.5), [0.01, 0.16, 0.04, 0.09]),
        (Sampler(1e-42), [0, 1, 0, 0]),
        (Sampler(1, top_k=2), [0, 0.4, 0, 0.3]),
        (Sampler(1, top_k=99, top_p=0.75), [0, 0.4, 0.2, 0.3]),
        (Sampler(1, top_p=0.1), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_the_distribution(sampler, weights):
    Tensor.manual_seed(0)
    drawn = sampler(Tensor([0.1, 0.4, 0.2, 0.3]).log().expand(4000, 4)).numpy()
    shares = np.bincount(drawn.ravel(), minlength=4) / 4000
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), rtol=0.2)


def test_streaming_keeps_characters_whole(byte_tokenizer):
    vocabulary, text = Vocabulary(byte_tokenizer), "né 日本 🙂!"
    assert list(vocabulary.stream(vocabulary.encode(text), after=[65])) == list(text)
    assert list(vocabulary.stream(vocabulary.encode("a🙂")[:-1])) == ["a", "\ufffd"]

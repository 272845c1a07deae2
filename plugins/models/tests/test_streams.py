"""A Generator under new weights, new samplers, interleaved streams, threads and bad logits."""

import math
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

from loomgrad import Tensor, nn
from loomgrad_models.errors import ModelError
from loomgrad_models.language import Generator, Sampler, load

PROMPTS = [5, 80, 17, 200, 33, 9, 141], [5, 80, 3, 3, 250]


@pytest.fixture(scope="module")
def folders(small):
    """Two models of one shape, whose greedy tokens differ."""
    (first, old), (second, new) = (small("llama", num_hidden_layers=1) for _ in range(2))
    old.generation_config.eos_token_id = new.generation_config.eos_token_id = None
    for weight in new.parameters():
        weight.copy_(weight.flip(0))
    new.save_pretrained(second, max_shard_size="50KB")
    return first, old, second, new


@pytest.fixture(params=[1, 8], ids=["stepwise", "ahead"])
def generator(folders, request, monkeypatch):
    monkeypatch.setattr("loomgrad_models.language.generation._steps_ahead", lambda _: request.param)
    return Generator(load(folders[0])[0])


def by_loading(model, weights):
    nn.state.load_state_dict(model, weights)


def by_assigning(model, weights):
    for name, weight in nn.state.get_state_dict(model).items():
        weight.assign(weights[name])


@pytest.mark.parametrize("change", [by_loading, by_assigning])
def test_new_weights_are_followed(generator, folders, greedy, change):
    (first, old, second, new), prompt = folders, PROMPTS[0]
    assert list(generator.generate(prompt, 5)) == greedy(old, prompt, 5) != greedy(new, prompt, 5)
    change(generator.model, nn.state.get_state_dict(load(second)[0]))
    stream = generator.generate(prompt, 9)
    assert (begun := list(islice(stream, 4))) == greedy(new, prompt, 4)
    change(generator.model, nn.state.get_state_dict(load(first)[0]))
    assert list(stream) == greedy(old, prompt + begun, 5)


def test_new_layers_are_followed(folders, greedy):
    generator, other = Generator(load(folders[0])[0]), load(folders[2])[0]
    list(generator.generate(PROMPTS[0], 5))
    vars(generator.model).update(vars(other))
    assert list(generator.generate(PROMPTS[0], 5)) == greedy(folders[3], PROMPTS[0], 5)


def test_the_cache_follows_the_dtype(folders, greedy):
    generator = Generator(load(folders[0], "bfloat16")[0])
    list(generator.generate(PROMPTS[0], 1))
    by_loading(generator.model, nn.state.get_state_dict(load(folders[2])[0]))
    assert list(generator.generate(PROMPTS[0], 5)) == greedy(folders[3], PROMPTS[0], 5)
    assert generator._step.caches[0]._stores[0].dtype.itemsize == 4


def test_a_new_sampler_draws_the_next_token(generator, folders, greedy):
    generator.sampler = Sampler(100.0)
    stream = generator.generate(PROMPTS[0], 12)
    begun = list(islice(stream, 6))
    generator.sampler = Sampler(0.0)
    assert list(stream) == greedy(folders[1], PROMPTS[0] + begun, 6)


def test_streams_take_turns(generator, folders, greedy):
    found = zip(*(generator.generate(prompt, 14) for prompt in PROMPTS), strict=True)
    assert list(found) == list(zip(*(greedy(folders[1], x, 14) for x in PROMPTS), strict=True))


def test_threads_share_a_generator(generator, folders, greedy):
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: list(generator.generate(prompt, 14)), PROMPTS * 2))
    assert found == [greedy(folders[1], prompt, 14) for prompt in PROMPTS] * 2


def test_generation_has_no_dropout(small_gpt2, greedy):
    with Tensor.train():
        found = list(Generator(load(small_gpt2[0])[0]).generate(PROMPTS[0], 5))
    assert found == greedy(small_gpt2[1], PROMPTS[0], 5)


SAMPLERS = [Sampler(0), Sampler(1), Sampler(1, top_k=2), Sampler(1, top_p=0.1)]


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_logits_without_a_largest_give_no_token(sampler):
    for row in [9.0, 8.0, -math.nan, 7.0], [-math.inf] * 4:
        with pytest.raises((ValueError, IndexError)):
            sampler(Tensor([[1.0, 2.0, 3.0, 4.0], row])).tolist()
    rows = [[-math.inf, 0.0, -math.inf, -math.inf], [0.0, 1.0, math.inf, 2.0]]
    assert sampler(Tensor(rows)).tolist() == [[1], [2]]


def test_a_generator_recovers_from_nan_weights(generator, folders, greedy):
    stream, weight = generator.generate(PROMPTS[0], 9), generator.model.norm.weight
    assert len(list(islice(stream, 4))) == 4
    kept = weight.numpy()
    weight[3] = math.nan
    with pytest.raises(ModelError, match="NaN"):
        next(stream)
    weight.assign(kept)
    assert list(generator.generate(PROMPTS[0], 9)) == greedy(folders[1], PROMPTS[0], 9)

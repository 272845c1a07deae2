"""The engine's parts, and models that are unlike Llama."""

import numpy as np
import pytest

from loomgrad import Tensor
from loomgrad.extend import Built, collect_events
from loomgrad_models.language import load
from loomgrad_models.language.rotary import RopeConfig
from loomgrad_serve.engine import Engine, Job, Sampling
from loomgrad_serve.engine.jobs import Progress
from loomgrad_serve.engine.pages import PAGE, PagePool
from loomgrad_serve.engine.sampler import BatchSampler


def finish(engine, jobs):
    """Each job's tokens, with an error's message in a token's place."""
    answers = {job: [] for job in jobs}
    for job in jobs:
        engine.add(job)
    while not engine.is_idle:
        for event in engine.step():
            answers[event.job].append(event.error or event.token)
    assert engine.pool.free == engine.pool.count
    return list(answers.values())


def test_pages_are_shared_by_their_whole_prefix_and_evicted_from_the_end():
    pool, text = PagePool(4), [*range(2 * PAGE + 1)]
    pages, shared = pool.take_for(text)
    assert (shared, pool.take_for(text)) == (0, None)
    pool.share(pages, text, 0, len(text))
    again, shared = pool.take_for(text)
    assert (again[:2], shared, pool.free) == (pages[:2], 2 * PAGE, 0)
    pool.release(pages)
    pool.release(again)
    other, shared = pool.take_for([7] * PAGE + text[PAGE:])
    assert (shared, pages[0] in other) == (0, False)
    pool.release(other)
    assert pool.take_for(text)[1] == PAGE


@pytest.mark.extended
def test_each_row_draws_from_its_own_distribution():
    logits = np.concatenate([[4.0, 3.5, 3.0, 2.0], np.linspace(0, -1, 96)]).astype("float32")
    settings = [(1, None, 1), (0.5, 3, 1), (1, 4, 0.7), (1, None, 0.5), (3, None, 0.8), (3, 80, 1)]
    sampler = BatchSampler(Tensor(np.tile(logits, (len(settings), 1))))
    texts = [Progress(Job([0], 1, Sampling(*each, seed=at))) for at, each in enumerate(settings)]
    drawn = np.array([sampler.draw(texts, {}) for _ in range(2000)])
    for tokens, (temperature, top_k, top_p) in zip(drawn.T, settings, strict=True):
        weights = np.exp(logits[:top_k] / temperature)
        weights = weights[weights.cumsum() - weights < top_p * weights.sum()]
        assert tokens.max() == len(weights) - 1 or len(weights) == len(logits)
        found = np.bincount(tokens, minlength=len(weights)).cumsum() / len(tokens)
        # The Kolmogorov-Smirnov bound at 0.1%.
        assert np.abs(found - weights.cumsum() / weights.sum()).max() < 1.95 / len(tokens) ** 0.5


@pytest.mark.extended
def test_new_sizes_compile_nothing_and_a_nan_stays_in_its_job(llama, greedy):
    model, _ = load(llama[0], frozen=True)
    model.embed_tokens.weight[250] = float("nan")
    engine = Engine(model, context=64, max_batch=4, cache_tokens=96, piece=8)
    engine.warm_up(Sampling())
    prompts = [[*range(length)] for length in (1, 2, 9, 17, 40)]
    with collect_events() as events:
        # The first leaves NaN in all the pages, and the third runs beside the others.
        jobs = [Job([250] * 60, 1), Job([1] + [250] * 40, 1), Job([250], 1)]
        answers = finish(engine, jobs + [Job(prompt, 12) for prompt in prompts])
    assert not [event for event in events if isinstance(event, Built)]
    assert all("not finite" in answer[0] for answer in answers[:3])
    assert answers[3:] == [greedy(llama[1], x, 12, eos_token_id=None) for x in prompts]


MIXED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
MIXED |= {"head_dim": 16, "num_key_value_heads": 2}
FAMILIES = {
    "gpt_oss": MIXED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": {"head_dim": 16, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 4, "num_key_value_heads": 2}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4},
}


@pytest.mark.extended
@pytest.mark.parametrize("family", FAMILIES)
def test_windows_sinks_and_recurrent_states_match_transformers(saved, greedy, family):
    options = {"attn_implementation": "eager", "tie_word_embeddings": False}
    folder, reference = saved(family, **options | FAMILIES[family])
    engine = Engine(load(folder, frozen=True)[0], 48, max_batch=3, cache_tokens=64, piece=8)
    prompts = [[*range(1, length + 1)] for length in (12, 1, 15, 20, 18)]
    answers = finish(engine, [Job(prompt, 9) for prompt in prompts])
    assert answers == [greedy(reference, x, 9, eos_token_id=None) for x in prompts]
    assert engine.preemptions


def test_a_long_text_does_not_stretch_the_rotation_of_its_neighbours():
    factors = {"short_factor": (1.0, 1.0), "long_factor": (2.0, 7.0)}
    rope = RopeConfig(rope_type="longrope", original_max_position_embeddings=8, **factors)
    rotate, x = rope.rotation(4, 10000.0, 32), Tensor.ones(2, 1, 1, 4)
    together, alone = (rotate(x, Tensor([[3], [other]]))[0].tolist() for other in (20, 3))
    assert together == alone

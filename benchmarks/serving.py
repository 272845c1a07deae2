"""Tokens a second of the server's engine, as the number of clients grows. No HTTP is involved.

Run `python -m benchmarks.serving [--device CUDA] [--clients 1,8] [--model llama-1b]`.
"""

from __future__ import annotations

import argparse
import itertools
import random
import statistics
import time

from loomgrad import Context, Device, Tensor, nn
from loomgrad_models.language import Decoder, Llama, LlamaConfig, load
from loomgrad_serve.engine import Engine, Job, Sampling

# Vocabulary, width, feed-forward width, layers, heads, and heads of keys.
SHAPES = {
    "smollm2-135m": (49152, 576, 1536, 30, 9, 3),
    "llama-1b": (128256, 2048, 8192, 16, 32, 8),
}


def random_model(name: str, dtype: str) -> Decoder:
    vocabulary, width, hidden, layers, heads, key_heads = SHAPES[name]
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        max_position_embeddings=8192,
        tie_word_embeddings=True,
    )
    for weight in nn.state.get_parameters(model := Llama(config)):
        values = (Tensor.rand(*weight.shape) - 0.5) * 0.07 + (weight.ndim == 1)
        weight.replace(values.cast(dtype).realize()).requires_grad_(False)
    return model


def run(engine: Engine, jobs: list[Job]) -> tuple[float, float]:
    """Tokens a second with the prompts' time counted, and the median seconds of a step."""
    for job in jobs:
        engine.add(job)
    times, tokens = [time.perf_counter()], 0
    while not engine.is_idle:
        events = engine.step()
        times.append(time.perf_counter())
        tokens += sum(event.error is None for event in events)
    if tokens != sum(job.max_tokens for job in jobs):
        raise SystemExit("some answers were cut short")
    steps = [later - earlier for earlier, later in itertools.pairwise(times)]
    return tokens / (times[-1] - times[0]), statistics.median(steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", default=Device.DEFAULT)
    add("--clients", default="1,8", help="the first is what the others are compared with")
    add("--model", help=f"a model to load, or random weights: {' or '.join(SHAPES)}")
    add("--dtype", help="by default float32 on the CPU, and bfloat16 elsewhere")
    add("--prompt", type=int, default=32, help="tokens of each client's own prompt")
    add("--tokens", type=int, default=256, help="tokens of each answer")
    add("--top-p", type=float, default=1.0)
    add("--rounds", type=int, default=3)
    options = parser.parse_args()
    counts, is_cpu = [int(each) for each in options.clients.split(",")], options.device == "CPU"
    name = options.model or ("smollm2-135m" if is_cpu else "llama-1b")
    dtype = options.dtype or ("float32" if is_cpu else "bfloat16")
    sampling = Sampling(temperature=0.7, top_p=options.top_p)

    with Context(DEVICE=options.device):
        model = random_model(name, dtype) if name in SHAPES else load(name, dtype, frozen=True)[0]
        start, needed = time.perf_counter(), max(counts) * (options.prompt + options.tokens + 16)
        engine = Engine(model, max_batch=max(counts), cache_tokens=max(needed, 4096))
        engine.warm_up(sampling)
        print(f"{name}, {dtype} on {options.device}: ready in {time.perf_counter() - start:.0f} s")
        results: dict[int, list[tuple[float, float]]] = {count: [] for count in counts}
        for count in counts * options.rounds:
            known = range(model.vocabulary_size)
            prompts = [random.choices(known, k=options.prompt) for _ in range(count)]
            results[count].append(run(engine, [Job(x, options.tokens, sampling) for x in prompts]))

    print("| Clients | Tokens/s | Over the first row | ms a step |\n| ---: | ---: | ---: | ---: |")
    medians = {n: [*map(statistics.median, zip(*x, strict=True))] for n, x in results.items()}
    for count, (rate, step) in medians.items():
        print(f"| {count} | {rate:.1f} | {rate / medians[counts[0]][0]:.2f} | {step * 1e3:.2f} |")


if __name__ == "__main__":
    main()

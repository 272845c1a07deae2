"""Times a token of quantised models on the CPU, beside llama.cpp, and compares their perplexity.

llama-quantize, llama-bench and llama-perplexity must be on the PATH.
"""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.measure import SPIN_SECONDS
from benchmarks.quantised import files
from benchmarks.running import hardware_of, names_among
from loomgrad import Device, Tensor, TinyJit, Variable
from loomgrad_models.language import Generator, load
from loomgrad_models.language.caches import ContiguousCache

_MODELS = [files.PUBLISHED, files.RANDOM]
_PROMPT, _TOKENS = list(range(100, 132)), 48
_CONTEXT, _CHUNKS = 256, 8


def _run(program: str, *words: object, **options: object) -> subprocess.CompletedProcess[str]:
    named = [part for key in options for part in (f"--{key.replace('_', '-')}", options[key])]
    command = [program, *map(str, [*named, *words])]
    return subprocess.run(command, capture_output=True, check=True, text=True)


def _their_seconds(path: Path) -> float:
    """As llama.cpp's own benchmark times it, which leaves out choosing the token."""
    work = {"n_prompt": 0, "n_depth": len(_PROMPT), "n_gen": _TOKENS, "repetitions": 1}
    threads = Device["CPU"].target.cores
    done = _run("llama-bench", model=path, threads=threads, n_gpu_layers=0, output="json", **work)
    return float(json.loads(done.stdout)[0]["avg_ns"] / _TOKENS / 1e9)


def _our_seconds(generator: Generator) -> float:
    times = [time.perf_counter() for _ in generator.generate(_PROMPT, _TOKENS + 1)]
    time.sleep(SPIN_SECONDS)
    return (times[-1] - times[0]) / _TOKENS


def _their_perplexity(path: Path, text: Path) -> float:
    work = {"ctx_size": _CONTEXT, "batch_size": _CONTEXT, "ubatch_size": 1, "chunks": _CHUNKS}
    done = _run("llama-perplexity", model=path, file=text, n_gpu_layers=0, **work)
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", done.stdout + done.stderr)[0])


def _our_perplexity(path: Path, text: Path) -> float:
    """A token at a time, over the second half of each chunk as in llama.cpp."""
    model, vocabulary = load(path)
    tokens = vocabulary.encode(text.read_text("utf-8"))[: _CHUNKS * _CONTEXT]
    caches, losses = [ContiguousCache(_CONTEXT) for _ in model.blocks], []
    step = TinyJit(lambda token, at: model.logits(model.hidden(token, at, caches)).log_softmax())
    for chunk in np.reshape(tokens, (_CHUNKS, _CONTEXT)).tolist():
        for at in range(_CONTEXT - 1):
            found = step(Tensor([[chunk[at]]]), Variable("at", 0, _CONTEXT - 1).bind(at))
            if at >= _CONTEXT // 2:
                losses.append(-found.numpy()[0, 0, chunk[at + 1]])
    return float(np.exp(np.mean(losses)))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised", description=__doc__)
    parser.add_argument("--models", type=names_among(_MODELS), default=_MODELS)
    parser.add_argument("--formats", default="Q4_0,Q4_K_M,Q8_0", help="by llama.cpp's names")
    parser.add_argument("--rounds", type=int, default=5, help="turns for each library")
    parser.add_argument("--text", type=Path, help="2,048 tokens or more, for the perplexity")
    arguments = parser.parse_args()
    Device.DEFAULT = "CPU"
    print(
        f"{hardware_of('CPU')}.\n\n| Model | Format | loomgrad, ms | llama.cpp, ms | Time / ours"
        " | Our perplexity | Theirs |\n| --- | --- | ---: | ---: | ---: | ---: | ---: |"
    )
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            files.save(model, whole := Path(folder, "F16.gguf"))
            for form in arguments.formats.split(","):
                _run("llama-quantize", whole, path := Path(folder, f"in-{form}.gguf"), form)
                _our_seconds(generator := Generator(load(path)[0], capacity=256))
                turns = [
                    (_our_seconds(generator), _their_seconds(path)) for _ in range(arguments.rounds)
                ]
                ours, theirs = (statistics.median(each) * 1e3 for each in zip(*turns, strict=True))
                cells = [model, form, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.2f}"]
                is_scored = arguments.text and model == files.PUBLISHED
                for score in _our_perplexity, _their_perplexity:
                    cells.append(f"{score(path, arguments.text):.3f}" if is_scored else "")
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

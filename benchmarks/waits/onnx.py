"""ONNX models at lengths that they have not seen, beside ONNX Runtime, on the CPU.

Run `python -m benchmarks.waits.onnx`. Each library has a process of its own, and they take turns.
A time is the mean call from the third length on, so a late compile counts in full.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import multiprocessing
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.measure import SPIN_SECONDS
from benchmarks.rows import Array

ROWS = {"minilm": "MiniLM", "t5": "T5 decoder step", "piper": "Piper"}
LIBRARIES = ("loomgrad", "onnxruntime")

_FILES = {
    "minilm": ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    "piper": ("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
}
_CALLS_PER_TURN = {"minilm": 8, "t5": 12, "piper": 3}
_TURNS = 5
_TOLERANCE = 2e-3  # of the largest element
_LAYERS, _HEADS, _HEAD_SIZE, _SOURCE = 6, 8, 64, 40  # of t5-small, and the sentence's length
_PAST = [
    f"past.{layer}.{side}.{part}"
    for layer in range(_LAYERS)
    for side in ("decoder", "encoder")
    for part in ("key", "value")
]
_GROWING = {name: name.replace("past", "present") for name in _PAST if "decoder" in name}

Model = Callable[[dict[str, Any]], dict[str, Any]]


def export_t5(path: Path) -> None:
    """One step of t5-small's decoder, which takes its cache and gives the longer one."""
    torch, transformers = map(importlib.import_module, ("torch", "transformers"))
    transformers.logging.disable_progress_bar()
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small").eval()

    def forward(ids: Any, mask: Any, encoded: Any, *past: Any) -> tuple[Any, ...]:
        own, cross = transformers.DynamicCache(), transformers.DynamicCache()
        for layer in range(_LAYERS):
            own.update(*past[4 * layer : 4 * layer + 2], layer)
            cross.update(*past[4 * layer + 2 : 4 * layer + 4], layer)
        logits = model(
            decoder_input_ids=ids,
            attention_mask=mask,
            encoder_outputs=(encoded,),
            past_key_values=transformers.EncoderDecoderCache(own, cross),
        ).logits
        return logits, *[part for each in own.layers for part in (each.keys, each.values)]

    step = torch.nn.Module()
    step.model, step.forward = model, forward
    example = _t5_inputs(np.random.default_rng(0), past=5)
    axes = {name: {2: "past" if name in _GROWING else "source"} for name in _PAST}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            step,
            tuple(map(torch.from_numpy, example.values())),
            path,
            input_names=list(example),
            output_names=["logits", *_GROWING.values()],
            dynamic_axes=axes | {name: {1: "source"} for name in ("mask", "encoded")},
            opset_version=17,
            dynamo=False,
        )


def _t5_inputs(random: np.random.Generator, past: int) -> dict[str, Array]:
    shapes = {
        name: (1, _HEADS, past if name in _GROWING else _SOURCE, _HEAD_SIZE) for name in _PAST
    }
    return {
        "ids": np.zeros((1, 1), np.int64),
        "mask": np.ones((1, _SOURCE), np.int64),
        "encoded": np.zeros((1, _SOURCE, _HEADS * _HEAD_SIZE), np.float32),
        **{name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()},
    }


def _loaded(library: str, path: Path) -> tuple[Model, Callable[[Array], Any]]:
    """The model, and what makes the library's own tensor of an array."""
    if library == "loomgrad":
        from loomgrad import Tensor
        from loomgrad.nn.onnx import OnnxRunner

        return OnnxRunner(path), Tensor
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = int(os.environ.get("LOOM_THREADS", 0))
    session = runtime.InferenceSession(path, options)
    names = [each.name for each in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True)), np.asarray


@functools.cache  # for the later turns
def _calls(row: str, library: str, path: Path, seed: int) -> Iterator[tuple[float, Array]]:
    """Each call's seconds and first output. No length comes twice."""
    (model, kept), random = _loaded(library, path), np.random.default_rng(seed)
    inputs = {name: kept(x) for name, x in _t5_inputs(random, 2).items()} if row == "t5" else {}
    for length in random.permutation(np.arange(24, 160)):
        if row == "minilm":
            ids = random.integers(1000, 30000, (1, length))
            inputs = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        elif row == "piper":  # the noise is drawn but scaled by 0, so both make the same sound
            phonemes = random.integers(14, 60, (1, length)) * (np.arange(length) % 2)
            scales = np.array([0, 1, 0], np.float32)
            inputs = {"input": phonemes, "input_lengths": np.array([length]), "scales": scales}
        else:
            inputs["ids"] = random.integers(0, 32000, (1, 1))
        begun = time.perf_counter()
        outputs = model(inputs)
        first = next(iter(outputs.values()))
        first = first if isinstance(first, np.ndarray) else first.numpy()
        yield time.perf_counter() - begun, first
        inputs |= {name: outputs[new] for name, new in _GROWING.items() if new in outputs}


def _take_turn(row: str, library: str, path: Path, seed: int, count: int) -> list[Any]:
    time.sleep(SPIN_SECONDS)
    return [next(_calls(row, library, path, seed)) for _ in range(count)]


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def measure(row: str, folder: Path, seed: int) -> dict[str, list[float]]:
    """Each library's seconds for each call. Raises if their results differ."""
    if row in _FILES:
        path = Path(importlib.import_module("huggingface_hub").hf_hub_download(*_FILES[row]))
    else:
        with _process() as exporter:
            exporter.submit(export_t5, path := folder / "t5.onnx").result()
    seconds: dict[str, list[float]] = {library: [] for library in LIBRARIES}
    with _process() as ours, _process() as theirs:
        for count in (2, *[_CALLS_PER_TURN[row]] * _TURNS):
            turns = [
                process.submit(_take_turn, row, library, path, seed, count).result()
                for library, process in zip(LIBRARIES, (ours, theirs), strict=True)
            ]
            for (_, found), (_, expected) in zip(*turns, strict=True):
                bound = _TOLERANCE * np.abs(expected).max()
                np.testing.assert_allclose(found, expected, rtol=0, atol=bound, strict=True)
            for library, turn in zip(LIBRARIES, turns, strict=True):
                seconds[library] += [each for each, _ in turn]
    return seconds


def main(rows: list[str] | None = None, seed: int = 0) -> None:
    print("| ONNX at a new length | loomgrad | ONNX Runtime | Ratio | Our first two calls |")
    print("|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        for row in rows or ROWS:
            seconds = measure(row, Path(folder), seed)
            ours, theirs = (statistics.mean(seconds[library][2:]) for library in LIBRARIES)
            times = f"{ours * 1e3:.1f} ms | {theirs * 1e3:.1f} ms | {ours / theirs:.2f}"
            print(f"| {ROWS[row]} | {times} | {sum(seconds['loomgrad'][:2]):.1f} s |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=list(ROWS))
    parser.add_argument("--seed", type=int, default=0)
    main(**vars(parser.parse_args()))

"""Times what users wait for, beside eager PyTorch, and prints a Markdown table."""

from __future__ import annotations

import argparse
import functools
import math
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.measure import SPIN_SECONDS
from benchmarks.rows import FLOATS
from benchmarks.running import hardware_of, level_the_field, names_among, new_process
from benchmarks.waits import starts, training
from benchmarks.waits.training import BERT, LLAMA, SMALL, Model, Step

Row = tuple[str, float, float | None]
"""A title, our seconds, and those of what they are compared with."""
Steps = Callable[[Sequence[int]], list[list[Step]]]
_PROMPTS = [
    "The capital of France is",
    "Once upon a time, in a",
    "A compiler turns",
    "To be or not",
]


_folder = functools.cache(lambda title: tempfile.TemporaryDirectory())


def _weights(model: Model, device: str) -> Path:
    if not any((folder := Path(_folder(model.title).name)).iterdir()):
        with new_process() as process:
            process.submit(
                training.save_weights, model, folder, device, str(FLOATS[device])
            ).result()
    return folder


@contextmanager
def _trainers(model: Model, device: str, *modes: str) -> Iterator[Steps]:
    """Gives a function by which the modes take turns at each of some lengths."""
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        given = model, _weights(model, device), device, str(FLOATS[device])
        processes = [stack.enter_context(new_process()) for _ in modes]
        pairs = zip(processes, modes, strict=True)
        for started in [x.submit(training.start, m, Path(name, m), *given) for x, m in pairs]:
            started.result()

        def steps(lengths: Sequence[int]) -> list[list[Step]]:
            found: list[list[Step]] = [[] for _ in modes]
            for length in lengths:
                for process, own in zip(processes, found, strict=True):
                    time.sleep(SPIN_SECONDS * (device == "CPU"))
                    own.append(process.submit(training.step, model, length).result())
                if not all(
                    math.isclose(x[-1].loss, found[0][-1].loss, rel_tol=0.02) for x in found
                ):
                    raise ValueError(f"the losses of {modes} differ: {[x[-1].loss for x in found]}")
            return found

        yield steps


def _total(steps: Sequence[Step]) -> float:
    return sum(each.seconds for each in steps)


def _median(steps: Sequence[Step]) -> float:
    return statistics.median(each.seconds for each in steps)


def _lengths(device: str, chance: random.Random) -> list[int]:
    return chance.sample(range(32, 200) if device == "CPU" else range(48, 512), 10)


def lengths(device: str, chance: random.Random) -> Iterator[Row]:
    model, chosen = SMALL if device == "CPU" else BERT, _lengths(device, chance)
    with _trainers(model, device, "jit", "plain", "pytorch") as steps:
        *ours, theirs = steps(chosen * 2)
    for mode, found in zip(("`TinyJit`", "no JIT"), ours, strict=True):
        last = max(at for at, each in enumerate(found, 1) if each.compiled)
        title = f"{model.title}, {mode}"
        yield f"{title}: two passes over ten lengths, cold", _total(found), _total(theirs)
        yield (
            f"{title}: unseen lengths after the last compile, at step {last}",
            _total(found[last:10]),
            _total(theirs[last:10]),
        )


def symbolic(device: str, chance: random.Random) -> Iterator[Row]:
    model, chosen = SMALL if device == "CPU" else BERT, _lengths(device, chance)
    with _trainers(model, device, "jit", "fixed") as steps:
        steps(chosen[:2])
        for length in sorted(chosen[2:])[1::3]:
            found = [_median(each[3:]) for each in steps([length] * 15)]
            yield (
                f"{model.title}: a symbolic step at {length}, against a fixed one",
                found[0],
                found[1],
            )


def plain(device: str, _: random.Random) -> Iterator[Row]:
    for model, length in [(SMALL, 128)] if device == "CPU" else [(BERT, 128), (LLAMA, 512)]:
        with _trainers(model, device, "plain", "pytorch") as steps:
            ours, theirs = (
                statistics.mean(x.seconds for x in each[4:]) for each in steps([length] * 24)
            )
        yield f"{model.title}, {model.batch}×{length}: a step with no JIT", ours, theirs


def lstm(*_: object) -> Iterator[Row]:
    times = []
    for _turn in range(3):
        with tempfile.TemporaryDirectory() as folder, new_process() as process:
            times.append(process.submit(starts.lstm_seconds, Path(folder)).result())
    yield (
        "the first two gradient steps of an LSTM of 200 steps, cold",
        statistics.median(times),
        None,
    )


def restart(device: str, _: random.Random) -> Iterator[Row]:
    if device == "CPU":
        ours, theirs = zip(*[*map(starts.eight_tokens, _PROMPTS)][1:], strict=True)
        title = "launch to eight tokens of SmolLM2-135M on a later run, with another prompt"
        yield title, statistics.median(ours), statistics.median(theirs)


ROWS = {each.__name__: each for each in (lengths, symbolic, plain, lstm, restart)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.waits", description=__doc__)
    parser.add_argument("--device", type=str.upper, choices=FLOATS, default="CPU")
    parser.add_argument("--rows", type=names_among(ROWS), default=list(ROWS))
    parser.add_argument("--seed", type=int, default=0, help="chooses the lengths")
    options = parser.parse_args()
    level_the_field(options.device)
    print(f"{hardware_of(options.device)}; {FLOATS[options.device]}.\n")
    print("| Work | Ours, s | Theirs, s | Ours over theirs |\n| --- | ---: | ---: | ---: |")
    for name in options.rows:
        for title, ours, theirs in ROWS[name](options.device, random.Random(options.seed)):
            compared = f"{theirs:.3g} | {ours / theirs:.2f}" if theirs else " | "
            print(f"| {title} | {ours:.3g} | {compared} |", flush=True)


if __name__ == "__main__":
    main()

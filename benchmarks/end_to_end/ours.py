"""The rows in loomgrad."""

from __future__ import annotations

import time

from benchmarks.end_to_end.work import LEARNING_RATE, PROMPT, Step, Work
from loomgrad import GlobalCounters, Tensor, TinyJit, nn
from loomgrad_models.language import GPT2, Generator, Llama
from loomgrad_models.vision import ResNet


def start() -> None:
    """Loads the backend, whose own memory and start-up are not the model's."""
    (Tensor([1.0]) + 1).item()


def training(work: Work, library: str) -> Step:
    model = (GPT2 if work.row == "gpt2" else ResNet).from_pretrained(work.folder, work.dtype)
    weights, rate = nn.state.get_parameters(model), LEARNING_RATE[work.row]
    optimizer = (
        nn.optim.AdamW(weights, rate)
        if work.row == "gpt2"
        else nn.optim.SGD(weights, rate, momentum=0.9)
    )
    given, wanted = work.batch()
    inputs = Tensor(given, dtype="int32" if work.row == "gpt2" else work.dtype)
    targets = Tensor(wanted, dtype="int32")

    @TinyJit
    @Tensor.train()
    def step(inputs: Tensor, targets: Tensor) -> Tensor:
        loss = model(inputs).float().sparse_categorical_crossentropy(targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return lambda: step(inputs, targets).item()


def decoding(work: Work) -> Step:
    """A step gives some logits of the prompt, and the time at which each token came."""
    model = Llama.from_pretrained(work.folder, work.dtype)
    generator = Generator(model, capacity=256)
    logits = model(Tensor([PROMPT]))[0, -1, :1000].numpy()
    return lambda: (
        logits,
        [time.perf_counter() for _ in generator.generate(PROMPT, work.shape[1])],
    )


def prompting(work: Work) -> Step:
    """A step waits for the first token after a new prompt."""
    model, prompts = Llama.from_pretrained(work.folder, work.dtype), work.prompts()
    generator, logits = Generator(model), model(Tensor([PROMPT]))[0, -1, :1000].numpy()
    return lambda: (logits, next(generator.generate(next(prompts), 1)))[0]


def onnx(work: Work) -> Step:
    from loomgrad_onnx import OnnxRunner

    runner, inputs = OnnxRunner(work.folder / "model.onnx"), work.onnx_inputs()
    run = TinyJit(lambda tensors: runner(tensors)[runner.graph_outputs[0]])
    return lambda: run({name: Tensor(array) for name, array in inputs.items()}).numpy()


def peak_device_bytes() -> int:
    return GlobalCounters.mem_peak

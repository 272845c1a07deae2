"""Trains a small GPT in bfloat16 on the bytes of a text file.

Run it again with the same checkpoint, and it goes on exactly as if it had never stopped.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from loomgrad import Tensor, TinyJit, nn
from loomgrad.extend import LoomError
from loomgrad.helpers import trange
from loomgrad_models.language import GPT2, Generator, GPT2Config, Sampler

FORMAT = "train_gpt 1"


class Trainer:
    """The model computes in bfloat16. Updates, too small for that, go to float32 masters."""

    def __init__(self, config: GPT2Config) -> None:
        self.model = GPT2(config)
        self.weights = nn.state.get_parameters(self.model)
        self.masters = [weight.detach().clone().requires_grad_() for weight in self.weights]
        self.optimizer = nn.optim.AdamW(self.masters, lr=2e-3, b2=0.95)
        for weight in self.weights:
            weight.replace(weight.detach().bfloat16())

    @TinyJit
    @Tensor.train()
    def step(self, tokens: Tensor) -> Tensor:
        loss = self.model(tokens[:, :-1]).float().sparse_categorical_crossentropy(tokens[:, 1:])
        for master, gradient in zip(self.masters, loss.gradient(*self.weights), strict=True):
            master.grad = gradient.float()
        self.optimizer.step()
        self.round_masters()
        return loss

    def round_masters(self) -> None:
        for weight, master in zip(self.weights, self.masters, strict=True):
            weight.assign(master.detach().bfloat16())
        Tensor.realize(*self.weights)

    def save(self, path: Path, settings: str, steps: int) -> None:
        state = nn.state.get_state_dict(self.optimizer)  # the masters are among these
        nn.state.safe_save(state, path, {"format": FORMAT, "settings": settings, "steps": steps})

    def resume(self, path: Path, settings: str) -> int:
        """Loads a checkpoint, and gives the number of steps that led to it."""
        notes = nn.state.safe_load_metadata(path)[2].get("__metadata__", {})
        if notes.get("format") != FORMAT:
            sys.exit(f"{path} is not a checkpoint of this program")
        if notes["settings"] != settings:
            sys.exit(f"{path} was trained with {notes['settings']}")
        nn.state.load_state_dict(self.optimizer, nn.state.safe_load(path))
        self.round_masters()
        return int(notes["steps"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--checkpoint", type=Path, default=Path("gpt.safetensors"))
    parser.add_argument(
        "--steps", type=int, default=1000, help="in all, with those of earlier runs"
    )
    parser.add_argument("--sample", type=int, default=60, help="bytes to write at the end")
    sizes = {"layers": 4, "width": 128, "context": 64, "batch": 16}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    if min(vars(arguments)[name] for name in sizes) < 1 or arguments.width % 32:
        parser.error("sizes must be positive, and the width a multiple of 32")
    settings = " ".join(f"--{name} {vars(arguments)[name]}" for name in sizes)

    text, context = np.fromfile(arguments.text, np.uint8), arguments.context
    if len(text) <= context:
        sys.exit(f"{arguments.text} must be longer than the context of {context} bytes")
    Tensor.manual_seed(0)
    shape = {
        "n_layer": arguments.layers,
        "n_embd": arguments.width,
        "n_head": arguments.width // 32,
    }
    trainer = Trainer(GPT2Config(vocab_size=256, n_positions=context, **shape))
    done = trainer.resume(arguments.checkpoint, settings) if arguments.checkpoint.exists() else 0

    for at in (progress := trange(max(arguments.steps - done, 0))):
        # A batch depends on the step's number alone, so a checkpoint needs no random state.
        step = done + at + 1
        starts = np.random.default_rng(step).integers(len(text) - context, size=arguments.batch)
        loss = trainer.step(Tensor(text[starts[:, None] + np.arange(context + 1)], dtype="int32"))
        progress.set_description(f"loss {loss.item():.3f}", refresh=False)
        if step % 100 == 0 or step == arguments.steps:
            trainer.save(arguments.checkpoint, settings, step)

    prompt = text[:1].tolist()
    sample = Generator(trainer.model, Sampler(temperature=0.8)).generate(prompt, arguments.sample)
    print(bytes([*prompt, *sample]).decode(errors="replace"))


if __name__ == "__main__":
    try:
        main()
    except (LoomError, OSError) as error:
        sys.exit(str(error))

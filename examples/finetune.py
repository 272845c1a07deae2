"""Fine-tunes a language model with LoRA on a text file or JSON Lines, one example to a line.

Run it again with the same output folder, and it goes on exactly as if it had never stopped.
"""

import argparse
import sys
from pathlib import Path

import numpy as np

from loomgrad import Tensor, TinyJit, autocast, nn
from loomgrad.extend import LoomError
from loomgrad.helpers import tqdm
from loomgrad_models.language import load, padded, read_examples
from loomgrad_models.lora import LoraConfig, add_lora, save_adapter


def main(args: argparse.Namespace) -> None:
    Tensor.manual_seed(args.seed)
    model, vocabulary = load(args.model, args.dtype)
    examples = read_examples(args.data, vocabulary, min(args.length, model.context_length))
    if len(examples) <= args.held_out:
        sys.exit(f"{args.data} has {len(examples)} examples, and --held-out takes them all")
    train, held_out = examples[: -args.held_out], examples[-args.held_out :]
    longest = max(len(each.tokens) for each in examples)
    weights = add_lora(model, LoraConfig(args.rank, 2 * args.rank, target_modules=args.targets))
    optimizer = nn.optim.AdamW(weights, args.lr)
    schedule = nn.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)
    for each in weights:
        each.grad = each.zeros_like()  # so that the first batch of a step is like the others

    def loss_of(tokens: Tensor, targets: Tensor, count: Tensor) -> Tensor:
        with autocast("bfloat16", enabled=args.dtype == "bfloat16"):
            return model(tokens).sparse_categorical_crossentropy(targets, -100, 0, "sum") / count

    evaluate = TinyJit(loss_of)
    accumulate = TinyJit(Tensor.train()(lambda *batch: loss_of(*batch).backward()))

    @TinyJit
    @Tensor.train()
    def update() -> None:
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        Tensor.realize(*[each.grad.assign(0) for each in weights])

    def mean_loss(function: TinyJit, chosen: list) -> float:
        """Over all the tokens, however they fall into batches."""
        count, losses = Tensor([float(sum(each.learned for each in chosen))]), []
        chosen = sorted(chosen, key=lambda each: len(each.tokens))  # for the least padding
        for at in range(0, len(chosen), args.batch):
            batch = *padded(chosen[at : at + args.batch], args.batch, longest), count
            function.expect(*batch)
            losses.append(function(*batch))
        return sum(map(float, losses))

    args.output.mkdir(parents=True, exist_ok=True)
    path, run = args.output / "run.safetensors", [optimizer, schedule]
    options = {k: x for k, x in vars(args).items() if k not in ("data", "output", "every")}
    options["tokens"] = sum(each.learned for each in examples)
    notes = nn.state.load_checkpoint(path, run, missing_ok=True)
    if notes.get("options", options) != options:
        sys.exit(f"{path} is of a run with other options or data: {notes['options']}")
    size, done = args.batch * args.accumulate, notes.get("steps", 0)
    random, epochs = np.random.default_rng(args.seed), args.steps * size // len(train) + 1
    order = np.concatenate([random.permutation(len(train)) for _ in range(epochs)])
    for step in (bar := tqdm(range(done, args.steps), initial=done, total=args.steps)):
        loss = mean_loss(accumulate, [train[at] for at in order[step * size :][:size]])
        update.expect()
        update()
        bar.set_postfix(loss=f"{loss:.4f}", refresh=False)
        bar.write(f"step {step + 1}: loss {loss:.4f}")
        if (step + 1) % args.every == 0 or step + 1 == args.steps:
            nn.state.save_checkpoint(path, run, steps=step + 1, options=options)
            bar.write(f"step {step + 1}: held-out loss {mean_loss(evaluate, held_out):.4f}")
    save_adapter(model, args.output / "adapter")
    model.save_pretrained(args.output / "merged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--output", type=Path, default=Path("tuned"))
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--targets", nargs="+", help="the layers to adapt; by default q and v")
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--seed", type=int, default=0)
    counts = {"steps": 100, "batch": 4, "accumulate": 2, "length": 512, "rank": 8}
    for name, default in (counts := counts | {"held-out": 8, "every": 50}).items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    args = parser.parse_args()
    if min(vars(args)[name.replace("-", "_")] for name in [*counts, "lr"]) <= 0:
        parser.error(f"lr, {', '.join(counts)} must be positive")
    try:
        main(args)
    except (LoomError, OSError) as error:
        sys.exit(str(error))

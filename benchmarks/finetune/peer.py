"""What examples/finetune.py does, in transformers and peft, from the same first adapter."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers


def main(args: argparse.Namespace) -> None:
    dtype = getattr(torch, args.dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    base = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    model = peft.PeftModel.from_pretrained(
        base, args.adapter, is_trainable=True, torch_device="cpu"
    )
    model.to(args.device)
    texts = [json.loads(line)["text"] for line in args.data.read_text("utf-8").splitlines()]
    examples = [[*ids, base.config.eos_token_id] for ids in tokenizer(texts)["input_ids"]]
    train, held_out = examples[: -args.held_out], examples[-args.held_out :]
    weights = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(weights, args.lr)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    def mean_loss(chosen: list[list[int]]) -> float:
        count, chosen, losses = sum(len(x) - 1 for x in chosen), sorted(chosen, key=len), []
        for at in range(0, len(chosen), args.batch):
            rows = [torch.tensor(each) for each in chosen[at : at + args.batch]]
            padded = torch.nn.utils.rnn.pad_sequence(rows, True, -100).to(args.device)
            with torch.autocast(args.device, torch.bfloat16, enabled=dtype is torch.bfloat16):
                logits = model(padded[:, :-1].clamp(min=0), use_cache=False).logits
            given: Any = logits.flatten(0, 1).float(), padded[:, 1:].flatten()
            loss: Any = torch.nn.functional.cross_entropy(*given, reduction="sum") / count
            if model.training:
                loss.backward()
            losses.append(loss.detach())
        return sum(map(float, losses))

    size, random = args.batch * args.accumulate, np.random.default_rng(0)
    epochs = args.steps * size // len(train) + 1
    order = np.concatenate([random.permutation(len(train)) for _ in range(epochs)])
    model.train()
    for step in range(args.steps):
        loss = mean_loss([train[at] for at in order[step * size :][:size]])
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        print(f"step {step + 1}: loss {loss:.4f}")
    model.save_pretrained(args.output / "adapter")
    torch.save([optimizer.state_dict(), schedule.state_dict()], args.output / "run.pt")
    model.eval()
    with torch.no_grad():
        print(f"step {args.steps}: held-out loss {mean_loss(held_out):.4f}")
    model.merge_and_unload().save_pretrained(args.output / "merged")
    tokenizer.save_pretrained(args.output / "merged")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    for name in ("model", "adapter", "dtype", "device"):
        parser.add_argument(f"--{name}", required=True)
    for name in ("steps", "batch", "accumulate", "held-out"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--output", type=Path, required=True)
    main(parser.parse_args())

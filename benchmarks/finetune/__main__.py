"""Times whole runs of examples/finetune.py, cold and warm, beside transformers with peft.

Each run is a process, from its start to its saved model. The losses must agree.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.rows import FLOATS
from benchmarks.running import hardware_of, level_the_field

_ROOT = Path(__file__).parents[2]
_TOLERANCES = {"float32": 2e-3, "bfloat16": 5e-2}


def _prepare(model: str, dtype: str, folder: Path, seed: int) -> str:
    """Writes the data and the example's first adapter, and gives the model's folder."""
    from loomgrad import Tensor
    from loomgrad_models.folder import Folder
    from loomgrad_models.language import load
    from loomgrad_models.lora import LoraConfig, add_lora, save_adapter

    paragraphs = {" ".join(x.split()): None for text in topics.values() for x in text.split("\n\n")}
    prose = [each for each in paragraphs if 100 < len(each) < 500 and each[0].isalpha()]
    lines = [json.dumps({"text": each}) for each in random.Random(seed).sample(prose, 400)]
    (folder / "data.jsonl").write_text("\n".join(lines), "utf-8")
    Tensor.manual_seed(0)
    tuned = load(model, dtype)[0]
    add_lora(tuned, LoraConfig(8, 16))
    save_adapter(tuned, folder / "first")
    return str(Folder(model).file("config.json").parent)


def _run(*arguments: object) -> tuple[float, list[float]]:
    begun = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - begun, [*map(float, re.findall(r"loss (\S+)", done.stdout))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(FLOATS), default="CPU")
    parser.add_argument("--dtype", choices=list(_TOLERANCES), help="by default, the device's")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=20, help="each of two batches of four")
    parser.add_argument("--seed", type=int, default=0, help="chooses the texts")
    args = parser.parse_args()
    level_the_field(args.device)
    dtype = args.dtype or str(FLOATS[args.device])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = _prepare(args.model, dtype, folder, args.seed)
        os.environ["LOOM_CACHE_DIR"] = str(folder / "cache")
        shared = folder / "data.jsonl", "--model", model, "--dtype", dtype, "--steps", args.steps
        sizes = "--batch", 4, "--accumulate", 2, "--held-out", 8
        ours = _ROOT / "examples/finetune.py", "--every", args.steps
        peer = Path(__file__).with_name("peer.py"), "--adapter", folder / "first"
        programs = {
            "transformers with peft": (*peer, "--device", args.device.lower()),
            "loomgrad, cold": ours,
            "loomgrad, second start": ours,
        }
        print(f"{args.steps} steps in {dtype} on {hardware_of(args.device)}\n")
        print("| Run | Seconds | Held-out loss | Largest gap in loss |\n|---|---:|---:|---:|")
        expected: list[float] = []
        for number, (title, program) in enumerate(programs.items()):
            seconds, losses = _run(*program, *shared, *sizes, "--output", folder / str(number))
            gap = np.abs(np.subtract(losses, expected := expected or losses)).max()
            print(f"| {title} | {seconds:.1f} | {losses[-1]:.4f} | {gap:.4f} |", flush=True)
            if not gap <= _TOLERANCES[dtype]:
                sys.exit(f"the losses differ: {losses}, and {expected}")


if __name__ == "__main__":
    main()

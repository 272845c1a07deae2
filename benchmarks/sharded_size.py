"""Counts the memory that one rank needs for a sharded AdamW step of Llama 3 8B, in bfloat16.

Run `python -m benchmarks.sharded_size`. It plays rank 0 on the NULL device, which counts the
buffers and computes nothing. It has no flash attention, so it stores scores that a GPU would not.
"""

from __future__ import annotations

import argparse
import time

import loomgrad_distributed as distributed
from benchmarks.running import peak_resident_bytes
from loomgrad import GlobalCounters, Tensor, TinyJit, checkpoint, nn
from loomgrad_models.language import Llama, LlamaConfig


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--batch", type=int, default=1, help="for each rank")
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=3, help="TinyJit records the second")
    parser.add_argument("--recompute", action="store_true", help="checkpoint each block")
    arguments = parser.parse_args()

    distributed.rehearse(arguments.ranks)
    start = time.process_time()
    config = LlamaConfig(
        vocab_size=128256,
        intermediate_size=14336,
        num_hidden_layers=arguments.layers,
        num_key_value_heads=8,
        max_position_embeddings=8192,
        rope_theta=500000,
    )
    model = Llama(config)
    count = sum(each.numel() for each in nn.state.get_parameters(model))
    for weight in nn.state.get_parameters(model):
        weight.replace(weight.cast("bfloat16"))
    optimizer = nn.optim.AdamW(nn.state.get_parameters(distributed.shard(model)))
    print(
        f"{count / 1e9:.2f} billion weights; sharding them: {GlobalCounters.mem_peak / 1e9:.1f} GB"
    )

    if arguments.recompute:
        model.blocks = list(map(checkpoint, model.blocks))

    @TinyJit
    @Tensor.train()
    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        loss = model(tokens).sparse_categorical_crossentropy(targets).backward()
        optimizer.step()
        return distributed.all_reduce(loss.detach(), "mean")

    shape = arguments.batch, arguments.length
    for number in range(1, arguments.steps + 1):
        GlobalCounters.reset()
        step(*[Tensor.empty(shape, dtype="int32").realize() for _ in range(2)])
        peak, left = GlobalCounters.mem_peak / 1e9, GlobalCounters.mem_used / 1e9
        print(f"step {number}: {peak:.1f} GB at the peak, and {left:.1f} GB after it")
    seconds, host = time.process_time() - start, peak_resident_bytes() / 1e9
    print(f"this took {seconds:.0f} s of CPU time and {host:.2f} GB of the host's memory")


if __name__ == "__main__":
    main()

"""Trains a small Llama from its checkpoint on, and has a rank killed in step LAST if told where.

    resuming.py CHECKPOINT LAST [whole | in-a-step | in-its-file | before-the-record]

Rank 0 prints each step's loss. With `whole`, the weights are not sharded.
"""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import loomgrad_distributed as distributed
from loomgrad import Tensor, nn
from loomgrad_distributed import host
from loomgrad_models.language import Llama, LlamaConfig

path, last, way = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
world = distributed.init(timeout=200)
networks = distributed.all_gather(Tensor(os.stat("/proc/self/ns/net").st_ino, dtype="uint32"))
assert (len(set(networks.tolist())), world.local_size) == (world.size, 1)

Tensor.manual_seed(world.rank)
sizes = {"vocab_size": 11, "hidden_size": 6, "intermediate_size": 7, "num_attention_heads": 1}
model = Llama(LlamaConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=True))
if way != "whole":
    distributed.shard(model)
optimizer = nn.optim.AdamW(nn.state.get_parameters(model), 0.02)
state = {"model": model, "optimizer": optimizer}
done = distributed.load_checkpoint(path, state, missing_ok=True).get("steps", 0)


@Tensor.train()
def step(tokens):
    optimizer.zero_grad()
    loss = model(tokens[:, :-1]).sparse_categorical_crossentropy(tokens[:, 1:]).backward()
    optimizer.step()
    return distributed.all_reduce(loss.detach(), "mean")


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save_half(tensors, file, metadata=None, save=nn.state.safe_save):
    save(tensors, file)
    os.truncate(file, file.stat().st_size // 2)
    die()


for number in range(done + 1, last + 1):
    if number == last and way == "in-a-step" and world.rank == world.size - 1:
        host._exchange = die  # once the others have begun to transfer
    if number == last and way == "in-its-file" and world.rank == world.size - 1:
        nn.state.safe_save = save_half
    if number == last and way == "before-the-record" and world.rank == 0:
        os.replace = lambda old, new, move=os.replace: die() if new == path else move(old, new)
    starts = np.random.default_rng(number).integers(0, 11, (4, 1), np.int32)
    loss = step(
        Tensor(np.split((starts + np.arange(4)) % 11, world.size)[world.rank], dtype="int32")
    )
    if world.rank == 0:
        print("loss", number, loss.item(), flush=True)
    distributed.save_checkpoint(path, state, steps=number)

"""Counts its steps in a checkpoint, until the last rank fails in the way that is asked for."""

import os
import signal
import sys
import time

import loomgrad_distributed as distributed
from loomgrad import Tensor

way, path = sys.argv[1:]
FAILURES = {
    "raises": lambda: 1 / 0,
    "exits": sys.exit,
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stalls": lambda: time.sleep(1000),
}
world = distributed.init()
state = {"count": Tensor([0])}
for step in range(1, 10):
    if step == 3 and way == "stalls":  # only now, since a busy machine is slow to start
        distributed.world.job().ranks.timeout = 0.5
    if step == 3 and world.rank == world.size - 1:
        FAILURES[way]()
    state["count"] = distributed.all_reduce(state["count"] + 1)
    distributed.save_checkpoint(path, state, step=step)

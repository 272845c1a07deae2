"""One program on many machines: collectives over MPI and NCCL, data parallelism and FSDP."""

from loomgrad_distributed.checkpoints import load_checkpoint, save_checkpoint
from loomgrad_distributed.collectives import (
    all_gather,
    all_reduce,
    barrier,
    broadcast,
    reduce_scatter,
)
from loomgrad_distributed.ranks import DistributedError
from loomgrad_distributed.sharding import shard
from loomgrad_distributed.training import DataParallel, average_gradients, broadcast_state
from loomgrad_distributed.world import World, init, rehearse

__all__ = [
    "DataParallel",
    "DistributedError",
    "World",
    "all_gather",
    "all_reduce",
    "average_gradients",
    "barrier",
    "broadcast",
    "broadcast_state",
    "init",
    "load_checkpoint",
    "reduce_scatter",
    "rehearse",
    "save_checkpoint",
    "shard",
]

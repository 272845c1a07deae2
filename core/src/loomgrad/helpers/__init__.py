"""Small tools for scripts, under tinygrad's names."""

from loomgrad.helpers.download import fetch
from loomgrad.helpers.terminal import Profiling, Timing, colored, tqdm, trange
from loomgrad.helpers.values import flatten, get_child, getenv, partition, prod
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.settings import BEAM, DEBUG, JIT, NOOPT, TRAINING, Context

__all__ = [
    "BEAM",
    "DEBUG",
    "JIT",
    "NOOPT",
    "TRAINING",
    "Context",
    "GlobalCounters",
    "Profiling",
    "Timing",
    "colored",
    "fetch",
    "flatten",
    "get_child",
    "getenv",
    "partition",
    "prod",
    "tqdm",
    "trange",
]

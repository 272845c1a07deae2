"""Small tools for scripts, under tinygrad's names."""

from loomgrad.helpers.download import fetch
from loomgrad.helpers.terminal import Profiling, Timing, colored, tqdm, trange
from loomgrad.helpers.tinygrad_names import (
    CI,
    OSX,
    argfix,
    dedup,
    diskcache_clear,
    profile_marker,
    round_up,
    temp,
)
from loomgrad.helpers.values import flatten, get_child, getenv, partition, prod
from loomgrad.runtime.counters import GlobalCounters
from loomgrad.settings import (
    BEAM,
    DEBUG,
    FUSE_CONV_BW,
    JIT,
    NOOPT,
    TRAINING,
    WINO,
    Context,
    ContextVar,
)

__all__ = [
    "BEAM",
    "CI",
    "DEBUG",
    "FUSE_CONV_BW",
    "JIT",
    "NOOPT",
    "OSX",
    "TRAINING",
    "WINO",
    "Context",
    "ContextVar",
    "GlobalCounters",
    "Profiling",
    "Timing",
    "argfix",
    "colored",
    "dedup",
    "diskcache_clear",
    "fetch",
    "flatten",
    "get_child",
    "getenv",
    "partition",
    "prod",
    "profile_marker",
    "round_up",
    "temp",
    "tqdm",
    "trange",
]

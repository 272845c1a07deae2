"""Which declaration would help next: rules that tie slow kernels to fields at their defaults."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from loomgrad.backend import Target
from loomgrad_conformance.bench.results import Advice, Latency, Measurement

_STREAMS = ("pointwise", "transpose", "gather", "scatter")
_ROWS = ("row reduction", "softmax", "layer norm", "scan", "sort", "matrix-vector")
_PRODUCTS = ("product", "float16 product", "convolution", "attention")
_ALL = (*_STREAMS, "column reduction", *_ROWS, *_PRODUCTS)

# Below this a share is low. Some kinds need more passes or more arithmetic than is counted.
_FAIR = dict.fromkeys(_ALL, 0.5) | {"scan": 0.3, "scatter": 0.3, "attention": 0.3, "sort": 0.01}
_SLOW_LAUNCH = 2e-6  # seconds; a graph's calls take less on any device that has them


class _Rule(NamedTuple):
    """For `kinds` with a low share, if a template's name starts with one of the `words`."""

    field: str
    kinds: Sequence[str]
    reason: str
    words: Sequence[str] = ("",)
    needs: Callable[[Target], object] = lambda _: True


def _has_workgroups(target: Target) -> bool:
    return target.has_workgroups


_TILED = "tiled GEMM", "tensor core", "flash attention", "simd GEMM", "simd flash attention"

# In the order in which to try them, since each changes what the later ones would gain.
_RULES = (
    _Rule(
        "max_threads",
        _ALL,
        "These are plain loops. If the device has workgroups, the GPU templates can take over.",
        words=["plain loops"],
    ),
    _Rule(
        "vector_bytes",
        _ALL,
        "No access is over 4 bytes. From 16, even one thread gets vectorized templates.",
    ),
    _Rule(
        "local_bytes",
        ("transpose", "column reduction", *_ROWS, *_PRODUCTS),
        "With no LOCAL memory, operands are not staged in tiles, and threads share nothing.",
    ),
    _Rule("cores", _ALL, "Work is split only until it fills one core. Declare any others."),
    _Rule(
        "subgroup_size",
        _ROWS,
        "Without SUBGROUP_XOR, threads combine their values through LOCAL memory and barriers.",
        needs=_has_workgroups,
    ),
    _Rule(
        "attention_width",
        ["attention"],
        "The scores are stored. Flash attention serves heads up to this width: try 128.",
        needs=lambda target: target.has_workgroups or target.vector_bytes >= 16,
    ),
    _Rule(
        "vector_registers",
        _PRODUCTS,
        "Tiles are kept within 16 vector registers. A thread of most GPUs has 32 or 64.",
        _TILED,
    ),
    _Rule(
        "cache_bytes",
        _PRODUCTS,
        "Blocks of the operands are sized for a cache of 1 MiB in each core.",
        _TILED,
        lambda target: not target.has_workgroups,
    ),
    _Rule(
        "matrix_units",
        _PRODUCTS,
        "These use plain multiply-adds. A matrix instruction would raise the ceiling itself.",
        _TILED,
        lambda target: target.subgroup_size > 1,
    ),
    _Rule(
        "async_copies",
        _PRODUCTS,
        "Tiles go to LOCAL memory through registers. COPY_ASYNC would load several steps ahead.",
        _TILED,
        _has_workgroups,
    ),
    _Rule(
        "loads_matrices",
        _PRODUCTS,
        "Each thread loads its own share of a matrix. LOAD_MATRICES would load whole blocks.",
        ["tensor core"],
    ),
    _Rule(
        "bank_bytes",
        _PRODUCTS,
        "Tiles are padded against bank conflicts. With the banks' width they would be swizzled.",
        ["tensor core"],
    ),
    _Rule(
        "groups_can_wait",
        ["scan"],
        "The scan reads its input twice. If workgroups can wait for earlier ones, once is enough.",
        ["reduce-then-scan"],
    ),
)


def advise(target: Target, kernels: Sequence[Measurement], latency: Latency) -> list[Advice]:
    """The first is what to try next."""
    default, found = Target(target.arch), []
    for rule in _RULES:
        is_unset = getattr(target, rule.field) == getattr(default, rule.field)
        kinds = [each.kind for each in kernels if _applies(rule, each)]
        if is_unset and kinds and rule.needs(target):
            found.append(Advice(rule.field, kinds, rule.reason))
    # With no graphs the ceiling is that of single launches, so a share would not show their lack.
    is_replayed = any(each.kind == "replay" and each.share is not None for each in kernels)
    if is_replayed and latency.in_graph is None and latency.queued > _SLOW_LAUNCH:
        reason = (
            f"A recording launches its kernels one by one, at {latency.queued * 1e6:.1f} us each."
        )
        found.append(Advice("Runtime.graph", ["replay"], reason))
    return found


def _applies(rule: _Rule, kernel: Measurement) -> bool:
    if kernel.share is None or kernel.kind not in rule.kinds:
        return False
    # An undeclared matrix unit is missing from the ceiling too, so no share speaks against it.
    is_low = kernel.share < _FAIR[kernel.kind] or rule.field == "matrix_units"
    templates = (re.sub(r"^split-KV? ", "", name) for name in kernel.templates)
    return is_low and any(name.startswith(tuple(rule.words)) for name in templates)

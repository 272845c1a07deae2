"""One-pass variance by the shifted-data algorithm, for rows too long to stay in a cache.

For any c, and e = m - c, the sum of (x - m)² is that of (x - c)², less 2e times that of x - c, plus
ne². With c the mean of a sixteenth of the terms, no part exceeds about 16 times the result, so
cancellation costs a few bits at worst, however far the mean is from zero. Unlike Welford's
algorithm, it needs only plain sums.
"""

from __future__ import annotations

import dataclasses
import math

from loomgrad.codegen.accumulate import passes_of
from loomgrad.codegen.builder import scratch
from loomgrad.kernels.split_k import position_in
from loomgrad.plugin.kernels import Reduction
from loomgrad.uop.graph import UOp, as_index
from loomgrad.uop.opcodes import Ops
from loomgrad.uop.ranges import extent, load, store, volume
from loomgrad.uop.shapes import lower, tidy

_SAMPLED = 16  # one term in this many
_NUMBER = 920  # of the sample's range and of its scratch memory, clear of a split's


def shifted_variance(kernel: Reduction) -> tuple[Reduction, Reduction] | None:
    """A kernel that finds c and one of a single pass, if the second pass is a sum of (x - m)²."""
    passes, rows, reduced = passes_of(kernel.reductions), kernel.rows, kernel.reduced
    axis = next((each for each in reduced if lower(extent(each)) >= _SAMPLED), None)
    if [len(each) for each in passes[1:]] != [1] or axis is None:
        return None
    if (found := _deviation(squares := passes[1][0], kernel)) is None:
        return None
    x, m = found

    def total(terms: UOp, ranges: tuple[UOp, ...] = reduced) -> UOp:
        return squares.with_src(terms, *ranges)

    def count(ranges: tuple[UOp, ...]) -> UOp:
        return as_index(volume(ranges)).cast(x.dtype).simplify()

    sample = UOp.range(tidy(axis.src[0].floordiv(_SAMPLED)), _NUMBER)
    ranges = tuple(sample if each is axis else each for each in reduced)
    sample_sum = total(x.substitute({axis: sample}).simplify(), ranges)
    memory, mean = scratch(x.dtype, volume(rows), _NUMBER), sample_sum / count(ranges)
    saving = store(memory, position_in(rows), (mean - mean).eq(0).where(mean, 0))

    c = load(memory, position_in(rows))
    first, second, e = total(x - c), total((x - c) * (x - c)), m - c
    exact = (second - e * (first * 2 - e * count(reduced))).maximum(0)
    exact = second.eq(math.inf).where(second + (m - m), exact)
    stores = UOp.sink(*kernel.stores).substitute({squares: exact}).src
    one_pass = dataclasses.replace(kernel, stores=stores, reductions=(*passes[0], first, second))
    return Reduction(rows, (saving,), rows, ranges, (sample_sum,)), one_pass


def _deviation(squares: UOp, kernel: Reduction) -> tuple[UOp, UOp] | None:
    """x and m, where only x varies along the row and only m needs the first pass."""
    term = squares.src[0]
    if (squares.arg, term.op) != (Ops.ADD, Ops.MUL) or not term.dtype.is_float:
        return None
    if term.src[0] is not term.src[1] or term.src[0].op is not Ops.SUB:
        return None
    x, m = term.src[0].src
    is_plain = all(node.op is not Ops.REDUCE for node in x.toposort())
    return (x, m) if is_plain and m.ranges.isdisjoint(kernel.reduced) else None

"""The scheduler's passes, in order."""

from __future__ import annotations

from loomgrad.plugin.events import Passed, Scheduled
from loomgrad.plugin.steps import Schedule
from loomgrad.plugin.trace import emit, phase
from loomgrad.schedule.calls import order_calls
from loomgrad.schedule.checkpoints import inline_checkpoints, number_recomputations
from loomgrad.schedule.delegation import delegate_subgraphs
from loomgrad.schedule.filters import transpose_filters
from loomgrad.schedule.fusion import fuse
from loomgrad.schedule.horizontal_fusion import fuse_horizontally
from loomgrad.schedule.layouts import choose_layouts
from loomgrad.schedule.loops import outline_loops
from loomgrad.schedule.masks import split_masks
from loomgrad.schedule.named import (
    decompose,
    fix_scalars,
    name_attention,
    name_experts,
    share_results,
)
from loomgrad.schedule.ordering import order
from loomgrad.schedule.prepacking import choose_prepacked
from loomgrad.schedule.prepare import prepare, separate_outputs
from loomgrad.schedule.problem import Problem
from loomgrad.schedule.sharding import unshard
from loomgrad.settings import NOOPT, SPEC
from loomgrad.uop.spec import verify


def schedule_loops(problem: Problem) -> None:
    outline_loops(problem, _after_passes)


PASSES = (
    # These rewrite the graph.
    inline_checkpoints,  # their bodies join the graph
    order_calls,  # asynchronous collectives get one order, and gathers are repeated
    number_recomputations,  # each checkpoint's backward pass gets its turn
    name_attention,  # hand-written softmax attention becomes the named operation
    name_experts,  # x @ w[expert] becomes a grouped product of rows that are sorted by expert
    unshard,  # each device gets its own part of the graph
    schedule_loops,  # each scan's body goes through all these passes, and leaves a call
    delegate_subgraphs,  # a backend takes the subgraphs that it claims, and its fallback the rest
    decompose,  # named operations that no kernel takes whole become primitives
    split_masks,  # comparisons of positions leave attention's masks, so kernels skip blocks
    transpose_filters,  # a GPU reads a depthwise filter with its channels last
    fix_scalars,  # the bound variables of decompositions become launch arguments
    prepare,  # empty work goes, broadcasts come last, and a sum of products is a dot
    separate_outputs,  # each output is a value of its own
    share_results,  # a backward pass reads an operation's result in the form that is stored
    # These cut it into kernels.
    fuse,  # which values are materialized, and which kernel computes each
    choose_layouts,  # the order of each temporary's axes
    choose_prepacked,  # which constants a matmul may prepack
    order,  # kernels become steps, in an order free of write-after-read hazards
    fuse_horizontally,  # small independent updates share a launch
)
# NOOPT leaves these out.
_OPTIMISATIONS = frozenset(
    {name_attention, name_experts, split_masks, transpose_filters, choose_layouts}
)


@phase("schedule")
def create_schedule(problem: Problem) -> Schedule:
    emit(Passed("tensor graph", graph := problem.graph))
    emit(Scheduled(graph, _after_passes(problem)))
    return problem.schedule


def _after_passes(problem: Problem) -> Schedule:
    if SPEC.value:
        verify(problem.graph.toposort(), "tensor")
    for run in PASSES:
        before = problem.graph
        if not (NOOPT.value and run in _OPTIMISATIONS):
            run(problem)
        if problem.graph is not before:
            emit(Passed(run.__name__, problem.graph))
    return problem.schedule

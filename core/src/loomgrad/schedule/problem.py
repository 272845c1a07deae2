"""What the scheduler is asked to do, and what its passes have decided so far."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from loomgrad.dtype import Scalar
from loomgrad.plugin.steps import Schedule
from loomgrad.plugin.subgraphs import Node, Subgraph
from loomgrad.plugin.target import Target
from loomgrad.uop.graph import UOp

if TYPE_CHECKING:
    from loomgrad.schedule.groups import Group
    from loomgrad.schedule.layouts import Layout


class Delegate(NamedTuple):
    """A backend that claims subgraphs. With no `fallback`, its own kernels run the rest."""

    fallback: str | None
    supports: Callable[[Node], bool]
    compile: Callable[[Subgraph], Callable[..., None] | None]


@dataclass
class Problem:
    graph: UOp
    """A SINK of the outputs."""
    inputs: list[UOp]
    variables: list[UOp]
    donated: list[int | None]
    """For each output, the position of the input whose buffer it must end up in."""
    constants: set[UOp]
    """The inputs that may be prepacked."""
    targets: Mapping[str, Target]
    is_claimed: Callable[[UOp], bool]
    """Whether a backend or a plugin has a kernel of its own for a named operation's node."""
    delegates: Mapping[str, Delegate]

    fixed_scalars: dict[UOp, Scalar] = field(default_factory=dict)
    """Further variables, whose values are the same in every run."""
    materialized: set[UOp] = field(default_factory=set)
    """The values that must get buffers of their own."""
    groups: list[Group] = field(default_factory=list)
    layouts: dict[UOp, Layout] = field(default_factory=dict)
    """Those that are not row-major."""
    schedule: Schedule = field(default=Schedule((), 0, (), ()))
    fused: dict[int, tuple[tuple[UOp, ...], frozenset[UOp]]] = field(default_factory=dict)
    """For the events, the values that each launch stores and reads, by its position."""

    @property
    def outputs(self) -> list[UOp]:
        """The outputs that are not empty."""
        return [value for value in self.graph.src if 0 not in value.shape]

    def target_of(self, node: UOp) -> Target:
        return self.targets[str(node.device)]

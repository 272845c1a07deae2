"""Decides which tiles are kept in variables. The others are recomputed where they are read."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, TypeAlias

from loomgrad.ops.flash import argument
from loomgrad.ops.tiled import TileProgram
from loomgrad.tile.ir import Node, inflate
from loomgrad.uop.opcodes import TRANSCENDENTAL, Ops

Style: TypeAlias = Literal["workgroup", "vectors", "plain"]

_STATEMENTS = ("reduce", "scan", "dot", "stage", "carry")
_COSTLY = TRANSCENDENTAL | {Ops.FDIV, Ops.SQRT, Ops.RECIP}
_DEEPEST = 40  # tiles in one expression, so that evaluating it does not recurse too far


class Plan:
    """For plain loops, it keeps as few variables as it can."""

    def __init__(self, program: TileProgram, needed: Collection[int], style: Style) -> None:
        self.program = program
        nodes = _live(inflate(program.instructions), needed)
        self.nodes = _staged(_live(_accumulating(nodes), needed))
        self.loops = [node for node in self.nodes if node.kind == "loop"]
        self.grid = [loop for loop in self.loops if loop.arg.is_grid]
        self.dots = [node for node in self.nodes if node.kind == "dot"]
        self.users: dict[Node, list[Node]] = defaultdict(list)
        self.depth = _depths(self.nodes)
        for node in self.nodes:
            for source in node.inputs:
                self.users[source].append(node)
        self.variables = {node for node in self.nodes if node.kind in _STATEMENTS}
        self.variables |= {node.inputs[1] for node in self.nodes if node.kind == "update"}
        self.masked = set(filter(self._is_masked_dot, self.nodes if style == "workgroup" else ()))
        """The selections, by a comparison of positions, among the results of dots."""
        self.variables |= self.masked
        if style != "plain":
            self._keep_costly()
        self._cut_long_chains()
        self.uses_whole_rows = len(self.dots) > 1 or any(
            node.kind in ("reduce", "scan") and node.inputs[0].axes[1:] for node in self.nodes
        )
        """Whether a dot's result is likely to be reduced, or to be another's operand."""

    def _is_masked_dot(self, node: Node) -> bool:
        if node.kind != "apply" or node.arg.op is not Ops.WHERE or len(node.axes) < 2:
            return False
        mask = node.inputs[0]
        is_of_positions = not any(
            x in self.variables or x.kind == "load" for x in self.inlined(mask)
        )
        is_selected = node.arg.src[0] is argument(0, mask.dtype) and mask not in node.inputs[1:]
        return is_selected and is_of_positions and any(x in self.dots for x in self.inlined(node))

    def _keep_costly(self) -> None:
        """Keeps a costly tile of which an element would be computed more than once."""
        readers: dict[Node, set[Node]] = defaultdict(set)
        for node in reversed(self.nodes):
            repeats = len(readers[node]) > 1 or any(
                len(each.axes or each.inputs[0].axes) > len(node.axes)
                or (each.kind == "reduce" and len(each.inputs[0].axes) > len(node.axes))
                or self.depth[each] > self.depth[node]
                for each in readers[node]
            )
            if repeats and node.kind == "apply" and _is_costly(node):
                self.variables.add(node)
            is_own = node in self.variables or node.kind in ("store", "emit", "loop")
            for source in node.inputs:
                readers[source] |= {node} if is_own else readers[node]

    def _cut_long_chains(self) -> None:
        lengths: Counter[Node] = Counter()
        for node in self.nodes:
            length = 1 + max(map(lengths.__getitem__, node.inputs), default=0)
            if length > _DEEPEST and node.kind == "apply":
                self.variables.add(node)
            lengths[node] = 0 if node in self.variables else length

    def inlined(self, node: Node) -> list[Node]:
        """`node` and what its expression reads, down to variables and loops."""
        found = [node]
        for each in found:
            if each not in self.variables and each.kind != "loop":
                found += [source for source in dict.fromkeys(each.inputs) if source not in found]
        return found

    def loadable_ahead(self, loop: Node) -> list[Node]:
        """The operands that `loop` itself stages, and that need nothing from its earlier steps."""
        end = next(user for user in self.users[loop] if user.kind == "end")
        body = self.nodes[self.nodes.index(loop) : self.nodes.index(end)]
        changing = self.variables.intersection(body)
        changing |= {node.inputs[0] for node in body if node.kind == "update"}
        own = [x for x in body if x.kind == "stage" and self.depth[x] == self.depth[loop] + 1]
        return [each for each in own if changing.isdisjoint(self.inlined(each.inputs[0]))]

    def carry_to_overwrite(self, value: Node) -> Node | None:
        """The carry whose next value this is, if nothing else in the loop reads it."""
        update = next((x for x in self.users[value] if x.kind == "update"), None)
        if update is None or value.kind not in ("apply", "dot"):
            return None
        carry, last = update.inputs[0], self.nodes.index(update)
        pending, seen = [carry], set()
        while pending:
            for user in self.users[pending.pop()]:
                if user in (value, update) or user in seen or self.nodes.index(user) > last:
                    continue
                if user.kind != "apply" or user in self.variables:
                    return None
                seen.add(user)
                pending.append(user)
        return carry


def _is_costly(node: Node) -> bool:
    return any(each.op in _COSTLY for each in node.arg.toposort())


def _depths(nodes: Iterable[Node]) -> dict[Node, int]:
    """How many loops each is in."""
    depths, depth = {}, 0
    for node in nodes:
        depths[node] = depth
        depth += (node.kind == "loop") - (node.kind == "end")
    return depths


def _live(nodes: Sequence[Node], needed: Collection[int]) -> list[Node]:
    updates = {node.inputs[0]: node for node in nodes if node.kind == "update"}
    pending = [
        node
        for node in nodes
        if node.kind in ("end", "emit")
        or (node.kind == "store" and (node.arg.array in needed or node.arg.code))
    ]
    live = set(pending)
    while pending:
        node = pending.pop()
        found = {*node.inputs, updates.get(node, node)} - live
        live |= found
        pending += found
    return [node for node in nodes if node in live]


def _accumulating(nodes: list[Node]) -> list[Node]:
    """`x + a @ b` is a dot that starts from `x`, which needs no second accumulator."""
    uses = Counter(source for node in nodes for source in node.inputs)
    depth = _depths(nodes)
    for node in nodes:
        terms = [argument(at, node.dtype) for at in (0, 1)] if node.kind == "apply" else []
        if not terms or node.arg is not terms[0] + terms[1]:
            continue
        for dot, initial in (node.inputs[::-1], node.inputs):
            is_alone = dot.kind == "dot" and len(dot.inputs) == 2 and uses[dot] == 1
            if is_alone and (dot.shape, depth[dot]) == (node.shape, depth[node]):
                node.kind, node.inputs, node.arg = "dot", (*dot.inputs, initial), None
                break
    return nodes


def _staged(nodes: list[Node]) -> list[Node]:
    """Stages each operand of a dot as late as it can, but outside the loops that it is not in."""
    depth = _depths(nodes)
    before: dict[Node, list[Node]] = defaultdict(list)
    loops: list[Node] = []
    for node in nodes:
        if node.kind in ("loop", "end"):
            loops = [*loops, node] if node.kind == "loop" else loops[:-1]
        if node.kind == "dot":
            stages = [
                Node("stage", x.dtype, x.shape, (x,), at) for at, x in enumerate(node.inputs[:2])
            ]
            for stage in stages:
                inner = [loop for loop in loops[depth[stage.inputs[0]] :] if not loop.arg.is_grid]
                is_carried = stage.inputs[0].kind == "carry"  # which stands before its loop
                before[inner[0] if inner and not is_carried else node].append(stage)
            node.inputs = (*stages, *node.inputs[2:])
    return [each for node in nodes for each in (*before[node], node)]

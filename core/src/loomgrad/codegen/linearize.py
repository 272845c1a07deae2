"""Orders a draft's expressions among its statements, and hoists loop invariants."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from loomgrad.uop.graph import UOp, toposort
from loomgrad.uop.opcodes import Ops


@dataclass
class _Block:
    pure_floor: int  # the outermost block to which arithmetic may move from here
    load_floor: int  # the same for loads, which must not run where they would not have
    instructions: list[UOp] = field(default_factory=list)
    own: list[UOp] = field(default_factory=list)


def linearize(statements: Iterable[UOp]) -> list[UOp]:
    blocks = [_Block(0, 0)]
    depth: dict[UOp, int] = {}

    def place(node: UOp, level: int) -> None:
        depth[node] = level
        blocks[level].instructions.append(node)
        blocks[level].own.append(node)

    for statement in statements:
        if statement.op is Ops.SINK:
            continue
        if statement.op is Ops.END:
            closed = blocks.pop()
            blocks[-1].instructions += [*closed.instructions, statement]
            for node in closed.own:
                del depth[node]
            continue
        for node in toposort([statement], lambda node: node not in depth):
            here, block = len(blocks) - 1, blocks[-1]
            if node.op is Ops.IF:
                blocks.append(_Block(here + 1, here + 1))
                place(node, here + 1)
            elif node.op is Ops.RANGE:
                always_runs = node.src[0].vmin > 0
                blocks.append(
                    _Block(block.pure_floor, block.load_floor if always_runs else here + 1)
                )
                place(node, here + 1)
            elif node.tag is not None:
                place(node, here)
            elif node.src:
                floor = block.load_floor if node.op is Ops.LOAD else block.pure_floor
                place(node, max(floor, *[depth[source] for source in node.src]))
            else:
                place(node, 0)
    return list(_without_shadowing(blocks[0].instructions))


def _without_shadowing(instructions: list[UOp]) -> Iterator[UOp]:
    """Drops a node from an inner block if it has since been hoisted to before that block."""
    scopes: list[set[UOp]] = [set()]
    for node in instructions:
        if node.op in (Ops.RANGE, Ops.IF):
            scopes.append(set())
        elif node.op is Ops.END:
            scopes.pop()
        elif any(node in scope for scope in scopes):
            continue
        else:
            scopes[-1].add(node)
        yield node

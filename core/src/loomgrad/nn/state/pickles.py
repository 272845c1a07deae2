"""Refuses the pickles that would make Python's own reader hang, crash or exhaust memory."""

from __future__ import annotations

import pickletools
from typing import IO

_MAX_DEPTH = 100
_MAX_ITEMS = 1 << 20


def check_pickle(file: IO[bytes]) -> None:
    """Reads one pickle, and follows how deep and how large its tuples are, repeats included.

    Hashing a tuple visits all of it, with no limit on recursion. The memo is an array, which is
    as long as the greatest number in it.
    """
    stack: list[tuple[int, int]] = []
    marks: list[int] = []
    memo: dict[int, tuple[int, int]] = {}
    for count, (opcode, argument, _) in enumerate(pickletools.genops(file)):
        name, before = opcode.name, opcode.stack_before
        number = argument if isinstance(argument, int) else len(memo)
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith(("PUT", "MEMOIZE")):
            if number > count:
                raise ValueError(f"its pickle claims {number:,} objects after {count:,} steps")
            memo[number] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[number])
        else:
            marked = pickletools.markobject in before
            top = marks.pop() if marked else len(stack)
            start = top - (before.index(pickletools.markobject) if marked else len(before))
            depths, sizes = zip((0, 1), *stack[start:], strict=True)
            nests = name.startswith("TUPLE")
            depth, size = max(depths) + nests, sum(sizes) if nests else max(sizes)
            if depth > _MAX_DEPTH or size > _MAX_ITEMS:
                raise ValueError(
                    f"its tuples are over {_MAX_DEPTH} deep, or hold over {_MAX_ITEMS:,} items"
                )
            stack[start:] = [(depth, size)] * len(opcode.stack_after)

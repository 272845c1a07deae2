"""Refuses the pickles that would make Python's own reader hang, crash or exhaust memory."""

from __future__ import annotations

import pickletools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO

_MAX_DEPTH = 100
_MAX_ITEMS = 1 << 20
_WORK_PER_BYTE = 64

_CALLS = ("REDUCE", "BUILD", "NEWOBJ", "NEWOBJ_EX", "OBJ", "INST", "BINPERSID")
_FILLS = ("APPEND", "APPENDS", "SETITEM", "SETITEMS", "ADDITEMS")
_KEY_STEPS = {"SETITEM": 2, "SETITEMS": 2, "DICT": 2, "ADDITEMS": 1, "FROZENSET": 1}


@dataclass(slots=True)
class _Value:
    """What an object on the stack costs, with repeats counted each time."""

    depth: int = 0  # of tuples within tuples
    size: int = 1  # the items that hashing it visits
    bulk: int = 0  # the items that copying it into a set visits
    members: Sequence[_Value] = ()  # of a tuple, which may be a call's arguments


def check_pickle(file: IO[bytes]) -> None:
    """Reads one pickle, and follows how deep and how large its objects are.

    Hashing a tuple visits all of it, with no limit on recursion. A few bytes can have a large
    object copied or hashed again. The memo is an array, as long as the greatest number in it.
    """
    stack: list[_Value] = []
    marks: list[int] = []
    memo: dict[int, _Value] = {}
    work, first = 0, file.tell()
    for count, (opcode, argument, position) in enumerate(pickletools.genops(file)):
        name, before = opcode.name, opcode.stack_before
        number = argument if isinstance(argument, int) else len(memo)
        if name == "MARK":
            marks.append(len(stack))
        elif name.endswith(("PUT", "MEMOIZE")):
            if number > count:
                raise ValueError(f"its pickle claims {number:,} objects after {count:,} steps")
            memo[number] = stack[-1]
        elif name.endswith("GET") or name == "DUP":
            stack.append(stack[-1] if name == "DUP" else memo[number])
        elif not before:
            bulk = len(argument) if isinstance(argument, str | bytes | bytearray) else 0
            stack += [_Value(bulk=bulk)] * len(opcode.stack_after)
        else:
            marked = pickletools.markobject in before
            top = marks.pop() if marked else len(stack)
            start = top - (before.index(pickletools.markobject) if marked else len(before))
            result, cost = _step(name, stack[start:])
            stack[start:] = [result] * len(opcode.stack_after)
            work += cost
            if work > _MAX_ITEMS + _WORK_PER_BYTE * ((position or 0) - first):
                raise ValueError(
                    f"its pickle copies or hashes over {_WORK_PER_BYTE} items for each of its bytes"
                )


def _step(name: str, operands: list[_Value]) -> tuple[_Value, int]:
    """What an opcode makes of its operands, and how many items it copies or hashes."""
    if name.startswith("TUPLE"):
        depth = 1 + max((each.depth for each in operands), default=0)
        size = 1 + sum(each.size for each in operands)
        if depth > _MAX_DEPTH or size > _MAX_ITEMS:
            raise ValueError(
                f"its tuples are over {_MAX_DEPTH} deep, or hold over {_MAX_ITEMS:,} items"
            )
        return _Value(depth, size, size, operands), 0
    if name in _CALLS:
        given = operands[name == "BUILD" :]
        bulk = sum(each.bulk for value in given for each in (value, *value.members))
        if name == "BUILD":
            return operands[0], bulk
        # The result may be one of the arguments.
        depth, size = max(each.depth for each in given), max(each.size for each in given)
        return _Value(depth, size, bulk), bulk
    result, items = (operands[0], operands[1:]) if name in _FILLS else (_Value(), operands)
    result.bulk += sum(each.size for each in items)
    keys = items[:: _KEY_STEPS[name]] if name in _KEY_STEPS else []
    return result, sum(each.size for each in keys)

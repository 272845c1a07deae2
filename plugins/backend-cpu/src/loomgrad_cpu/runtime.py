"""Launches kernels as commands for the thread pool. A graph is one list of commands."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Mapping, Sequence

from loomgrad.backend import Call, Graph, Runtime, Scalar, Signature, UOp, dtypes
from loomgrad_cpu.allocator import Block
from loomgrad_cpu.compiler import link
from loomgrad_cpu.pool import command_runner


def _format_of(variable: UOp) -> str:
    """Every scalar is passed in 64 bits."""
    return "d" if variable.dtype.is_float else "Q" if variable.dtype is dtypes.uint64 else "q"


class Function:
    def __init__(self, binary: bytes, signature: Signature) -> None:
        self.library = link(binary, signature.name)
        self.scalar_formats = "".join(map(_format_of, signature.variables))
        count = len(signature.buffers) + len(signature.variables)
        self.head = self.library[signature.name], signature.groups, count
        self.signature = signature
        layout = struct.Struct(f"@{3 + len(signature.buffers)}Q{self.scalar_formats}8x")
        self.command = functools.partial(layout.pack, *self.head)
        if signature.active is not None:
            self.command = functools.partial(_command, layout, self.head, signature)


def _command(
    layout: struct.Struct, head: tuple[int, int, int], signature: Signature, *arguments: Scalar
) -> bytes:
    """A command whose number of groups depends on its scalars."""
    groups = signature.groups_for(arguments[len(signature.buffers) :])
    return layout.pack(head[0], groups, head[2], *arguments)


class CommandList(Graph):
    def __init__(self, calls: Sequence[Call]) -> None:
        self._calls = calls  # keeps their code loaded
        self._buffer_words: dict[int, list[int]] = defaultdict(list)
        self._scalar_words: list[tuple[int, str, int]] = []
        self._group_words: dict[tuple[Function, Sequence[int]], list[int]] = defaultdict(list)
        self._scalars: dict[int, Scalar] = {}
        words: list[int] = []
        for function, buffers, scalars in calls:
            if function.signature.active is not None:
                self._group_words[function, tuple(scalars)].append(len(words) + 1)
            words += function.head
            for slot in buffers:
                self._buffer_words[slot].append(len(words))
                words.append(0)
            for slot, form in zip(scalars, function.scalar_formats, strict=True):
                self._scalar_words.append((slot, f"={form}", len(words)))
                words.append(0)
        self._words = (ctypes.c_uint64 * (len(words) + 1))(*words)

    def replay(self, buffers: Mapping[int, Block], scalars: Mapping[int, Scalar]) -> None:
        for slot, block in buffers.items():
            for word in self._buffer_words[slot]:
                self._words[word] = block
        for slot, form, word in self._scalar_words:
            if slot in scalars:
                struct.pack_into(form, self._words, 8 * word, scalars[slot])
        if self._group_words:
            self._count_groups(scalars)
        command_runner()(self._words)

    def _count_groups(self, changed: Mapping[int, Scalar]) -> None:
        if (scalars := {**self._scalars, **changed}) != self._scalars:
            self._scalars = {}  # in case of an interrupt
            for (function, slots), words in self._group_words.items():
                groups = function.signature.groups_for([*map(scalars.__getitem__, slots)])
                for word in words:
                    self._words[word] = groups
            self._scalars = scalars


class HostRuntime(Runtime):
    def load(self, binary: bytes, signature: Signature) -> Function:
        command_runner()  # starts the pool now, or the first launch's time would include that
        return Function(binary, signature)

    def launch(
        self, function: Function, buffers: Sequence[Block], scalars: Sequence[Scalar]
    ) -> None:
        command_runner()(function.command(*buffers, *scalars))

    def graph(self, calls: Sequence[Call]) -> Graph:
        return CommandList(calls)

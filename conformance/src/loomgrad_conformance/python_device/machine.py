"""Runs a launch. All of its threads take each instruction together.

A value is an array with a row for each thread and a column for each lane, where an axis of size 1
stands for all. A thread that has left a loop, or skips a branch, is masked out of `active`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from loomgrad.backend import Ops, Scalar, Signature, Target
from loomgrad_conformance.python_device.arithmetic import MEANINGS
from loomgrad_conformance.python_device.listing import Instruction
from loomgrad_conformance.python_device.memory import LocalMemory, Memory, UndefinedBehaviourError
from loomgrad_conformance.reference.tape import Values

_JUNK = 77


class Machine:
    def __init__(
        self,
        target: Target,
        signature: Signature,
        instructions: list[Instruction],
        buffers: Sequence[Values],
        scalars: Sequence[Scalar],
    ) -> None:
        self.target, self.signature, self.instructions = target, signature, instructions
        self.buffers, self.scalars = buffers, scalars
        self.ids = np.arange(signature.groups_for(scalars) * signature.threads)[:, None]
        self.groups, self.threads = np.divmod(self.ids, signature.threads)
        self.values: dict[int, Any] = {}
        self.ends = {
            each.sources[0]: at for at, each in enumerate(instructions) if each.op is Ops.END
        }
        self.number = 0
        self.commits = np.zeros_like(self.ids)
        self.copies: list[tuple[Values, LocalMemory, Values, Values, Values]] = []
        """Each copy under way: its group, its memory and offsets, its threads and its values."""

    def run(self) -> None:
        signature, target = self.signature, self.target
        try:
            if signature.threads > target.max_threads or signature.local_bytes > target.local_bytes:
                raise UndefinedBehaviourError("needs more threads or LOCAL memory than there are")
            if len(signature.buffers) > target.max_buffers:
                raise UndefinedBehaviourError(f"has over {target.max_buffers} buffers")
            with np.errstate(all="ignore"):
                self._block(0, len(self.instructions), np.ones((1, 1), bool))
        except UndefinedBehaviourError as error:
            where = f"{signature.name}, at instruction {self.number},"
            raise UndefinedBehaviourError(f"{where} {error}") from None

    def _block(self, at: int, end: int, active: Values) -> None:
        while at < end:
            self.number, instruction = at, self.instructions[at]
            operands = [self.values[source] for source in instruction.sources]
            if instruction.op is Ops.RANGE:
                for turn in range(int(np.where(active, operands[0], 0).max())):
                    self.values[at] = np.full((1, 1), turn, instruction.dtype.numpy)
                    self._block(at + 1, self.ends[at], active & (turn < operands[0]))
            elif instruction.op is Ops.IF:
                if (taking := active & operands[0]).any():
                    self._block(at + 1, self.ends[at], taking)
            else:
                self.values[at] = self._execute(instruction, operands, active)
            at = self.ends.get(at, at) + 1

    def _execute(self, instruction: Instruction, operands: list[Any], active: Values) -> Any:
        op, dtype, _, arg = instruction
        if op in MEANINGS:
            if op in (Ops.QUOTIENT, Ops.REMAINDER) and (active & (operands[1] == 0)).any():
                raise UndefinedBehaviourError("divides by zero")
            return MEANINGS[op](*operands).astype(dtype.numpy, copy=False)
        match op:
            case Ops.LOAD | Ops.STORE:
                return self._access(op, arg, active, *operands)
            case Ops.CONST:
                return np.full((1, 1), dtype.convert(arg), dtype.numpy)
            case Ops.DEFINE_VAR:
                return np.full((1, 1), dtype.convert(self.scalars[arg]), dtype.numpy)
            case Ops.IOTA:
                return np.arange(arg[0], dtype=dtype.numpy)[None]
            case Ops.GROUP_ID:
                return self.groups.astype(dtype.numpy)
            case Ops.THREAD_ID:
                return self.threads.astype(dtype.numpy)
            case Ops.BITCAST:
                return operands[0].view(dtype.numpy)
            case Ops.GLOBAL:
                elements = self.buffers[arg[0]][: arg[1] * dtype.itemsize].view(dtype.numpy)
                return Memory(elements, len(elements), self.ids[:1])
            case Ops.LOCAL | Ops.PRIVATE:
                kind, owners = (LocalMemory, self.groups) if op is Ops.LOCAL else (Memory, self.ids)
                junk = np.full((owners.max() + 1) * arg[1], _JUNK).astype(dtype.numpy)
                return kind(junk, arg[1], owners)
            case Ops.SHUFFLE:
                shape = max(map(len, operands)), arg[0]
                return np.hstack([np.broadcast_to(each, shape) for each in operands])[:, arg[1]]
            case Ops.BARRIER:
                return self._barrier(active)
            case Ops.SUBGROUP_XOR:
                return self._exchange(operands[0], arg, active)
            case Ops.MMA:
                return self._multiply(arg, operands, active)
            case Ops.LOAD_MATRICES:
                return self._load_matrices(arg[0], arg[1], active, *operands)
            case Ops.COPY_ASYNC:
                return self._start_copy(arg, active, *operands)
            case Ops.COPY_COMMIT:
                self.commits += self._per_thread(active)
                return None
            case Ops.COPY_WAIT:
                return self._wait_for_copies(arg, active)
            case Ops.PREFETCH:
                return None
        raise UndefinedBehaviourError(f"has {op.name}, which this device lacks")

    def _access(
        self,
        op: Ops,
        span: Any,
        active: Values,
        memory: Memory,
        offsets: Values,
        gate: Values,
        *stored: Values,
    ) -> Values | None:
        gate = gate & active
        if span is not None:
            count, stride, aligned = span
            if aligned and (gate & (offsets % count != 0)).any():
                raise UndefinedBehaviourError("makes a misaligned vector access")
            offsets = offsets + np.arange(count) * stride
        if op is Ops.LOAD:
            return memory.read(offsets, gate)
        memory.write(offsets, gate, *stored)
        return None

    def _start_copy(self, count: int, active: Values, *operands: Any) -> None:
        source, offsets, gate, local, places = operands
        values = self._access(Ops.LOAD, (count, 1, True), active, source, offsets, gate)
        assert values is not None
        if (active & (places % count != 0)).any():
            raise UndefinedBehaviourError("makes a misaligned asynchronous copy")
        local.reserve(places := places + np.arange(count), active)
        self.copies.append((self.commits.copy(), local, places, self._per_thread(active), values))

    def _wait_for_copies(self, pending: int, active: Values) -> None:
        copies, self.copies = self.copies, []
        for group, local, places, threads, values in copies:
            lands = threads & active & (group < self.commits - pending)
            if lands.any():
                local.land(places, lands, values)
            if (left := threads & ~lands).any():
                self.copies.append((group, local, places, left, values))

    def _load_matrices(
        self, blocks: int, is_transposed: bool, active: Values, memory: Memory, offsets: Values
    ) -> Values:
        size = self.target.subgroup_size
        self._require_together(active, size, "loads matrices")
        rows = self._access(Ops.LOAD, (8, 1, True), active, memory, offsets, np.ones((1, 1), bool))
        assert rows is not None
        found = self._per_thread(rows, 8).reshape(-1, size // 8, 8, 8)[:, :blocks]
        found = found.swapaxes(2, 3) if is_transposed else found
        return found.reshape(-1, blocks, size, 2).swapaxes(1, 2).reshape(len(self.ids), -1)

    def _per_thread(self, value: Values, lanes: int = 1) -> Values:
        return np.broadcast_to(value, (len(self.ids), lanes))

    def _require_together(self, active: Values, size: int, verb: str) -> None:
        """Each run of `size` threads in a workgroup must be active as a whole, or not at all."""
        active, firsts = self._per_thread(active), self.ids - self.threads % size
        if (active != active[firsts[:, 0]]).any():
            raise UndefinedBehaviourError(f"{verb} with only some of {size} threads")

    def _barrier(self, active: Values) -> None:
        self._require_together(active, self.signature.threads, "reaches a barrier")
        for memory in self.values.values():
            if isinstance(memory, LocalMemory):
                memory.synchronize(self._per_thread(active)[:: self.signature.threads, 0])

    def _exchange(self, value: Values, mask: int, active: Values) -> Values:
        self._require_together(active, self.target.subgroup_size, "exchanges")
        partners = self.threads ^ mask
        if mask >= self.target.subgroup_size or partners.max() >= self.signature.threads:
            raise UndefinedBehaviourError("exchanges with a thread that is not in its subgroup")
        return self._per_thread(value, value.shape[1])[(self.ids - self.threads + partners)[:, 0]]

    def _multiply(self, name: str, operands: list[Values], active: Values) -> Values:
        unit = next(unit for unit in self.target.matrix_units if unit.name == name)
        size = self.target.subgroup_size
        self._require_together(active, size, "multiplies matrices")
        if self.signature.threads % size:
            raise UndefinedBehaviourError("multiplies matrices in part of a subgroup")
        subgroups = len(self.ids) // size
        matrices = []
        for operand, layout in zip(
            operands, (unit.a_layout, unit.b_layout, unit.c_layout), strict=True
        ):
            rows, columns = np.moveaxis(np.array(layout), -1, 0)
            matrix = np.zeros(
                (subgroups, rows.max() + 1, columns.max() + 1), unit.accumulator.numpy
            )
            matrix[:, rows, columns] = self._per_thread(operand, rows.shape[1]).reshape(
                -1, *rows.shape
            )
            matrices.append(matrix)
        a, b, c = matrices
        return np.asarray(a @ b + c)[:, rows, columns].reshape(len(self.ids), -1)

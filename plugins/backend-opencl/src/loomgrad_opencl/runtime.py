"""Loads binaries, and launches their kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import pyopencl as cl

from loomgrad.backend import Runtime, Scalar, Signature, entry_name, scalar_packer
from loomgrad_opencl.allocator import Memory
from loomgrad_opencl.queue import Queue
from loomgrad_opencl.target import is_nvidia


class Function:
    def __init__(self, queue: Queue, binary: bytes, signature: Signature) -> None:
        self.queue, self.signature = queue, signature
        self.kernel: Any = cl.Kernel(queue.build(binary), entry_name(signature.name))
        self._pack_scalars = scalar_packer(signature)
        self._image_itemsizes = [
            each.dtype.itemsize if each.arg.kind == "image" else 0 for each in signature.buffers
        ]

    def enqueue(self, buffers: Sequence[Memory], scalars: Sequence[Scalar]) -> Any:
        queue, kernel, signature = self.queue, self.kernel, self.signature
        for slot, (memory, itemsize) in enumerate(zip(buffers, self._image_itemsizes, strict=True)):
            kernel.set_arg(slot, memory.image(queue, itemsize) if itemsize else memory.buffer)
        if scalars:
            words = self._pack_scalars(scalars)
            for number, variable in enumerate(signature.variables):
                kernel.set_arg(
                    len(buffers) + number, words[8 * number :][: variable.dtype.itemsize]
                )
        total = signature.groups_for(scalars) * signature.threads
        return cl.enqueue_nd_range_kernel(queue.commands, kernel, (total,), (signature.threads,))


class OpenCLRuntime(Runtime):
    loads_in_parallel = True  # NVIDIA's binary is PTX, which is compiled further

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self._timed: list[Any] | None = None

    def load(self, binary: bytes, signature: Signature) -> Function:
        with self.queue:
            return Function(self.queue, binary, signature)

    def most_threads(self, function: Function) -> int | None:
        """NVIDIA's compiler meets the size that a kernel requires, whatever its driver answers."""
        if is_nvidia(device := self.queue.device):
            return None
        with self.queue:
            most = cl.kernel_work_group_info.WORK_GROUP_SIZE
            return int(function.kernel.get_work_group_info(most, device))

    def launch(
        self, function: Function, buffers: Sequence[Memory], scalars: Sequence[Scalar]
    ) -> None:
        with self.queue:
            self.queue.track(event := function.enqueue(buffers, scalars))
        if self._timed is not None:
            self._timed.append(event)

    def synchronize(self) -> None:
        self.queue.wait()

    def time(self, work: Callable[[], object]) -> float:
        events: list[Any] = []
        outer, self._timed = self._timed, events
        try:
            work()
        finally:
            self._timed = outer
        if outer is not None:
            outer += events
        self.queue.wait()
        with self.queue:
            return 1e-9 * float(sum(each.profile.end - each.profile.start for each in events))

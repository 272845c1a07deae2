"""Loads kernels into the emulator, and runs them one at a time."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Sequence

from loomgrad.backend import DeviceError, Runtime, Scalar, Signature, scalar_packer
from loomgrad_dsp.simulator.allocator import Block, EmulatedAllocator
from loomgrad_dsp.simulator.emulator import Request
from loomgrad_dsp.target import TARGET

_CODE_BYTES = 16 << 20


class Function:
    def __init__(self, address: int, signature: Signature) -> None:
        self.address, self.signature, self.pack = address, signature, scalar_packer(signature)


class EmulatedRuntime(Runtime):
    def __init__(self, allocator: EmulatedAllocator) -> None:
        self._allocator, self._emulator = allocator, allocator.emulator
        self.scratchpad = allocator.allocate(TARGET.local_bytes)  # QEMU has no VTCM
        self._mailbox = allocator.allocate(_CODE_BYTES)  # for code, and for a launch's arguments
        self._unused: list[tuple[int, int]] = []

    def load(self, binary: bytes, signature: Signature) -> Function:
        while self._unused:
            self._emulator.ask("unloading a kernel", Request.UNLOAD, *self._unused.pop())
        address = 0
        if len(binary) <= self._mailbox.nbytes:
            self._allocator.copy_in(self._mailbox, memoryview(binary))
            where = self._allocator.address_of(self._mailbox), len(binary)
            address = self._emulator.ask(f"loading {signature.name}", Request.LOAD, *where)
        if not address:
            raise DeviceError(f"the DSP has no room for {signature.name}: {len(binary):,} bytes")
        function = Function(address, signature)
        # The collector may run in the middle of another request.
        weakref.finalize(function, self._unused.append, (address, len(binary)))
        return function

    def launch(
        self, function: Function, buffers: Sequence[Block], scalars: Sequence[Scalar]
    ) -> None:
        addresses = struct.pack(f"<{len(buffers)}Q", *map(self._allocator.address_of, buffers))
        self._allocator.copy_in(self._mailbox, memoryview(addresses + function.pack(scalars)))
        self._emulator.ask(
            f"running {function.signature.name}",
            Request.RUN,
            function.address,
            self._allocator.address_of(self._mailbox),
            self._allocator.address_of(self.scratchpad),
            function.signature.groups_for(scalars),
        )

    def synchronize(self) -> None:
        self._emulator.wait()

"""The calls of libamdhip64 that the backend makes, with the checks that the real ones imply.

Arguments are raw addresses and handles. Structures are read and filled through AMD's bindings.
"""

# ruff: noqa: N802 (the library's names)

from __future__ import annotations

import ctypes
import itertools
import threading
import time
from collections import Counter
from typing import Any, NamedTuple, NewType

from rocm.bindings import hip

from loomgrad.backend import DeviceError, Signature, entry_name
from loomgrad_amd.target import target_for
from loomgrad_conformance.simulator import Block, GuardedAllocator, SimulatedRuntime, scalars_from

Int = NewType("Int", int)  # an argument of 32 bits; the others have 64

VERSION = 60_399_999
CHIPS = ("gfx1100", 32), ("gfx1201", 32), ("gfx942:sramecc+:xnack-", 64), ("gfx90a", 64)
_MULTIPROCESSORS, _SHARED_BYTES, _MEMORY_BYTES = 4, 64 << 10, 4 << 30
_ARCH_NAME_OFFSET = 1160  # in hipDeviceProp_t; the bindings cannot set strings
_Status, _Kind = hip.hipError_t, hip.hipMemcpyKind


class _RefusalError(Exception):
    """A status, and what was wrong."""


def _require(condition: object, cause: str, status: Any = _Status.hipErrorInvalidValue) -> None:
    if not condition:
        raise _RefusalError(status, cause)


def _word(address: int) -> ctypes.c_uint64:
    return ctypes.c_uint64.from_address(address)


class _Module(NamedTuple):
    device: int
    signature: Signature
    function: Any


class _Launch(NamedTuple):
    """Its arguments are a copy, as in the real runtime."""

    function: int
    words: bytes


class _Moment(NamedTuple):
    """What an event records."""

    device: int
    stream: int
    commands: int
    time: float


class _Thread(threading.local):
    device = 0


class StandIn:
    image: tuple[bytes, Signature]
    """What the next hipModuleLoadData is to be given."""

    def __init__(self) -> None:
        self.objects: dict[int, tuple[str, Any]] = {}
        self.memory: dict[int, tuple[int, Block]] = {}
        # By a stream and one that it has waited for: the commands that the latter's device had.
        self.stream_waits: dict[tuple[int, int], int] = {}
        self.host_waits = 0
        self._handles, self._thread = itertools.count(1 << 40, 8), _Thread()
        # By device: its commands so far, and how many of each peer's it has awaited and must await.
        self._commands: Counter[int] = Counter()
        self._awaited: list[Counter[int]] = [Counter() for _ in CHIPS]
        self._read_by: list[Counter[int]] = [Counter() for _ in CHIPS]
        self._cause = ctypes.create_string_buffer(1024)
        self._machines = [
            SimulatedRuntime(target_for(arch, wave, _MULTIPROCESSORS, _SHARED_BYTES))
            for arch, wave in CHIPS
        ]

    def fail(self, error: BaseException) -> int:
        """The status for a call that raised `error`."""
        if isinstance(error, _RefusalError):
            status, cause = error.args
        elif isinstance(error, DeviceError):
            status, cause = _Status.hipErrorLaunchFailure, str(error)
        else:
            status, cause = _Status.hipErrorUnknown, repr(error)
        self._cause.value = cause.encode()[: len(self._cause) - 1]
        return int(status)

    def _create(self, result: int, kind: str, value: Any) -> int:
        _word(result).value = handle = next(self._handles)
        self.objects[handle] = kind, value
        return handle

    def _get(self, handle: int, kind: str) -> Any:
        found, value = self.objects.get(handle, (None, None))
        _require(found == kind, f"{handle:#x} is not a live {kind}", _Status.hipErrorInvalidHandle)
        return value

    def _destroy(self, handle: int, kind: str) -> None:
        self._get(handle, kind)
        del self.objects[handle]

    def _device_of(self, stream: int) -> int:
        device: int = self._get(stream, "stream")
        _require(device == self._thread.device, "the stream is not the current device's")
        return device

    def hipGetErrorString(self, status: Int) -> int:
        return ctypes.addressof(self._cause)

    def hipGetLastError(self) -> None: ...

    def hipRuntimeGetVersion(self, result: int) -> None:
        ctypes.c_int.from_address(result).value = VERSION

    def hipInit(self, flags: Int) -> None:
        _require(flags == 0, "the flags must be 0")

    def hipGetDeviceCount(self, result: int) -> None:
        ctypes.c_int.from_address(result).value = len(CHIPS)

    def hipGetDevice(self, result: int) -> None:
        ctypes.c_int.from_address(result).value = self._thread.device

    def hipSetDevice(self, device: Int) -> None:
        _require(device < len(CHIPS), "there is no such device", _Status.hipErrorInvalidDevice)
        self._thread.device = device

    def hipGetDevicePropertiesR0600(self, result: int, device: Int) -> None:
        arch, wave = CHIPS[device]
        for offset, text in ((0, "A stand-in on the host"), (_ARCH_NAME_OFFSET, arch)):
            (ctypes.c_char * 256).from_address(result + offset).value = text.encode()
        gpu = hip.hipDeviceProp_t.fromObj(result)
        gpu.warpSize, gpu.multiProcessorCount, gpu.integrated = wave, _MULTIPROCESSORS, 0
        gpu.sharedMemPerBlock, gpu.totalGlobalMem = _SHARED_BYTES, _MEMORY_BYTES

    def hipStreamCreate(self, result: int) -> None:
        self._create(result, "stream", self._thread.device)

    def hipStreamSynchronize(self, stream: int) -> None:
        self._device_of(stream)
        self.host_waits += 1

    def hipDeviceSynchronize(self) -> None:
        self.host_waits += 1

    def hipMalloc(self, result: int, nbytes: int) -> None:
        _require(nbytes <= _MEMORY_BYTES, "out of memory", _Status.hipErrorOutOfMemory)
        block = GuardedAllocator().allocate(nbytes)
        self.memory[block.address] = self._thread.device, block
        _word(result).value = block.address

    def hipFree(self, address: int) -> None:
        _require(address in self.memory, f"{address:#x} is not allocated")
        self._block(address)
        del self.memory[address]

    def _block(self, address: int, nbytes: int = 0, device: int | None = None) -> Block:
        """The memory from `address` to the end of its allocation."""
        start = address
        if start not in self.memory:
            start = max((each for each in self.memory if each < address), default=address)
        _require(start in self.memory, f"{address:#x} is not allocated")
        owner, block = self.memory[start]
        _require(address - start + max(nbytes, 1) <= len(block.inside), "that is past the end")
        expected = self._thread.device if device is None else device
        _require(owner == expected, f"{address:#x} is on another device")
        return Block(address, block.data[address - start :])

    def _enqueue(self, stream: int) -> int:
        """Counts a command, which must come after any peer's copy from this device."""
        device = self._device_of(stream)
        for peer, count in self._read_by[device].items():
            _require(self._awaited[device][peer] >= count, "this could overtake a peer's copy")
        self._commands[device] += 1
        return device

    def hipMemcpyPeerAsync(
        self, to: int, device: Int, source: int, peer: Int, size: int, stream: int
    ) -> None:
        _require(device == self._enqueue(stream), "the stream is not the target's")
        is_ready = self._awaited[device][peer] == self._commands[peer]
        _require(is_ready, "the copy could overtake the source's stream")
        self._block(to, size)
        self._block(source, size, peer)
        self._read_by[peer][device] = self._commands[device]
        ctypes.memmove(to, source, size)

    def hipMemcpyWithStream(self, to: int, source: int, size: int, kind: Int, stream: int) -> None:
        self._enqueue(stream)
        if kind != _Kind.hipMemcpyDeviceToHost:
            self._block(to, size)
        if kind != _Kind.hipMemcpyHostToDevice:
            self._block(source, size)
        ctypes.memmove(to, source, size)

    def hipMemcpyAsync(self, to: int, source: int, size: int, kind: Int, stream: int) -> None:
        _require(kind == _Kind.hipMemcpyDeviceToDevice, "the host's memory is not pinned")
        self.hipMemcpyWithStream(to, source, size, kind, stream)

    def hipModuleLoadData(self, result: int, image: int) -> None:
        (binary, signature), device = self.image, self._thread.device
        is_image = ctypes.string_at(image, len(binary)) == binary and binary.startswith(b"\x7fELF")
        _require(is_image, "that is not a code object", _Status.hipErrorInvalidImage)
        function = self._machines[device].load(binary, signature)
        self._create(result, "module", _Module(device, signature, function))

    def hipModuleGetFunction(self, result: int, module: int, name: int) -> None:
        symbol = ctypes.string_at(name).decode()
        is_there = symbol == entry_name(self._get(module, "module").signature.name)
        _require(is_there, f"there is no function {symbol}", _Status.hipErrorNotFound)
        _word(result).value = module + 1  # so that it goes with its module

    def hipModuleUnload(self, module: int) -> None:
        self._destroy(module, "module")

    def _launch(self, function: int, sizes: tuple[int, ...], parameters: int) -> _Launch:
        signature = self._get(function - 1, "module").signature
        count = len(signature.buffers) + len(signature.variables)
        pointers = (ctypes.c_uint64 * count).from_address(parameters)
        words = b"".join(ctypes.string_at(each, 8) for each in pointers)
        groups = signature.groups_for(scalars_from(words[8 * len(signature.buffers) :], signature))
        expected = groups, 1, 1, signature.threads, 1, 1, signature.local_bytes
        fits = sizes == expected and 0 < groups * signature.threads < 1 << 32
        _require(fits, f"cannot launch with sizes {sizes}", _Status.hipErrorInvalidConfiguration)
        return _Launch(function, words)

    def _run(self, launch: _Launch, stream: int) -> None:
        device, signature, function = self._get(launch.function - 1, "module")
        _require(device == self._enqueue(stream), "the function is on another device")
        end = 8 * len(signature.buffers)
        blocks = [self._block(address) for address in memoryview(launch.words[:end]).cast("Q")]
        self._machines[device].launch(function, blocks, scalars_from(launch.words[end:], signature))

    def hipModuleLaunchKernel(
        self, function: int, groups_x: Int, groups_y: Int, groups_z: Int, x: Int, y: Int, z: Int,
        shared_bytes: Int, stream: int, parameters: int, extra: int,
    ) -> None:  # fmt: skip
        _require(not extra, "the arguments are given twice")
        sizes = groups_x, groups_y, groups_z, x, y, z, shared_bytes
        self._run(self._launch(function, sizes, parameters), stream)

    def hipEventCreate(self, result: int) -> None:
        self._create(result, "event", [])

    def hipEventRecord(self, event: int, stream: int) -> None:
        device = self._device_of(stream) if stream else self._thread.device
        self._get(event, "event").append(
            _Moment(device, stream, self._commands[device], time.perf_counter())
        )

    def hipStreamWaitEvent(self, stream: int, event: int, flags: Int) -> None:
        peer, recorded_on, commands, _ = self._get(event, "event")[-1]
        self.stream_waits[stream, recorded_on] = commands
        if stream:  # peer copies are never on the default stream
            self._awaited[self._device_of(stream)][peer] = commands

    def hipEventSynchronize(self, event: int) -> None:
        self._get(event, "event")
        self.host_waits += 1

    def hipEventElapsedTime(self, result: int, start: int, end: int) -> None:
        seconds = self._get(end, "event")[-1].time - self._get(start, "event")[-1].time
        ctypes.c_float.from_address(result).value = 1000 * seconds

    def hipEventDestroy(self, event: int) -> None:
        self._destroy(event, "event")

    def hipGraphCreate(self, result: int, flags: Int) -> None:
        self._create(result, "graph", {})

    def _node(self, parameters: int) -> _Launch:
        node = hip.hipKernelNodeParams.fromObj(parameters)
        _require(not int(node.extra), "the arguments are given twice")
        sizes = [getattr(size, axis) for size in (node.gridDim, node.blockDim) for axis in "xyz"]
        return self._launch(int(node.func), (*sizes, node.sharedMemBytes), int(node.kernelParams))

    def hipGraphAddKernelNode(
        self, result: int, graph: int, dependencies: int, count: int, parameters: int
    ) -> None:
        nodes = self._get(graph, "graph")
        earlier = [_word(dependencies + 8 * i).value for i in range(count)]
        _require(not nodes or next(reversed(nodes)) in earlier, "a node could overtake another")
        _word(result).value = node = next(self._handles)
        nodes[node] = self._node(parameters)

    def hipGraphInstantiateWithFlags(self, result: int, graph: int, flags: int) -> None:
        self._create(result, "executable graph", dict(self._get(graph, "graph")))

    def hipGraphLaunch(self, executable: int, stream: int) -> None:
        for launch in self._get(executable, "executable graph").values():
            self._run(launch, stream)

    def hipGraphExecDestroy(self, executable: int) -> None:
        self._destroy(executable, "executable graph")

    def hipGraphDestroy(self, graph: int) -> None:
        self._destroy(graph, "graph")

"""A loaded kernel, and its arguments as the driver reads them."""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Scalar, Signature, entry_name, scalar_packer
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.tensor_maps import MAP_BYTES, ExtraArguments


class Function:
    """A kernel that takes its context from the stream, so that a launch is one driver call."""

    def __init__(self, context: Context, binary: bytes, signature: Signature) -> None:
        self.signature = signature

        def unload(library: Any) -> None:
            cu.cuStreamSynchronize(context.stream)
            cu.cuLibraryUnload(library)

        with context:
            library = check(cu.cuLibraryLoadData(binary, [], [], 0, [], [], 0))
            context.release_with(self, unload, library)
            kernel = check(cu.cuLibraryGetKernel(library, entry_name(signature.name).encode()))
            self.handle = check(cu.cuKernelGetFunction(kernel))
            limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            check(cu.cuKernelSetAttribute(limit, signature.local_bytes, kernel, context.device))
        self.extras = signature.extra and ExtraArguments(context, signature)
        self.arguments = Arguments(signature, self.extras)
        self.config = config = sized(cu.CUlaunchConfig(), signature)
        config.hStream = context.stream
        if context.has_dependent_launch:
            attribute, names = cu.CUlaunchAttribute(), cu.CUlaunchAttributeID
            attribute.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        self.launch = functools.partial(
            cu.cuLaunchKernelEx, config, cu.CUfunction(int(kernel)), self.arguments.address, 0
        )


def sized(launch: Any, signature: Signature) -> Any:
    """Fills in the sizes of one of the driver's descriptions of a launch."""
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = signature.groups, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = signature.threads, 1, 1
    launch.sharedMemBytes = signature.local_bytes
    return launch


class Arguments:
    """What the driver reads at a launch: pointers to buffers, scalars, sizes and tensor maps."""

    def __init__(self, signature: Signature, extras: ExtraArguments | None) -> None:
        self._pack_scalars, self._extras = scalar_packer(signature), extras
        scalars = len(signature.variables) + (len(signature.extra.sizes) if extras else 0)
        layout = struct.Struct(f"<{len(signature.buffers)}Q{8 * scalars}s")
        self._pack, count = layout.pack_into, layout.size // 8
        self._maps = (ctypes.c_char * (MAP_BYTES * len(signature.extra.maps) if extras else 0))()
        self.words = (ctypes.c_uint64 * count)()
        each_word = [ctypes.addressof(self.words) + 8 * i for i in range(count)]
        self._pointers = (ctypes.c_void_p * (count + 1))(*each_word, ctypes.addressof(self._maps))
        self.address = ctypes.addressof(self._pointers)

    def set(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        packed = self._pack_scalars(scalars) if scalars else b""
        if self._extras is not None:
            sizes, self._maps.raw = self._extras.packed(buffers, scalars)
            packed += sizes
        self._pack(self.words, 0, *buffers, packed)

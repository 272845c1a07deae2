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
from loomgrad_cuda.hopper.tma import TensorMap

_MAP_BYTES = 128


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
        self.arguments = Arguments(context, signature)
        config = sized(cu.CUlaunchConfig(), signature)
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
    """What the driver reads at a launch: pointers to buffers, scalars and the tensor maps."""

    def __init__(self, context: Context, signature: Signature) -> None:
        self._context = context
        self._pack_scalars = scalar_packer(signature)
        layout = struct.Struct(f"<{len(signature.buffers)}Q{8 * len(signature.variables)}s")
        self._pack, count = layout.pack_into, layout.size // 8
        self._maps = [
            (view, signature.buffers.index(view.buffer)) for view in signature.extra or ()
        ]
        self._encoded = (ctypes.c_char * (_MAP_BYTES * len(self._maps)))()
        self.words = (ctypes.c_uint64 * count)()
        each_word = [ctypes.addressof(self.words) + 8 * i for i in range(count)]
        self._pointers = (ctypes.c_void_p * (count + 1))(
            *each_word, ctypes.addressof(self._encoded)
        )
        self.address = ctypes.addressof(self._pointers)

    def set(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> None:
        self._pack(self.words, 0, *buffers, self._pack_scalars(scalars) if scalars else b"")
        if self._maps:
            maps = [_encode(self._context, view, buffers[number]) for view, number in self._maps]
            self._encoded.raw = b"".join(maps)


@functools.lru_cache(maxsize=4096)
def _encode(context: Context, description: TensorMap, address: int) -> bytes:
    with context:
        encoded = cu.cuTensorMapEncodeTiled(
            cu.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,  # they are only copied
            len(description.sizes),
            address + description.start,
            [cu.cuuint64_t(size) for size in description.sizes],
            [cu.cuuint64_t(stride) for stride in description.strides],
            [cu.cuuint32_t(size) for size in description.box],
            [cu.cuuint32_t(step) for step in description.steps],
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            cu.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,  # zeros
        )
    return ctypes.string_at(check(encoded).getPtr(), _MAP_BYTES)

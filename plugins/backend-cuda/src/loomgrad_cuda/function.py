"""A loaded kernel, and its arguments as the driver reads them."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Scalar, Signature, entry_name, scalar_packer
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.hopper.extras import formulas_for
from loomgrad_cuda.tensor_maps import MAP_BYTES, MapEncoder, encoder_of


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
        self.packer = Packer(context, signature)
        self.arguments = Arguments(self.packer)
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


class Packer:
    """Packs one function's buffers and scalars, and then any sizes and tensor maps.

    A model's layers share a function, so what follows from new scalars is worked out once.
    """

    def __init__(self, context: Context, signature: Signature) -> None:
        self._context, self._signature, extras = context, signature, signature.extra
        self._pack_buffers = struct.Struct(f"<{len(signature.buffers)}Q").pack
        self._pack_scalars = scalar_packer(signature)
        maps = extras.maps if extras else ()
        self._mapped = [signature.buffers.index(each.buffer) for each in maps]
        self._formulas = extras and formulas_for(signature)
        self.words = len(signature.buffers + signature.variables + (extras.sizes if extras else ()))
        self.nbytes = 8 * self.words + MAP_BYTES * len(maps)
        self.groups = signature.groups
        """Those of the last launch that was packed."""
        self._scalars: bytes | None = None
        self._numbers: list[int] | None = None
        self._sizes, self._encoders = b"", list[MapEncoder]()

    def pack(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> bytes:
        if (packed := self._pack_scalars(scalars) if scalars else b"") != self._scalars:
            self._resize(scalars)
            self._scalars = packed
        if not self._mapped:
            return self._pack_buffers(*buffers) + packed
        maps = map(operator.getitem, self._encoders, map(buffers.__getitem__, self._mapped))
        return b"".join([self._pack_buffers(*buffers), packed, self._sizes, *maps])

    def _resize(self, scalars: Sequence[Scalar]) -> None:
        self._scalars, self.groups = None, self._signature.groups_for(scalars)
        if self._formulas and (numbers := self._formulas(scalars)) is not self._numbers:
            sizes, views = self._signature.extra.at(numbers)
            self._numbers, self._encoders = None, [encoder_of(self._context, x) for x in views]
            self._sizes, self._numbers = struct.pack(f"<{len(sizes)}q", *sizes), numbers


class Arguments:
    """What the driver reads at a launch: a pointer to each word of `packed`, and to its maps."""

    def __init__(self, packer: Packer) -> None:
        self.packed = (ctypes.c_char * packer.nbytes)()
        first, count = ctypes.addressof(self.packed), packer.words + 1
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.address = ctypes.addressof(self._pointers)

"""A loaded kernel, and its arguments as the driver reads them."""

from __future__ import annotations

import ctypes
import functools
import operator
import struct
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from loomgrad.backend import Scalar, Signature, as_index, entry_name, scalar_packer, toposort
from loomgrad_cuda.driver import Context, check
from loomgrad_cuda.hopper.extras import formulas_for
from loomgrad_cuda.tensor_maps import MAP_BYTES, MapEncoder, encoder_of

_MOST_SIZES = 64  # whose groups and maps a function keeps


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

    A model's layers share a function, so what follows from new sizes is worked out once.
    """

    def __init__(self, context: Context, signature: Signature) -> None:
        self._context, self._signature, extras = context, signature, signature.extra
        self._pack_buffers = struct.Struct(f"<{len(signature.buffers)}Q").pack
        self._pack_scalars = scalar_packer(signature)
        maps = extras.maps if extras else ()
        self._mapped = [signature.buffers.index(each.buffer) for each in maps]
        self.words = len(signature.buffers + signature.variables + (extras.sizes if extras else ()))
        self.nbytes = 8 * self.words + MAP_BYTES * len(maps)
        self.groups = signature.groups
        """Those of the last launch that was packed."""
        sizes = toposort(map(as_index, extras.numbers if extras else ()))
        sizes += [] if signature.active is None else signature.active.toposort()
        self._size_slots = [at for at, each in enumerate(signature.variables) if each in sizes]
        self._formulas = extras and formulas_for(signature)
        self._known: dict[tuple[Scalar, ...], tuple[int, bytes, list[MapEncoder]]] = {}

    def pack(self, buffers: Sequence[int], scalars: Sequence[Scalar]) -> bytes:
        packed = self._pack_buffers(*buffers) + (self._pack_scalars(scalars) if scalars else b"")
        if not (self._size_slots or self._mapped):
            return packed
        key = tuple(map(scalars.__getitem__, self._size_slots))
        self.groups, sizes, encoders = self._known.get(key) or self._work_out(key, scalars)
        maps = map(operator.getitem, encoders, map(buffers.__getitem__, self._mapped))
        return b"".join([packed, sizes, *maps]) if encoders else packed

    def _work_out(
        self, key: tuple[Scalar, ...], scalars: Sequence[Scalar]
    ) -> tuple[int, bytes, list[MapEncoder]]:
        extras, groups = self._signature.extra, self._signature.groups_for(scalars)
        sizes, views = extras.at(self._formulas(scalars)) if extras else ((), ())
        if len(self._known) >= _MOST_SIZES:
            del self._known[next(iter(self._known))]
        encoders = [encoder_of(self._context, view) for view in views]
        self._known[key] = found = groups, struct.pack(f"<{len(sizes)}q", *sizes), encoders
        return found


class Arguments:
    """What the driver reads at a launch: a pointer to each word of `packed`, and to its maps."""

    def __init__(self, packer: Packer) -> None:
        self.packed = (ctypes.c_char * packer.nbytes)()
        first, count = ctypes.addressof(self.packed), packer.words + 1
        self._pointers = (ctypes.c_void_p * count)(*range(first, first + 8 * count, 8))
        self.address = ctypes.addressof(self._pointers)

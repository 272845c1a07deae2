"""For a proxy device, whose backend runs in another process. This is experimental."""

from __future__ import annotations

import hashlib
import secrets
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from loomgrad import settings
from loomgrad.codegen.claims import Array, NamedKernel
from loomgrad.errors import DeviceError
from loomgrad.ops.convolutions import Sliding
from loomgrad.ops.tiled import TileProgram
from loomgrad.pickling import RECORDS, fields_of
from loomgrad.plugin import kernels, programs
from loomgrad.plugin.target import MatrixUnit, Target
from loomgrad.runtime.binaries import Batch, load
from loomgrad.runtime.buffer import pool_of
from loomgrad.runtime.device import Device, OpenDevice, compiler_lock, engine_lock
from loomgrad.runtime.plain_data import Encoder, NotPlainError, decode
from loomgrad.runtime.stored_results import NOT_FOR_THE_COMPILER, ResultCache
from loomgrad.tile.ir import Access, Loop
from loomgrad.uop import args
from loomgrad.uop.opcodes import Ops

# All that a backend's hooks take and give. None of them runs code of its own when it is made.
_RECORDS: dict[str, type] = {
    record.__name__: record
    for record in (
        *(Target, MatrixUnit),
        *(programs.Proposal, programs.Draft, programs.Program, programs.Source, programs.Signature),
        *(kernels.Kernel, kernels.Map, kernels.Reduction, kernels.Contraction, kernels.Product),
        *(kernels.Attention, kernels.AttentionBackward, kernels.Scan, kernels.Scatter),
        *(kernels.Custom, NamedKernel, Array, Sliding, TileProgram, Access, Loop),
        *(args.Var, args.Memory, args.Axis, args.Span, args.Shuffle, args.Matrices, args.Intrinsic),
        *(args.Named, args.NamedReduction, args.Param, args.Slice, args.Padding, args.Window),
        args.Along,
    )
}


def _records() -> dict[str, type]:
    """With those that backends have named by `pickled_as`."""
    added = {k: v for k, v in RECORDS.items() if v.__module__.partition(".")[0] != "loomgrad"}
    return added | _RECORDS


def to_wire(value: object) -> bytes:
    """Kernels, programs, targets and their parts as plain data."""
    try:
        return Encoder(records=_records()).text(value).encode()
    except NotPlainError as error:
        raise DeviceError(f"{error}, so it cannot be sent to another process") from error


def from_wire(text: bytes) -> Any:
    """The value that `to_wire` was given. The text cannot name a module or a function."""
    try:
        return decode(text, records=_records())
    except NotPlainError as error:
        raise DeviceError(f"another process sent what is not plain data: {error}") from error


def wire_version() -> str:
    """Two processes understand each other if theirs are equal."""
    schema = [(kind, fields_of(each)) for kind, each in _RECORDS.items()], [x.name for x in Ops]
    digest = hashlib.sha256(repr((schema, [*compiler_settings()])).encode()).hexdigest()
    return f"{version('loomgrad')} (schema {digest[:8]})"


def compiler_settings() -> dict[str, Any]:
    """This thread's values of the settings that a backend's kernels may depend on."""
    return {k: v.value for k, v in settings.ALL.items() if k not in NOT_FOR_THE_COMPILER}


def fingerprint_of(device: OpenDevice) -> str:
    """Names all that decides its kernels besides the settings. Unique if that cannot be told."""
    with settings.Context(CACHELEVEL=1, SPEC=0):
        cache = ResultCache.of([device])
    return secrets.token_hex() if cache is None else cache.digest


def load_sources(device: OpenDevice, sources: Sequence[programs.Source]) -> list[Any]:
    """A function for each. They are taken from the disk cache, or compiled side by side."""
    with compiler_lock, Batch() as batch:
        for source in sources:
            batch.add(device, source)
        binaries = batch.finish()
    return [function for _, function in load([(device, sources)], binaries)[0]]


def release_cached_memory(device: str) -> None:
    """Frees what the core keeps for reuse, as it does when `allocate` raises MemoryError."""
    with engine_lock:
        pool_of(Device[device].name).release_idle()

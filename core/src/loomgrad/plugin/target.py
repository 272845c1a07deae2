"""What a device can do, as data. The core lowers kernels to this and never asks for a name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from loomgrad.dtype import DType, dtypes
from loomgrad.uop.opcodes import Ops

REQUIRED_DTYPES = frozenset(
    {dtypes.bool, dtypes.float32, *(dtype for dtype in dtypes.ints if dtype.itemsize <= 4)}
)

# For each thread of a subgroup, the (row, column) of each element that it holds.
Fragment: TypeAlias = tuple[tuple[tuple[int, int], ...], ...]


@dataclass(frozen=True)
class MatrixUnit:
    """A tensor core instruction: a subgroup adds an m×k by k×n product to an m×n accumulator.

    With `reduced_precision`, operands lose bits, so the unit is used only under `ALLOW_TF32`.
    """

    name: str
    m: int
    n: int
    k: int
    operand: DType
    accumulator: DType
    a_layout: Fragment
    b_layout: Fragment
    c_layout: Fragment
    reduced_precision: bool = False

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Target:
    """Two devices with equal targets run the same binaries."""

    arch: str
    """The instruction set, in the backend's own words."""
    native_dtypes: frozenset[DType] = REQUIRED_DTYPES
    """What the renderer handles. For a narrow float that is loads, stores and float32 casts."""
    emulated_dtypes: frozenset[DType] = frozenset()
    """Narrow floats that the core should keep in unsigned integers. Any other dtype is refused."""
    native_functions: frozenset[Ops] = frozenset()
    """The float32 transcendentals that the renderer has; the core expands the others.

    POW and FMOD are required, and so are all of them for float64 where that is native.
    """
    vector_bytes: int = 4
    """The widest register or memory access of one thread."""
    vector_registers: int = 16
    max_threads: int = 1
    """Threads in a workgroup. Above 1, the shared templates apply."""
    subgroup_size: int = 1
    """Threads that SUBGROUP_XOR and MMA span; 1 if the target has neither."""
    groups_can_wait: bool = False
    """Whether workgroups start in order and keep running, so that one may AWAIT an earlier one."""
    local_bytes: int = 0
    """LOCAL memory for a workgroup."""
    cores: int = 1
    """How many cores or multiprocessors the workgroups are spread over."""
    cache_bytes: int = 1 << 20
    """The cache in which a core can keep a block of an operand."""
    max_buffers: int = 30
    """Buffer arguments of one function."""
    max_buffer_bytes: int | None = None
    divisible_memory: bool = False
    """Whether its allocator has `part`, so that temporaries can share one allocation."""
    prologue_ops: int = 0
    """How much arithmetic may be fused into a contraction's operand."""
    attention_width: int = 0
    """The widest head for which flash attention is used. Set it only with a template for
    `Attention` and `AttentionBackward`, the backend's or the shared one: plain loops are slow."""
    attention_queries: int = 2
    """The fewest queries for which it is."""
    channels_last: bool = False
    """Whether its convolutions prefer the temporaries around them to have their channels last."""
    matrix_units: tuple[MatrixUnit, ...] = ()
    computes: bool = True
    """False for a device that only counts: its buffers hold nothing and read as zeros."""
    packs_weights: bool = False
    """Whether its contractions gain from knowing which operands are constants."""
    max_groups: int = 2**31 - 1
    """Workgroups in one launch. Where a draft has more, each takes several in turn."""
    finds_races: bool = False
    """Whether a tile kernel is to run twice, to find an element that it stores more than once."""
    async_copies: bool = False
    """Whether it has COPY_ASYNC, of 4, 8 or 16 bytes, with COPY_COMMIT and COPY_WAIT."""
    loads_matrices: bool = False
    """Whether it has LOAD_MATRICES."""
    bank_bytes: int = 0
    """The width of all LOCAL memory's banks. If given, tensor cores' tiles are swizzled."""
    barriers_order_globals: bool = False
    """Whether after a BARRIER a workgroup's threads also see each other's GLOBAL stores."""
    image_dtypes: frozenset[DType] = frozenset()
    """The dtypes of buffers that it can read as images, which products do under `IMAGE=1`."""
    max_image_texels: int = 0
    """The texels, of four elements each, in the largest image."""

    @property
    def has_workgroups(self) -> bool:
        return self.max_threads > 1

    def supports(self, dtype: DType) -> bool:
        return dtype in self.native_dtypes or dtype in self.emulated_dtypes
